"""What the benchmarks give their peers, through stand-ins for those, and which limit a case gets."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from built_ins import ATTENTION, ATTENTION_BACKWARD, LOGSUMEXP, LOGSUMEXP_BACKWARD, SOFTMAX, SOFTMAX_BACKWARD

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.bench import attention, softmax
from kgen.bench.benchmark import Peer
from kgen.bench.run import BENCHMARKS, _versions
from kgen.ops.attention import references
from kgen.ops.attention.op import Attention
from kgen.ops.attention.options import Options


def arguments(operator, shape, dim=-1, dtype=torch.bfloat16, **options):
    return Job(operator, Workload(shape, dtype, dim, options=options)).task().random_arguments()


def peer_runs(operator, name, args):
    """False if it declines. Otherwise its result must be right."""
    benchmark = BENCHMARKS[operator.name]
    if run := benchmark.peers[name].prepare(*args):
        assert benchmark.judge(*args)(run(), 8).fault is None
    return run is not None


@pytest.mark.parametrize(
    "layout, made",
    [
        ("contiguous", torch.empty(2, 3, 5, 70)),
        ("transposed", torch.empty(2, 3, 70, 5).mT),
        ("channels_last", torch.empty(2, 3, 5, 70, memory_format=torch.channels_last)),
        ("padded", torch.empty(2, 3, 5, 128)[..., :70]),
        ("sliced", torch.empty(2, 4, 5, 70)[:, :-1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layout_has_the_strides_that_torch_gives_it(layout, made):
    for operator, place in (SOFTMAX, 0), (SOFTMAX_BACKWARD, 1), (LOGSUMEXP, 0), (LOGSUMEXP_BACKWARD, 0):
        assert arguments(operator, (2, 3, 5, 70), layout=layout)[place].stride() == made.stride()


def test_transposed_heads_come_after_the_tokens():
    args = arguments(ATTENTION_BACKWARD, (2, 4, 2, 5, 7, 8), layout="transposed")
    assert all(args[place].transpose(1, 2).is_contiguous() for place in (0, 1, 2, 7))


@pytest.mark.parametrize(
    "operator, shape, dim, layout, name, read_bytes",
    [
        (SOFTMAX, (2, 4097), -1, "contiguous", "3-pass copy", 3 * 2 * 4097),
        (SOFTMAX, (2, 4096), -1, "padded", "copy", 2 * 2 * 4096),
        (SOFTMAX_BACKWARD, (2, 2049), -1, "contiguous", "3-pass copy", 5 * 2 * 2049),
        (SOFTMAX_BACKWARD, (2, 2048), -1, "sliced", "add", 2 * 2 * 2048),
        (SOFTMAX, (65, 100), 0, "contiguous", "3-pass copy", 3 * 65 * 100),
        (SOFTMAX, (64, 100), 0, "contiguous", "copy", 2 * 64 * 100),
        (SOFTMAX, (512, 8), 0, "contiguous", "copy", 2 * 512 * 8),
        (SOFTMAX, (513, 8), 0, "transposed", "copy", 2 * 513 * 8),
        (LOGSUMEXP_BACKWARD, (2, 9000), -1, "contiguous", "copy", 2 * 2 * 9000),
    ],
)
def test_a_row_beyond_half_of_l2_is_judged_by_three_passes(monkeypatch, operator, shape, dim, layout, name, read_bytes):
    monkeypatch.setattr(softmax, "_l2_bytes", lambda device: 16384)
    found, run = BENCHMARKS[operator.name].limit(*arguments(operator, shape, dim, layout=layout))
    assert (found, run().nbytes) == (name, read_bytes)
    assert all(tensor.is_contiguous() for tensor in (run(), *run.args))


@pytest.mark.parametrize("operator", [SOFTMAX, SOFTMAX_BACKWARD], ids=lambda operator: operator.name)
def test_quack_gets_only_aligned_matrices(monkeypatch, operator):
    def backward(dy, y):
        return SOFTMAX_BACKWARD.reference(y, dy, 1, y.dtype)

    quack = SimpleNamespace(softmax_fwd=lambda x: x.softmax(1), softmax_bwd=backward)
    monkeypatch.setitem(sys.modules, "quack.softmax", quack)
    monkeypatch.setattr(softmax, "runs_cute", lambda tensor: True)

    def runs(*args, **options):
        return peer_runs(operator, "Quack", arguments(operator, *args, **options))

    assert runs((2, 3, 16)) and runs((2, 3, 16), layout="padded") and runs((3, 12), dtype=torch.float32)
    assert not any([runs((3, 12)), runs((16, 16), 0), runs((2, (1 << 20) + 8)), runs((3, 16), dtype=torch.float64)])
    assert not any(runs(shape, layout=one) for shape in [(8, 16), (2, 8, 16)] for one in ("sliced", "transposed"))


@pytest.mark.parametrize("operator", [ATTENTION, ATTENTION_BACKWARD], ids=lambda operator: operator.name)
def test_flash_4_gets_only_what_means_the_same_to_it(monkeypatch, operator):
    def flash_attn_func(*tensors, causal, window_size, softcap):
        options = Options(None, softcap or None, window_size[0], 0 if causal else window_size[1], bottom_right=True)
        out, lse, _ = references.forward(
            Attention(*(one.transpose(1, 2) for one in tensors), None, None, None, options)
        )
        return out.transpose(1, 2), lse

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=flash_attn_func))
    monkeypatch.setattr(attention, "runs_cute", lambda tensor: True)

    def runs(keys, size=8, **options):
        with mock.patch.dict(os.environ):
            return peer_runs(operator, "Flash-4", arguments(operator, (2, 4, 2, 9, keys, size), **options))

    assert runs(9, is_causal=True) and runs(9, window=(2, 1), softcap=2.0) and runs(13, layout="transposed")
    assert runs(13, is_causal=True, causal_align="bottom_right")
    assert not any([runs(13, is_causal=True), runs(13, window=(2, None)), runs(9, mask="boolean"), runs(9, size=12)])
    assert not runs(9, dropout_p=0.1) and not runs(9, dtype=torch.float32)


def test_a_peer_is_told_from_its_namesake_by_its_distribution():
    assert Peer(None, "jinja2", distribution="jinja2").is_installed
    assert not Peer(None, "jinja2", distribution="jinja2-the-fourth").is_installed
    assert list(_versions(["sqlite-utils", "jinja2-the-fourth"])) == ["sqlite-utils"]
