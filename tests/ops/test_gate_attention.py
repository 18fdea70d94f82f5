import re

import pytest
import torch
from attention_helpers import assert_close
from helpers import DEVICE, ON_GPU, ROOT, python, randn
from pair_helpers import only, plain_torch, widened, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import kgen

SIZES = {"b": 1, "n": 2, "q": 5, "k": 7, "c": 6, "m": 3, "h": 2, "d": 4, "1": 1, "3": 3}
SHARED = {"gate_linear_weight": "chd", "gate_linear_bias": "hd", "out_linear_weight": "hdc", "out_linear_bias": "c"}
MERGED = {"qkv_weight": "3hdc", "nonbatched_bias": "b1hqq", "attn_mask": "bn11q"}
SEPARATE = {"key": "bnkm", "query_weight": "chd", "key_weight": "mhd", "value_weight": "mhd"}
SEPARATE |= {"nonbatched_bias": "b1hqk", "attn_mask": "bn11k"}


def arguments(merge_qkv=True):
    layouts = {"query": "bnqc", **SHARED, **(MERGED if merge_qkv else SEPARATE)}
    return {name: randn(*map(SIZES.get, letters)) / 2 for name, letters in layouts.items()} | {"merge_qkv": merge_qkv}


def by_einsum(query, merge_qkv=True, has_gating=True, nonbatched_bias=None, attn_mask=None, key=None, **weights):
    if merge_qkv:
        q, k, v = torch.einsum("bnqc,thdc->tbnhqd", query, weights["qkv_weight"])
    else:
        sources = {"query_weight": query, "key_weight": key, "value_weight": key}
        q, k, v = (torch.einsum("bnqc,chd->bnhqd", source, weights[name]) for name, source in sources.items())
    gate = None
    if has_gating:
        gate = torch.einsum("bnqc,chd->bnhqd", query, weights["gate_linear_weight"])
        gate = gate + weights["gate_linear_bias"][:, None]
    out = plain_torch(q, k, v, nonbatched_bias, attn_mask, gate)
    return torch.einsum("bnhqd,hdc->bnqc", out, weights["out_linear_weight"]) + weights["out_linear_bias"]


@pytest.mark.parametrize("merge_qkv, has_gating", [(True, True), (False, True), (False, False)])
def test_the_block_and_all_its_gradients(merge_qkv, has_gating):
    given = arguments(merge_qkv) | {"has_gating": has_gating}
    given = {name: value for name, value in given.items() if has_gating or not name.startswith("gate")}
    dout = torch.randn_like(given["query"])
    with only("direct"):
        found = with_gradients(kgen.gate_attention, given, dout)
    for name, exact in with_gradients(by_einsum, widened(given), dout).items():
        assert_close(found[name], exact, name, eps=2**-18)


def test_a_transposed_query_is_never_copied():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function.overloadpacket not in (torch.ops.aten.clone, torch.ops.aten.copy_)
            return function(*args, **kwargs or {})

    given = arguments() | {"query": randn(1, 5, 2, 6).transpose(1, 2)}
    with only("direct"):
        out = kgen.gate_attention(**given)
        if ON_GPU:  # the interpreter copies
            with Copies():
                kgen.gate_attention(**given)
    assert out.transpose(1, 2).is_contiguous()
    assert_close(out, by_einsum(**widened(given)), eps=2**-18)


@pytest.mark.parametrize("merge_qkv", [True, False])
def test_the_module_starts_at_zero_and_loads_weights_by_paddles_names(merge_qkv):
    block, given = (
        kgen.GateAttention(6, 2, 4, key_channels=None if merge_qkv else 3, device=DEVICE),
        arguments(merge_qkv),
    )
    call = {name: given.get(name) for name in ("query", "key", "nonbatched_bias", "attn_mask")}
    assert block.gate_linear_bias.eq(1).all() and next(block.parameters()).std() > 0.1
    with only("direct"), torch.no_grad():
        assert not block(**call).any()
        block.load_state_dict({name: value for name, value in given.items() if "weight" in name or "linear" in name})
        assert_close(block(**call), by_einsum(**widened(given)), eps=2**-18)
        with torch.autocast(DEVICE, torch.float16):
            assert_close(block(**call), by_einsum(**widened(given)), eps=2**-8)


@pytest.mark.parametrize(
    "merge_qkv, changes, message",
    [
        (True, {"qkv_weight": (3, 2, 6, 4)}, "qkv_weight must be [3, H, D, C] = [3, H, D, 6], not [3, 2, 6, 4]"),
        (True, {"qkv_weight": None}, "qkv_weight is missing: with merge_qkv=True"),
        (True, {"key": (1, 2, 5, 6)}, "key would be ignored, because merge_qkv is True"),
        (True, {"gate_linear_bias": None}, "gate_linear_bias is missing"),
        (True, {"attn_mask": (1, 2, 5)}, "attn_mask must be [B, N, 1, 1, K] = [1, 2, 1, 1, 5]"),
        (False, {"value_weight": (6, 2, 4)}, "value_weight must be [M, H, D] = [3, 2, 4], not [6, 2, 4]"),
        (False, {"nonbatched_bias": (1, 2, 5, 7)}, "nonbatched_bias must be [B, 1, H, Q, K] = [1, 1, 2, 5, 7]"),
        (False, {"out_linear_bias": (3,)}, "out_linear_bias must be [C] = [6], not [3]"),
    ],
)
def test_bad_input_is_named(merge_qkv, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        kgen.gate_attention(**arguments(merge_qkv) | {name: shape and randn(*shape) for name, shape in changes.items()})


def test_bad_dtypes_and_sizes_are_named_as_the_block_names_them():
    with pytest.raises(TypeError, match=r"attn_mask must be torch\.float32 or torch\.bool, not torch\.int64"):
        kgen.gate_attention(**arguments() | {"attn_mask": randn(1, 2, 1, 1, 5).long()})
    with pytest.raises(ValueError, match="head_size must be 128 at most"):
        kgen.GateAttention(6, 2, 256)


@pytest.mark.slow
def test_the_evoformer_example():
    sizes = ["--sequences", "2", "--residues", "3"]
    lines = python(ROOT / "examples/evoformer.py", *sizes, env={"TRITON_INTERPRET": None}).stdout.splitlines()
    assert [line.split()[0] for line in lines[-4:]] == ["row", "column", "starting", "ending"]
    assert all(float(line.split()[-1]) < 0.03 for line in lines[-4:])
