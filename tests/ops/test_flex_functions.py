"""What a score_mod or a mask_mod may do, what it may not, and when it is traced, compiled and tuned again."""

import math
import random
from functools import partial

import pytest
import torch
from attention_helpers import qkv
from flex_helpers import blocks_of, causal, check, exact
from helpers import DEVICE, randn
from torch.nn.attention import flex_attention as torchs

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.wrapper import first_task
from kgen.fusion.scores.formula import parsed
from kgen.fusion.scores.tracing import SCORE_MODS
from kgen.ops.flex_attention.op import FlexAttention

pytestmark = pytest.mark.usefixtures("deterministic")
LENGTH = 16
TABLE, GRID = randn(2 * LENGTH), randn(2, LENGTH, LENGTH)
IDS, FLAGS = torch.arange(LENGTH, device=DEVICE, dtype=torch.int16).flip(0) - 5, randn(LENGTH) > 0
ONE, SETTINGS = torch.tensor([3], device=DEVICE), {"gain": 0.5, "shift": -2}


def t5(score, b, h, i, j):
    distance = (j - i).abs()
    far = 4 + (torch.log(distance.float() / 3.5 + 1e-6) / math.log(4) * 4).long().clamp(max=5)
    return score + TABLE[torch.where(distance < 4, distance, far) + (j > i).long() * 10]


def in_place(score, b, h, i, j):
    score += 0.25 * h
    return score * 2


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = torch.nn.Parameter(randn(2 * LENGTH)), 0.5

    def forward(self, score, b, h, i, j):
        return score + self.gain * self.weight[i - j]


SCORE_MODS_THAT_WORK = {
    "a negative index": lambda score, b, h, i, j: score + TABLE[i - j] + TABLE[-1],
    "floor division": lambda score, b, h, i, j: score + (i - j) // 3 - (j - 7) % -4 + torch.fmod(i - j, 3),
    "indexing in steps": lambda score, b, h, i, j: score + GRID[h][..., j][i] + GRID[:, 0][h, j],
    "maths before indexing": lambda score, b, h, i, j: score + (GRID.mT * 2 + IDS).sin()[h, i, j],
    "an index from a tensor": lambda score, b, h, i, j: torch.where(FLAGS[j], score, TABLE[IDS[i].long()]),
    "sizes and settings": lambda score, b, h, i, j: score * SETTINGS["gain"] + (j + SETTINGS["shift"]) / len(IDS),
    "a slope by formula": lambda score, b, h, i, j: (
        score - torch.exp2(-((h + 1) * 8.0 / 2)) * (i - j).abs() * 2 ** -h.float()
    ),
    "a power of two": lambda score, b, h, i, j: score + (j - i) / 2 ** (h + 1) + 2 ** (5 * j - 3) % 7,
    "aten": lambda score, b, h, i, j: score * torch.scalar_tensor(2, device=DEVICE) + torch.ops.aten.index(TABLE, [j]),
    "no score": lambda score, b, h, i, j: (j % 3).to(score.dtype),
    "shifts": lambda score, b, h, i, j: score + ((i - j) >> 2) + ((j << 1) & 6),
    "new tensors": lambda score, b, h, i, j: torch.max(score, torch.tensor(-0.5, device=score.device)),
    "hiding by -inf": lambda score, b, h, i, j: torch.where(i > j, score, -math.inf),
    "t5": t5,
    "a partial": partial(lambda cap, score, b, h, i, j: cap * torch.tanh(score / cap), 1.5),
}


@pytest.mark.parametrize("name", SCORE_MODS_THAT_WORK)
def test_a_score_mod_gives_what_torch_does_for_each_score(name):
    (q, k, v), score_mod = qkv(LENGTH, LENGTH, heads=2, dtype=torch.float32), SCORE_MODS_THAT_WORK[name]
    scores, places = (
        (q @ k.mT / 4),
        torch.cartesian_prod(*(torch.arange(n, device=DEVICE) for n in (1, 2, LENGTH, LENGTH))),
    )
    modified = torch.stack([score_mod(scores[tuple(place)], *place).float() for place in places]).view_as(scores)
    wanted = modified.softmax(-1).nan_to_num() @ v
    torch.testing.assert_close(kgen.flex_attention(q, k, v, score_mod), wanted, rtol=1e-4, atol=1e-5)


