import math
import re

import numpy
import pytest
import torch
from attention_helpers import DTYPES
from built_ins import SAMPLE
from helpers import DEVICE, ON_GPU, ROOT, forced, needs_gpu, randn

import kgen
from kgen.ops.sample import references

INF, NAN = math.inf, math.nan
DRAWS = 200_000 if ON_GPU else 48
pytestmark = pytest.mark.usefixtures("deterministic")


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def real_logits():
    """See data/make_logits.py."""
    return torch.from_numpy(numpy.load(ROOT / "tests/data/distilgpt2_logits.npy")).to(DEVICE)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """One step after another, on one row."""
    scaled = logits.cpu().double() / temperature
    falling = scaled.sort(descending=True).values
    if 0 < top_k < len(falling):
        scaled[scaled < falling[top_k - 1]] = -INF
        falling = scaled.sort(descending=True).values
    if len(exceeding := (falling.softmax(0).cumsum(0) > top_p).nonzero()) and top_p < 1:
        scaled[scaled < falling[exceeding[0]]] = -INF
    scaled[(scaled - scaled.max()).exp() < min_p] = -INF
    return scaled.softmax(0)


def assert_drawn_from(tokens, wanted):
    """No token is outside the kept set, and chi-square does not reject at 1e-4. Rare tokens share a bin."""
    counts, order = tokens.cpu().bincount(minlength=len(wanted)), wanted.argsort(descending=True, stable=True)
    assert len(counts) == len(wanted) and not counts[wanted == 0].any()
    expected = wanted[order] * len(tokens)
    least = max(6, len(tokens) / 1000)
    bins = ((expected.cumsum(0) - expected).clamp(max=len(tokens) - least) // least).long()
    seen, expected = bins.bincount(counts[order].double()), bins.bincount(expected)
    statistic, freedom = ((seen - expected) ** 2 / expected).nansum(), (expected > 0).sum() - 1
    assert not freedom or torch.special.gammaincc(freedom.double() / 2, statistic / 2) > 1e-4, (statistic, freedom)


def check(logits, draws=DRAWS, **options):
    assert_drawn_from(kgen.sample(logits.expand(draws, -1), **options), probabilities(logits, **options))


SETTINGS = [{}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1.7, "top_k": 40, "top_p": 0.6}]
SETTINGS += [{"min_p": 0.2, "temperature": 1.5}, {"min_p": 0.05, "top_p": 0.7}]
SETTINGS += [{"top_k": 3}, {"top_p": 0.05}, {"top_k": 9000, "temperature": 3}] * ON_GPU


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize(
    "dtype, n", [(torch.bfloat16, 300)] + [(torch.float32, 128256), (torch.float16, 5)] * ON_GPU, ids=str
)
@pytest.mark.slow
def test_the_distribution(dtype, n, options):
    check(2 * randn(n, dtype=dtype), **options)


@pytest.mark.parametrize("options", SETTINGS if ON_GPU else SETTINGS[1:2], ids=str)
@pytest.mark.parametrize("row", [0, 1] if ON_GPU else [0])
def test_the_distribution_on_a_language_models_logits(row, options):
    check(real_logits()[row], draws=DRAWS if ON_GPU else 16, **options)


@pytest.mark.slow
def test_the_distribution_within_a_lane_and_between_lanes():
    logits = torch.full([100], -INF, device=DEVICE)
    logits[[3, 35, 8, 50]] = tensor([0.55, 0.1, 0.25, 0.1]).log()
    check(logits, draws=max(DRAWS, 200))


def test_chi_square_notices_a_wrong_temperature():
    logits = 2 * randn(300)
    tokens = probabilities(logits, 1.03 if ON_GPU else 4).multinomial(DRAWS, replacement=True)
    with pytest.raises(AssertionError):
        assert_drawn_from(tokens, probabilities(logits))


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_32000_equal_float16_logits_are_uniform(top_p):
    check(torch.zeros(32000, dtype=torch.float16, device=DEVICE), draws=DRAWS if ON_GPU else 18, top_p=top_p)


