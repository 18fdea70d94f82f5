import math
import re

import pytest
import torch
from attention_helpers import DTYPES, assert_close
from helpers import DEVICE, ON_GPU, needs_gpu, python, randn
from pair_helpers import (
    NAMES,
    VARIANTS,
    assert_as_accurate_as_torch,
    check,
    inputs,
    only,
    plain_torch,
    widened,
    with_gradients,
)

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named

each_variant = pytest.mark.parametrize("variant", VARIANTS)


@each_variant
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_lengths(variant, dtype):
    if variant == "hopper" and dtype == torch.float32:
        pytest.skip("half types only")
    shape = {"batch": 2, "rows": 5, "heads": 3} if ON_GPU else {}
    with only(variant):
        check(
            inputs(70, 133, 24, dtype=dtype, **shape)
            if ON_GPU or dtype == torch.float16
            else inputs(9, 35, dtype=dtype)
        )


@pytest.mark.slow
def test_batch_entries_heads_and_parts_of_the_rows_are_kept_apart():
    with only("repacked"):
        check(inputs(3, 5, batch=2, rows=2, heads=2))
        check(inputs(3, 5, rows=5))


@pytest.mark.parametrize("absent", ["bias", "mask", "gate", "bias mask gate"])
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "repacked"])
def test_each_option_may_be_left_out(variant, absent):
    with only(variant):
        check(inputs(5, 19) | dict.fromkeys(absent.split()) | {"scale": -0.5})


@pytest.mark.parametrize("size", [4, 8, 20, 48, 128] if ON_GPU else [4, 128])
def test_head_sizes(size):
    with only("hopper" if "hopper" in VARIANTS and size % 8 == 0 else "direct"):
        check(inputs(17, 40, size, dtype=torch.bfloat16))


@each_variant
def test_a_float32_bias_gets_a_float32_gradient(variant):
    with only(variant):
        check(inputs(9, 21) | {"bias": randn(1, 1, 1, 9, 21)})


@each_variant
def test_a_fully_padded_row_gives_the_mean_value_and_passes_nothing_back_to_its_scores(variant):
    given, dout = inputs(5, 75) | {"gate": None}, randn(1, 2, 1, 5, 8, dtype=torch.float16)
    given["mask"][:, 1] = False
    given["bias"][..., 3] = -math.inf  # replaced, where it is padded
    with only(variant):
        found = check(given, dout)
        alone = check(
            {name: tensor if name == "bias" else tensor[:, 1:] for name, tensor in given.items() if name != "gate"}
        )
    assert_close(found["out"][0, 1, 0], given["value"][0, 1, 0].double().mean(0).expand(5, 8))
    assert_close(found["value"][0, 1, 0], (dout[0, 1, 0].double().sum(0) / 75).expand(75, 8))
    assert not any(alone[name].any() for name in ("query", "key", "bias"))


@each_variant
@pytest.mark.parametrize("padding", [-1e9, torch.finfo(torch.float32).min], ids=["1e9", "lowest"])
def test_an_additive_mask_is_added_in_float32(variant, padding):
    given = inputs(5, 37)
    mask = torch.where(given["mask"], randn(1, 2, 1, 1, 37), padding)
    mask[:, 1] = padding
    with only(variant):
        found = check(given | {"mask": mask})
    assert found["query"][:, 1].any()


@each_variant
def test_a_false_key_scores_exactly_minus_1e9(variant):
    given = inputs(3, 6, rows=1) | {"gate": None}
    given["mask"][...] = torch.tensor([True, True, True, True, False, False])
    given["bias"] = torch.tensor([-2e9, -1e9, 0], device=DEVICE).view(1, 1, 1, 3, 1).expand(1, 1, 1, 3, 6)
    given["key"][..., 4:, :] = math.nan
    with only(variant):
        out = kgen.pair_attention(**given)[0, 0, 0]
    values = given["value"][0, 0, 0].double()
    assert_close(out[:2], torch.stack([values[4:].mean(0), values.mean(0)]))
    assert out[2].isfinite().all()