def test_a_score_may_be_changed_in_place():
    check(*qkv(9, 9, heads=2), in_place)


def test_a_modules_parameter_learns():
    check(*qkv(LENGTH, LENGTH), module := Biased(), learned=[module.weight])


def test_a_tensor_that_both_functions_capture_and_one_that_only_selects():
    levels, cut = randn(LENGTH).requires_grad_(), randn(LENGTH).requires_grad_()
    q, k, v = qkv(LENGTH, LENGTH)
    mask = blocks_of(lambda b, h, i, j: levels[j] >= levels[i], q, k)
    check(q, k, v, lambda score, b, h, i, j: torch.where(cut[j] > 0, score, levels[j]), mask, learned=[levels])


def test_a_huge_bias_on_a_whole_row_keeps_its_gradient_in_scale():
    q, k, v = (one.requires_grad_() for one in qkv(1, LENGTH, dtype=torch.float32))
    out = kgen.flex_attention(q, k, v, lambda score, b, h, i, j: score - 1e30)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.full_like(v, 1 / LENGTH))


def seen_by(mask_mod):
    """The mask as the kernel finds it. Every block is partial."""
    one = torch.ones(1, 1, 1, dtype=torch.int32, device=DEVICE)
    mask = torchs.BlockMask.from_kv_blocks(one, one[None] * 0, mask_mod=mask_mod, seq_lengths=(LENGTH, LENGTH))
    identity = torch.eye(LENGTH, device=DEVICE).half()[None, None]
    return kgen.flex_attention(identity * 0, identity, identity, None, mask)[0, 0] > 0


def random_integer(draws, depth):
    if not depth:
        return draws.choice(["i", "j", "i", "j", "(i - j)", "IDS[j]", "IDS[i].int()", "(j + small)", "(i + huge)"])
    a, b = random_integer(draws, depth - 1), random_integer(draws, draws.randrange(depth))
    n = draws.choice([3, 8, -5, 70_001, 1_000_003, "small", "positive"])
    forms = ["{a} + {b}", "{a} - {b}", "{a} * {b}", "{a}.long() * {n}", "{a}.long() // {n}", "{a}.long() % {n}"]
    forms += ["{a} // ({b} % 5 + 1)", "{a} % ({b} % 5 - 6)", "{a}.abs()", "-{a}", "~{a}", "{a} & {b}", "{a} ^ {b}"]
    forms += ["torch.minimum({a}, {b})", "{a}.clamp(-3, 9)", "torch.where({a} < {b}, {a}, 2)", "{a}.to(torch.int8)"]
    forms += ["{a}.int()", "({a} >= 0).long()", "torch.fmod({a}.long(), {n})"]
    return f"({draws.choice(forms).format(a=a, b=b, n=n)})"


@pytest.mark.parametrize("seed", range(8))
def test_integer_maths_is_torchs(seed):
    draws, places = random.Random(seed), torch.meshgrid(*[torch.arange(LENGTH, device=DEVICE)] * 2, indexing="ij")
    for _ in range(3):
        text = f"lambda b, h, i, j: ({random_integer(draws, 3)}.long() + {random_integer(draws, 2)}) % 7 < 3"
        mask_mod = eval(text, {"torch": torch, "IDS": IDS, "small": -77, "positive": 6, "huge": 2**40 + 1})
        assert torch.equal(seen_by(mask_mod), mask_mod(0, 0, *places)), text