@pytest.mark.parametrize(
    "logits, options, kept",
    [
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 0.39}, {1}),
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 0.41}, {1, 3}),
        ([0.3, 0.35, 0.05, 0.3], {"top_p": 0.4}, {0, 1, 3}),
        ([0.3, 0.35, 0.05, 0.3], {"top_k": 2}, {0, 1, 3}),
        ([0.1, 0.4, 0.2, 0.3], {"top_k": 2, "top_p": 0.55}, {1}),
        ([0.0, 0.5, 0.0, 0.5], {"top_k": 3}, {1, 3}),
        ([NAN, 0.5, NAN, 0.5], {"top_k": 3, "top_p": 0.9}, {1, 3}),
        ([INF, 0.5, INF, 0.5], {"top_p": 0.9}, {0, 2}),
        ([0.5, 0.2, 0.5, 0.4], {"temperature": 1e-40}, {0, 2}),
    ],
    ids=["within", "exceeding", "tie in p", "tie in k", "p after k", "-inf", "NaN", "+inf", "cold"],
)
def test_exactly_these_are_kept(logits, options, kept):
    row = tensor(logits).log()
    assert set(kgen.sample(row.expand(1000 if ON_GPU else 14, 4), **options).tolist()) == kept
    all_options = {"temperature": 1.0, "top_k": 0, "top_p": 1.0} | options
    assert set(references.kept_weights(row, **all_options).nonzero().flatten().tolist()) == kept


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_top_k_is_exact_when_the_largest_share_a_lane_or_straddle_zero(dtype):
    logits = -1 - randn(250, dtype=dtype).abs()
    logits[5::64] = tensor([0.0, 0.002, -0.0, 0.001])
    for top_k, kept in (2, {69, 197}), (3, {5, 69, 133, 197}):
        assert set(kgen.sample(logits.expand(1000 if ON_GPU else 5, -1), top_k=top_k).tolist()) <= kept
    if ON_GPU:
        logits = randn(64, 128256, dtype=dtype)
        logits[:, 7::8192] += 3
        for top_k in 1, 10, 50, 300:
            ranks = torch.stack(
                [(logits > logits.gather(1, kgen.sample(logits, 1e6, top_k)[:, None])).sum(1) for _ in range(100)]
            )
            assert ranks.max() == top_k - 1


@pytest.mark.parametrize("n", [1, 37, 1000, *[50257] * ON_GPU])
def test_temperature_0_is_the_first_argmax_and_uses_no_random_numbers(n):
    logits, generator = randn(5, n).round().bfloat16(), torch.Generator(DEVICE)
    before = generator.get_state()
    tokens = kgen.sample(logits, 0, 5, 0.5, generator=generator)
    assert tokens.dtype == torch.int64 and tokens.tolist() == [row.index(max(row)) for row in logits.tolist()]
    assert torch.equal(generator.get_state(), before)
    assert kgen.sample(logits[2], 0.0).tolist() == tokens[2].item()


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}], ids=str)
def test_rows_with_nothing_to_draw_give_token_0(options):
    logits = tensor([[NAN] * 3, [-INF] * 3, [NAN, -INF, 1.0]])
    assert kgen.sample(logits, **options).tolist() == [0, 0, 2]


def test_each_row_has_its_own_options_and_bad_values_are_harmless():
    logits = torch.linspace(0, 0.01, 200, device=DEVICE).expand(8, -1)
    settings = [(0, 0, 1), (1, 1, 1), (1, 0, 1e-6), (-1, 0, 1), (NAN, 0, 1), (1, 0, -1), (1, -1, NAN), (INF, 2**40, 2)]
    temperature, top_k, top_p = tensor(settings, torch.float64).T
    tokens = kgen.sample(logits, temperature.half(), top_k.long(), top_p).tolist()
    assert tokens[:6] == [199] * 6 and max(tokens[6:]) < 199
    assert kgen.sample(logits[:2], tensor(1.0), tensor(1, torch.int32)).tolist() == [199, 199]


def test_an_infinite_temperature_stays_inside_the_vocabulary():
    logits = tensor([[INF, 0, 1] + [0] * 97, [3e38] + [-3e38] * 99])
    assert kgen.sample(logits, tensor([INF])).tolist() == [0, 0]


def test_a_seed_gives_the_same_tokens_for_any_strides_and_config_and_leaves_the_logits_alone():
    logits = randn(4, 128256 if ON_GPU else 200, dtype=torch.float16)
    shifted = torch.cat([logits[0, :1], logits.flatten()])[1:].view_as(logits)
    before, seed = logits.clone(), tensor(7, torch.int64)
    views = logits, logits.T.contiguous().T, shifted
    runs = [tokens.tolist() for view in views for _, tokens in forced(SAMPLE, view, 0.8, 50, 0.9, seed)]
    assert all(run == runs[0] for run in runs) and torch.equal(logits, before)

    generator = torch.Generator(DEVICE)
    first, second = kgen.sample(logits, generator=generator.manual_seed(1)), kgen.sample(logits, generator=generator)
    torch.manual_seed(1)
    assert torch.equal(kgen.sample(logits), first) and not torch.equal(first, second)