@each_variant
@pytest.mark.slow
def test_a_row_of_minus_infinity_is_zero_and_leading_tiles_of_it_add_nothing(variant):
    given = inputs(3, 75) | {"mask": torch.zeros(1, 2, 1, 1, 75, dtype=torch.float16, device=DEVICE)}
    given["mask"][..., :70] = -math.inf
    with only(variant):
        check(given)
        given["mask"][...] = -math.inf
        assert not any(map(torch.any, with_gradients(kgen.pair_attention, given, given["query"]).values()))


@each_variant
def test_transposed_views_need_no_copy_and_give_transposed_results(variant):
    """As at the ending node: the pair representation is [B, Q, N, ...], and the bias [B, K, Q, H]."""
    q, k, v, gate = randn(1, 11, 3, 4, 2, 8, dtype=torch.float16).permute(3, 0, 2, 4, 1, 5)
    bias = randn(1, 1, 11, 11, 2, dtype=torch.float16).permute(0, 1, 4, 3, 2)
    mask = (torch.rand(1, 11, 1, 1, 3, device=DEVICE) > 0.2).transpose(1, 4)
    with only(variant):
        found = check(dict(zip(NAMES, (q, k, v, bias, mask, gate), strict=True)))
    assert all(found[name].permute(0, 3, 1, 2, 4).is_contiguous() for name in ("out", "query", "key", "value", "gate"))


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_stepped_shifted_and_expanded_views(variant):
    given = inputs(6, 13)
    given["query"] = randn(1, 2, 1, 6, 16, dtype=torch.float16)[..., ::2]
    given["key"] = randn(209, dtype=torch.float16)[1:].view(1, 2, 1, 13, 8)
    given["value"] = given["value"][:, :1].expand(1, 2, 1, 13, 8)
    given["bias"] = given["bias"][..., :1, :].expand(1, 1, 1, 6, 13)
    dout = randn(1, 2, 1, 6, 1, dtype=torch.float16).expand(1, 2, 1, 6, 8)
    before = dout.clone()
    with only(variant):
        check(given, dout)
    assert torch.equal(dout, before)


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2), (3, 4, 0)], ids=str)
def test_empty_inputs_give_zeros(shape):
    given = inputs(*shape[:2], rows=shape[2])
    with only("direct"):
        found = with_gradients(kgen.pair_attention, given, given["query"])
    assert all(found[name].shape == given[name].shape for name in found.keys() - {"out"})
    assert not any(map(torch.any, found.values()))


def test_the_bias_gradient_is_computed_only_if_wanted(contests):
    given = inputs(4, 8)
    found = with_gradients(kgen.pair_attention, given, given["query"], fixed=("mask", "bias"))
    assert_close(found["gate"], with_gradients(plain_torch, widened(given), given["query"])["gate"], eps=2**-9)
    assert [bucket.layout.split()[-1] for bucket in contests] == ["gate", "gate"]


@pytest.mark.parametrize("keys, expanded", [(1, False), (40, True)])
@pytest.mark.slow
def test_tuning_survives_masks_whose_random_rows_would_be_all_false(keys, expanded, contests):
    given = inputs(1, keys, rows=12 + ON_GPU * 300, dtype=torch.bfloat16) | {"bias": None, "gate": None}
    given["mask"] = given["mask"][..., :1].expand_as(given["mask"]) if expanded else given["mask"]
    assert_close(kgen.pair_attention(**given), plain_torch(**widened(given)))
    assert len(contests) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_gradients_cancel_where_one_key_has_nearly_all_the_weight(dtype):
    given = inputs(32, 32, 32, rows=64 if ON_GPU else 1, dtype=dtype) | {"mask": None, "gate": None}
    given["bias"] += 12 * torch.eye(32, device=DEVICE)
    with only("direct"):
        assert_as_accurate_as_torch(given, [torch.mean])