def test_torchs_own_combinators_and_an_offset_of_one_element():
    mask_mod = torchs.or_masks(torchs.and_masks(causal, lambda b, h, i, j: i < j + ONE), lambda b, h, i, j: FLAGS[j])
    every = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE)
    assert torch.equal(seen_by(mask_mod), every.tril().triu(-2) | FLAGS) and seen_by(torchs.noop_mask).all()


@pytest.mark.parametrize("tensor", [TABLE, IDS], ids=["floats", "integers"])
def test_a_computed_index_outside_its_tensor_gives_nan(tensor):
    out = kgen.flex_attention(*qkv(2, 4), lambda score, b, h, i, j: score + tensor[i * 1000 + j])
    assert out[0, 0, 0].isfinite().all() and out[0, 0, 1].isnan().all()


def with_offset(offset, ids):
    return lambda b, h, i, j: (i + offset >= j) & (ids[j] >= 0)


def test_new_closures_numbers_and_masks_share_a_record_and_its_binaries():
    q, k, v = qkv(1, 600)
    tasks = []
    for offset in 0, 1, 16, -3, 599:
        mask = blocks_of(with_offset(offset, torch.randint(-1, 5, (600,), device=DEVICE)), q, k)
        tasks.append(first_task(kgen.flex_attention, q, k, v, None, mask))
        torch.testing.assert_close(
            kgen.flex_attention(q, k, v, None, mask), exact(q, k, v, None, mask.mask_mod)[0].half(), rtol=0, atol=2e-3
        )
    assert len({(task.key, task.problem.rules.MASK_MOD.value) for task in tasks}) == 1


def test_functions_whose_maths_differs_share_nothing():
    tensors = qkv(4, 4)
    functions = lambda score, b, h, i, j: score + 1, lambda score, b, h, i, j: score + 2
    first, second = (first_task(kgen.flex_attention, *tensors, function) for function in functions)
    assert first.bucket != second.bucket and first.key.source != second.key.source
    assert "score_mod=" in str(kgen.explain(kgen.flex_attention, *tensors, functions[0]))


def test_a_flag_that_the_function_branches_on_is_followed():
    def made(is_biased):
        return lambda score, b, h, i, j: score + j if is_biased else score

    for is_biased in True, False, True:
        check(*qkv(3, 5), made(is_biased))


@pytest.mark.parametrize(
    "score_mod, error, words",
    [
        (lambda score, b, h, i, j: score if i > j else 0, NotImplementedError, "torch.where.*\n.*line.*\n.*score if i"),
        (lambda score, b, h, i, j: score + GRID[h, i].sum(), NotImplementedError, "score_mod does not support `sum`"),
        (lambda score, b, h, i, j: score + TABLE[1:][j], NotImplementedError, "slice outside the function"),
        (lambda score, b, h, i, j: score + TABLE[score], NotImplementedError, "each index must be one integer"),
        (lambda score, b, h, i, j: score + torch.rand_like(score), NotImplementedError, "`rand_like`"),
        (lambda score, b, h, i, j: score + GRID[h, i], NotImplementedError, "returns one value"),
        (lambda score, b, h, i, j: score + TABLE[i, j], IndexError, "too many indices"),
        (lambda score, b, h, i, j: score + GRID[0, 0, j], IndexError, "GRID with kv_idx up to 19.*size 16"),
        (lambda b, h, i, j: i > j, TypeError, "positional argument"),
        ("alibi", TypeError, "score_mod must be a function"),
    ],
)
def test_what_cannot_be_rendered_is_named(score_mod, error, words):
    with pytest.raises(error, match=words):
        kgen.flex_attention(*qkv(4, 20), score_mod)


