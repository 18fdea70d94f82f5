"""The benchmark of linear cross-entropy runs its options, and gives Quack only what that takes."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named
from kgen.bench.run import BENCHMARKS

FORWARD, BACKWARD = operators_named(["linear_cross_entropy"])
OPTIONS = {"bias": True, "weight": True, "label_smoothing": 0.1, "softcap": 2.0, "logit_scale": 3.0, "z_loss": 0.1}


@pytest.mark.parametrize(
    "options", [{}, OPTIONS, OPTIONS | {"reduction": "none"}, {"autocast": True}, {"gradients": False}], ids=str
)
def test_kgen_and_torch_pass_the_judge(options, deterministic):
    benchmark, workload = BENCHMARKS[FORWARD.name], Workload((9, 16, 70), torch.bfloat16, options=options)
    benchmark.condition(workload, *(args := benchmark.arguments(Job(FORWARD, workload))))
    judge = benchmark.judge(*args)
    for run in benchmark.ours(*args), benchmark.peers["torch"].prepare(*args):
        assert judge(result := run(), 1).fault is None
    assert "is off by" in judge((*result[:-1], 1.1 * result[-1]), 1).fault
    benchmark.limit(*args)[1]()


def test_quack_gets_only_aligned_sizes_and_no_options(monkeypatch):
    def chunked_linear_cross_entropy(x, weight, target, *, ignore_index, reduction):
        logits = (x @ weight.T).float()
        return torch.nn.functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)

    quack = SimpleNamespace(chunked_linear_cross_entropy=chunked_linear_cross_entropy)
    monkeypatch.setitem(sys.modules, "quack.linear_cross_entropy", quack)
    monkeypatch.setattr("kgen.bench.linear_cross_entropy.runs_cute", lambda tensor: True)
    benchmark = BENCHMARKS[BACKWARD.name]

    def runs(*shape, **options):
        args = benchmark.arguments(Job(BACKWARD, Workload(shape, torch.bfloat16, options=options)))
        run = benchmark.peers["Quack"].prepare(*args)
        return run is not None and benchmark.judge(*args)(run(), 8).fault is None

    assert runs(8, 16, 72) and runs(8, 16, 72, reduction="sum")
    assert not any([runs(8, 16, 70), runs(9, 16, 72), *(runs(8, 16, 72, **{name: OPTIONS[name]}) for name in OPTIONS)])
    assert "Quack" not in BENCHMARKS[FORWARD.name].peers