def test_autocast_lowers_all_but_a_float32_bias():
    given = inputs(4, 9, dtype=torch.float32)
    with only("direct"), torch.autocast(DEVICE, torch.bfloat16):
        out = kgen.pair_attention(**given)
    lowered = {name: given[name].bfloat16() for name in ("query", "key", "value", "gate")}
    assert out.dtype == torch.bfloat16
    assert_close(out, plain_torch(**widened(given | lowered)))


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"query": (8,)}, ValueError, "query must be [..., N, H, Q, D], not [8]"),
        ({"key": (1, 2, 1, 5, 4)}, ValueError, "key must broadcast to [..., N, H, K, D] = [1, 2, 1, 5, 8], and is"),
        ({"key": (1, 3, 1, 5, 8)}, ValueError, "key must broadcast to [..., N, H, K, D] = [1, 2, 1, 5, 8], and is"),
        ({"value": (1, 2, 1, 1, 8)}, ValueError, "value must broadcast to [..., N, H, K, D] = [1, 2, 1, 5, 8]"),
        ({"bias": (1, 2, 1, 3, 5)}, ValueError, "bias must broadcast to [..., 1, H, Q, K] = [1, 1, 1, 3, 5]"),
        ({"mask": (1, 2, 5)}, ValueError, "mask must broadcast to [..., N, 1, 1, K] = [1, 2, 1, 1, 5], and is [1, 2"),
        ({"gate": (1, 2, 1, 5, 8)}, ValueError, "gate must broadcast to [..., N, H, Q, D] = [1, 2, 1, 3, 8]"),
        ({"gate": torch.float32}, TypeError, "gate must have the query's dtype, torch.float16, not torch.float32"),
        ({"bias": torch.bfloat16}, TypeError, "bias must be float32 or the query's torch.float16"),
        ({"mask": torch.int64}, TypeError, "mask must be boolean, float32 or the query's"),
        ({"query": torch.float64}, TypeError, "takes float16, bfloat16 or float32, not torch.float64"),
        ({"bias": 0.5}, TypeError, "bias must be a tensor, not float"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        (
            dict.fromkeys(["query", "key", "value", "gate"], (1, 2, 1, 3, 136)) | {"bias": None, "mask": None},
            ValueError,
            "from 1 to 128, not 136",
        ),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = inputs(3, 5)
    for name, change in changes.items():
        is_shape, is_dtype = isinstance(change, tuple), isinstance(change, torch.dtype)
        given[name] = given[name].new_zeros(change) if is_shape else given[name].to(change) if is_dtype else change
    with pytest.raises(error, match=re.escape(message)):
        kgen.pair_attention(**given)


@pytest.mark.parametrize(
    "query, key, bias, mask",
    [
        ((2, 2), (2, 2), (1, 2), (2, 1)),
        ((2,), (2,), (2,), ()),
        ((2, 3, 2, 1), (2, 3, 2, 1), (2, 3, 1, 1), (2, 1, 2, 1)),
        ((2, 2, 2), (1, 1, 2), (1,), (1, 1, 1)),
        ((1, 2, 1), (2, 2, 1), (2, 1, 1), (2, 1)),
    ],
    ids=["no batch", "no rows", "samples share a mask", "shared keys and bias", "a shared query"],
)
@pytest.mark.slow
def test_leading_dimensions_broadcast(query, key, bias, mask):
    given = {"query": randn(*query, 3, 8), "key": randn(*key, 5, 8), "value": randn(*key, 5, 8)}
    given |= {"bias": randn(*bias, 3, 5), "mask": randn(*mask, 1, 5) > -1, "gate": randn(*query, 3, 8)}
    dout = torch.randn_like(plain_torch(**given))
    with only("direct"):
        found = with_gradients(kgen.pair_attention, given, dout)
    for name, wanted in with_gradients(plain_torch, widened(given), dout).items():
        assert found[name].shape == wanted.shape
        assert_close(found[name], wanted, eps=2**-16)


def test_gradients_that_do_not_exist_are_refused():
    given = inputs(3, 5)
    with pytest.raises(NotImplementedError, match="no gradient for mask"):
        kgen.pair_attention(**given | {"mask": randn(1, 2, 1, 1, 5).requires_grad_()})
    with only("direct"), pytest.raises(NotImplementedError, match="no second derivative"):
        out = kgen.pair_attention(**given | {"query": given["query"].requires_grad_()})
        torch.autograd.grad(out.sum(), given["query"], create_graph=True)[0].sum().backward()


def test_cpu_tensors_go_to_torch():
    script = """
import torch, kgen
q = torch.ones(1, 1, 1, 2, 4, requires_grad=True)
out = kgen.pair_attention(q, q, q * 3, gate=q * 0)
print(out.unique().item(), torch.autograd.grad(out.sum(), q)[0].unique().item())
"""
    assert python("-c", script, env={"TRITON_INTERPRET": None}).stdout.split() == ["1.5", "1.5"]


@pytest.mark.parametrize("operator", operators_named(["pair_attention"]), ids=lambda operator: operator.name)
def test_the_tuner_checks_corners_of_every_output(operator, monkeypatch):
    monkeypatch.setattr("kgen.ops.pair_attention.checking.SCORES_IN_A_CORNER", 256)
    task = Job(operator, Workload((1, 2, 2, 9, 13, 8), torch.float16, options={"gate": True})).task()
    testbed = task.testbed(seed=0)
    testbed.runner(task.candidates[0])()
    right = [output.clone() for output in testbed._outputs]

    def writes(spoilt):
        for place, (output, values) in enumerate(zip(testbed._outputs, right, strict=True)):
            output.copy_(values)[(-1,) * values.ndim] += place == spoilt

    assert testbed.fault(lambda: writes(None)) is None
    checked = range(3 if operator.name == "pair_attention" else 5)
    assert all(testbed.fault(lambda place=place: writes(place)) for place in checked)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length, size", [(256, 32), (301, 32), (77, 8), (45, 4), (99, 64), (131, 128)])
def test_the_error_is_at_most_twice_plain_torchs(dtype, length, size):
    assert_as_accurate_as_torch(inputs(length, length, size, rows=24, heads=2, dtype=dtype), [torch.mean, torch.max])


@needs_gpu
@pytest.mark.parametrize("operator", operators_named(["pair_attention"]), ids=lambda operator: operator.name)
@pytest.mark.parametrize("size, dtype", [(8, torch.bfloat16), (32, torch.float16), (64, torch.bfloat16)], ids=str)
def test_every_candidate_is_right_and_repeats_with_many_blocks_for_each_processor(operator, size, dtype):
    task = Job(operator, Workload((2, 67, 3, 301, 203, size), dtype, options={"gate": True})).task()
    testbed, args = task.testbed(seed=0), task.random_arguments()
    for candidate in task.candidates:
        assert testbed.fault(testbed.runner(candidate)) is None, candidate.name
        assert all(map(torch.equal, task.plan(candidate)(args), task.plan(candidate)(args))), candidate.name


@needs_gpu
@each_variant
def test_more_than_65535_rows_and_offsets_past_2_to_the_31(variant):
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device="cuda")
    far = inputs(40, 41, 16, rows=3)
    for place, name in enumerate(["query", "key", "value", "gate"]):
        far[name] = memory.as_strided(far[name].shape, (16, 2**30, 16, 64, 1), 4096 * place).normal_()
    with only(variant):
        check(far)
        check(inputs(3, 5 if variant == "repacked" else 8, rows=70_000))


@needs_gpu
def test_a_graph_replays_both_passes(contests):
    given, graph = inputs(70, 70, 32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = with_gradients(kgen.pair_attention, given, given["gate"])
    assert not contests
    given["bias"].normal_()
    graph.replay()
    for name, exact in with_gradients(plain_torch, widened(given), given["gate"]).items():
        assert_close(found[name], exact, name, eps=2**-9)