def test_bad_arguments_are_named():
    q, k, v = qkv(200, 20, heads=2, kv_heads=1)
    attend, mask = partial(kgen.flex_attention, enable_gqa=True), blocks_of(causal, q, k)
    sliced, many = mask[:, :, 0], [randn(1) for _ in range(17)]
    for call, error, words in [
        (lambda: kgen.flex_attention(q, k, v), ValueError, "need enable_gqa=True"),
        (lambda: attend(q[0], k[0], v[0]), ValueError, "query"),
        (lambda: attend(q[:, :, :9], k, v, None, mask), ValueError, r"made for lengths \(200, 20\)"),
        (lambda: attend(q, k, v, None, mask.to_dense()), TypeError, "must be a BlockMask"),
        (lambda: attend(q, k, v, None, sliced), RuntimeError, "sliced BlockMask"),
        (lambda: attend(q, k, v, return_lse=True, return_aux=torchs.AuxRequest()), ValueError, "return_lse"),
        (lambda: attend(q, k, v, lambda s, b, h, i, j: s + sum(one[0] for one in many)), ValueError, "16 tensors"),
        (lambda: seen_by(lambda b, h, i, j: i - j), TypeError, "must return a boolean"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_block_mask_with_no_mask_mod_is_not_taken_for_no_mask():
    q, k, v = qkv(4, 4)
    (mask := blocks_of(causal, q, k)).mask_mod = None
    with pytest.raises(TypeError, match="mask_mod must be a function"):
        kgen.flex_attention(q, k, v, None, mask)


@pytest.mark.parametrize("recipe, option", [("causal", {"learned": True}), ("table", {"block_size": 64})], ids=str)
def test_a_workloads_option_that_its_recipe_cannot_use_is_refused(recipe, option):
    with pytest.raises(ValueError, match=f"the recipe {recipe} has no"):
        FlexAttention.from_workload(Workload((1, 1, 8, 16), torch.float16), recipe=recipe, **option)


def test_a_stored_formula_is_checked_before_it_is_printed():
    text = SCORE_MODS.traced(lambda score, b, h, i, j: score + TABLE[j], randn(1, 1, 1, 1))[0].text
    assert parsed(text).text == text
    for old, new in ("TABLE", "x; import os"), ('"kv_idx"', '"os"'), ('"add"', '"sum"'), ('"score_mod"', '"a b"'):
        with pytest.raises(ValueError, match="cannot be read"):
            parsed(text.replace(old, new))


WINDOW = 5


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(randn(2))

    def method(self, score, b, h, i, j):
        return score + self.slopes[h] * (i - j)

    def closure(self, q, k, v, mask, offset):
        bias = self.slopes.exp()

        def score_mod(score, b, h, i, j, gain=0.5):
            return score + gain * bias[h] * (i + offset - j).clamp(max=WINDOW) + self.slopes[0] * torch.cos(score)

        return kgen.flex_attention(q, k, v, score_mod, mask)

    def by_method(self, q, k, v, mask, offset):
        return kgen.flex_attention(q, k, v, self.method, mask, return_aux=torchs.AuxRequest(lse=True))[1].lse

    def own_mask(self, q, k, v, mask, offset):
        ids = (k[0, 0, :, 0] > 0).long()
        mask_mod = torchs.and_masks(causal, lambda b, h, i, j: ids[i] == ids[j])
        return kgen.flex_attention(q, k, v, self.method, torchs.create_block_mask(mask_mod, 1, 1, 9, 9, DEVICE))


@pytest.mark.parametrize("name", ["closure", "by_method", "own_mask"])
def test_it_compiles_into_one_graph_with_its_gradients(name):
    torch.compiler.reset()
    layer, tensors, graphs = Layer(), [one.requires_grad_() for one in qkv(9, 9, heads=2)], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(getattr(layer, name), backend=backend, fullgraph=True)
    for offset in 2, 3, 4, 7:
        mask = blocks_of(with_offset(0, torch.randint(-1, 5, (9,), device=DEVICE)), *tensors[:2])
        outs = [attend(*tensors, mask, offset) for attend in (compiled, getattr(layer, name))]
        ours, eager = ([out, *torch.autograd.grad(out.sum(), [*tensors[:2], layer.slopes])] for out in outs)
        torch.testing.assert_close(ours, eager)
    assert len(graphs) <= 2  # Dynamo first takes the offset for a constant