def test_no_rows():
    assert kgen.sample(randn(0, 5)).shape == (0,)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"temperature": -0.1}, ValueError, "temperature must be 0 or more, not -0.1"),
        ({"temperature": NAN}, ValueError, "temperature must be finite"),
        ({"top_p": 0}, ValueError, "top_p must be above 0 and at most 1, not 0"),
        ({"top_p": 1.5}, ValueError, "top_p must be above 0 and at most 1, not 1.5"),
        ({"top_k": -1}, ValueError, "top_k must be positive, or 0 for no limit"),
        ({"top_k": 0.9}, TypeError, "top_k must be an integer, not 0.9"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must be int32 or int64, not torch.float32"),
        ({"top_p": torch.ones(3)}, ValueError, "top_p must be a number, or a tensor of shape [], [1] or [2], not [3]"),
        ({"logits": torch.ones(2, 1, 5)}, ValueError, "logits must be [vocabulary] or [rows, vocabulary]"),
        ({"logits": torch.ones(2, 0)}, ValueError, "with a vocabulary from 1 to"),
        ({"generator": 7}, TypeError, "generator must be a torch.Generator, not int"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    given = {"logits": torch.ones(2, 5)} | arguments
    with pytest.raises(error, match=re.escape(message)):
        kgen.sample(**{name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in given.items()})


def test_the_tuner_refuses_a_token_that_is_not_kept():
    args = tensor([[0.0, 5.0, 4.0]]), 1.0, 2, 1.0, None
    faults = [SAMPLE.verify(args, [tensor([token], torch.int64)]) for token in range(4)]
    assert [fault and fault.split()[-1] for fault in faults] == ["kept", None, None, "vocabulary"]
    logits = randn(40, 100)
    assert "likeliest" in SAMPLE.verify((logits, 1.0, 0, 1.0, None), [logits.argmax(-1)])


@needs_gpu
def test_each_replay_of_a_graph_draws_anew_with_the_options_of_the_moment():
    logits, temperature = randn(8, 1000), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = kgen.sample(logits, temperature, top_p=0.9)
    assert len({graph.replay() or tuple(tokens.tolist()) for _ in range(5)}) == 5
    temperature.zero_()
    graph.replay()
    assert torch.equal(tokens, logits.argmax(-1))


@needs_gpu
def test_more_than_2_to_the_31_logits():
    logits = torch.zeros(2**14 + 1, 2**17, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 100
    assert kgen.sample(logits, top_p=0.9)[-1] == 2**17 - 1


@needs_gpu
def test_no_warm_call_of_the_three_operators_synchronises():
    x, weight = randn(64, 4096).requires_grad_(), randn(4096).requires_grad_()
    top_p = torch.full([64], 0.9, device="cuda")
    try:
        for mode in "default", "error":
            torch.cuda.set_sync_debug_mode(mode)
            kgen.rms_norm(x, 4096, weight).sum().backward()
            results = kgen.sample(x, 0.8, 50, top_p), *kgen.quantize_float8(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.is_cuda for result in results)


def test_min_p_comes_after_top_p():
    """Before it, the first two would be all the mass, and the first alone over 0.55 of that."""
    logits = tensor([0.4, 0.3] + [0.03] * 10).log().expand(40, -1)
    assert set(kgen.sample(logits, top_p=0.55, min_p=0.5).tolist()) == {0, 1}


def test_min_p_for_each_row():
    logits = tensor([0.0, -1e-3, -9, -INF]).expand(24, -1)
    tokens = kgen.sample(logits, min_p=tensor([1.0, 7.0, 0.5] * 8)).view(8, 3)
    assert not tokens[:, :2].any() and set(tokens[:, 2].tolist()) == {0, 1}


@pytest.mark.parametrize(
    "draw", [kgen.sample, lambda x, seeds, offsets: SAMPLE.reference(x, 1, 0, 1, seeds, 0, offsets)]
)
def test_a_seed_and_an_offset_decide_a_rows_draw_in_any_batch(draw):
    logits = torch.zeros(6, 5000, device=DEVICE)
    seeds, offsets = tensor([[1, 1, 1, 1 + 2**32, -1, 1], [0, 1, 2**32, 0, 0, 0]], torch.int64)
    tokens = draw(logits, seeds=seeds, offsets=offsets)
    assert len(set(tokens.tolist())) == 5 and tokens[0] == tokens[5]
    assert torch.equal(draw(logits[:2], seeds=seeds[[3, 1]], offsets=offsets[[3, 1]]), tokens[[3, 1]])


def test_seeded_draws_leave_torchs_generator_alone():
    logits, pair = randn(3, 50), {name: tensor([7], torch.int64) for name in ("seeds", "offsets")}
    torch.manual_seed(0)
    kgen.sample(logits, **pair)
    after = randn(4)
    torch.manual_seed(0)
    assert torch.equal(after, randn(4))


@pytest.mark.slow
def test_the_distribution_across_the_offsets_of_one_seed():
    logits, offsets = 2 * randn(300), torch.arange(DRAWS, device=DEVICE)
    tokens = kgen.sample(logits.expand(DRAWS, -1), top_p=0.9, seeds=tensor(5, torch.int64), offsets=offsets)
    assert_drawn_from(tokens, probabilities(logits, top_p=0.9))


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"min_p": 1.5}, ValueError, "min_p must be from 0 to 1"),
        ({"seeds": [1, 2]}, ValueError, "both seeds and offsets"),
        ({"seeds": [1, 2, 3], "offsets": [0, 0]}, ValueError, "seeds must be"),
        ({"seeds": [1, 2], "offsets": [0.0, 0.0]}, TypeError, "offsets must be int32 or int64"),
    ],
)
def test_bad_min_p_seeds_and_offsets_are_named(options, error, words):
    tensors = {name: torch.tensor(value, device=DEVICE) for name, value in options.items() if isinstance(value, list)}
    with pytest.raises(error, match=words):
        kgen.sample(randn(2, 9), **options | tensors)
