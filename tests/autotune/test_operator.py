"""An operator declared as a user would."""

import pytest
import torch
from built_ins import SOFTMAX
from helpers import DEVICE, ON_GPU, ROOT, python, randn
from small_kernels import BLOCKS, accumulate, by_blocks, double, double_strided
from torch.autograd import forward_ad
from triton import Config
from user_operators import describe

import kgen
from kgen.autotune import Buffer, Operator, Variant, autotune
from kgen.autotune.operators import layouts
from kgen.autotune.tuner import tuning
from kgen.autotune.tuner.accuracy import Expectation
from kgen.cache.records import Filter
from kgen.runtime import compat


def launch(problem, kernel):
    kernel[by_blocks](problem.x, problem.outputs[0], problem.x.numel())


def variant(name, fault="", **options):
    configs = [Config(config.kwargs | {"FAULT": fault}) for config in BLOCKS]
    return Variant(name, [autotune(configs, [])(double)], launch, **options)


def doubler(*variants):
    return Operator("double", describe=describe, variants=variants, reference=lambda x: x * 2)


def test_wrong_candidates_cannot_win_even_on_zeros(store):
    operator = doubler(variant("right"), variant("half", "half"), variant("last", "last"))
    assert not operator(torch.zeros(100, device=DEVICE)).any()
    trials = store.trials(store.get(1))
    assert (trials[0].variant, trials[0].status) == ("right", "won")
    notes = {trial.variant: trial.note for trial in trials if trial.status == "wrong"}
    assert "unwritten" in notes["half"] and "error" in notes["last"] and len(trials) == 6


def test_no_right_candidate_is_an_error_and_no_record(store):
    with pytest.raises(RuntimeError, match=r"no candidate of double works on fp32\[100\]"):
        doubler(variant("half", "half"))(randn(100))
    assert store.records(Filter()) == []


def test_inputs_on_which_every_candidate_seems_wrong_are_drawn_again(store):
    unlucky = torch.empty(100, device=DEVICE).normal_(generator=torch.Generator(DEVICE).manual_seed(0))

    def reference(x):
        return x * (0 if torch.equal(x.float(), unlucky) else 2)

    operator = Operator("double", describe=describe, variants=[variant("right")], reference=reference)
    assert torch.equal(operator(unlucky), unlucky * 2)
    assert {trial.status for trial in store.trials(store.get(1))} <= {"won", "lost", "dropped"}


def test_two_launches_share_a_zeroed_workspace_and_a_config():
    def two_steps(problem, first, second):
        n, workspace = problem.x.numel(), Buffer(problem.x.shape, problem.dtype, zeroed=True)
        chosen = first[by_blocks](problem.x, workspace, n)
        second[by_blocks](workspace, problem.outputs[0], n, BLOCK=chosen["BLOCK"])

    operator = doubler(Variant("two", [autotune(BLOCKS, [])(accumulate), double], two_steps))
    for x in (randn(100), randn(100)):
        assert torch.equal(operator(x), x * 2)


def test_a_full_table_of_plans_loses_only_its_oldest(monkeypatch):
    monkeypatch.setattr("kgen.runtime.cache.BoundedCache.MOST", 3)
    operator, kept = doubler(variant("right")), []
    for n in range(40, 46):
        operator(randn(n))
        kept.append(list(operator._prepared))
    assert [len(keys) for keys in kept] == [1, 2, 3, 3, 3, 3] and kept[-1][:2] == kept[-2][1:]


def test_sizes_are_tuned_by_the_bucket(contests):
    operator = doubler(variant("right"))
    for n in range(33, 133):
        x = randn(n)
        assert torch.equal(operator(x), x * 2)
    assert [bucket.sizes for bucket in contests] == ["n=64", "n=128", "n=256"]


def test_a_winner_does_not_serve_an_input_that_it_does_not_support():
    operator = doubler(
        variant("even", supports=lambda problem: problem.x.numel() % 2 == 0),
        variant("odd", supports=lambda problem: problem.x.numel() % 2 == 1),
    )
    for n, name in [(40, "even"), (41, "odd")]:
        operator(x := randn(n))
        assert kgen.explain(operator, x).variant == name


def test_tuning_leaves_the_input_and_the_random_state_alone():
    x = randn(100)
    get_state = torch.cuda.get_rng_state if ON_GPU else torch.get_rng_state
    before, state = x.clone(), get_state()
    doubler(variant("right"))(x)
    assert torch.equal(x, before) and torch.equal(state, get_state())


def test_without_memory_to_tune_it_warns_and_runs(monkeypatch, store):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuning, "hold_contest", exhausted)
    x = randn(100)
    with pytest.warns(RuntimeWarning, match="no memory"):
        assert torch.equal(doubler(variant("right"))(x), x * 2)
    assert store.records(Filter()) == []


def test_clear_losers_get_fewer_timings(monkeypatch, store):
    times = {}

    class Scripted:
        on_gpu = True

        def __init__(self, device):
            pass

        def sample(self, runs, repeats, reset):
            return {name: [times.setdefault(name, [12.0, 50.0, 10.0, 10.5][len(times) % 4])] * repeats for name in runs}

    monkeypatch.setattr("kgen.autotune.tuner.task.Stopwatch", Scripted)
    doubler(variant("a"), variant("b"))(randn(100))
    assert [(t.variant, t.status, t.microseconds, t.note) for t in store.trials(store.get(1))] == [
        ("b", "won", 10.0, ""),
        ("b", "lost", 10.5, ""),
        ("a", "dropped", 12.0, "after 8 timings"),
        ("a", "dropped", 50.0, "after 3 timings"),
    ]


def test_explain_names_the_part_of_the_key_that_differs():
    doubler(variant("right"))(x := randn(100))
    explanation = kgen.explain(doubler(variant("renamed")), x)
    assert explanation.status == "untuned" and "differs in candidates" in explanation.reason


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_check_is_relative_to_tiny_outputs(dtype):
    x = randn(2, 100_000, dtype=dtype)
    expected, y = Expectation(torch.softmax, (x, -1)), torch.softmax(x, -1)
    assert expected.fault([y]) is None
    assert expected.fault([y * 1.05]) and expected.fault([y * (y > 1e-5)]) and expected.fault([y * torch.nan])


def test_a_large_input_is_checked_at_both_ends():
    x = torch.empty(3, 1001, 1000)
    (first, _), (last, (output,)) = SOFTMAX.sample((x, 1, None, None, None), [x])
    assert first.input.data_ptr() == x.data_ptr() and first.input.shape == last.input.shape == (1, 1001, 261)
    assert output[-1, -1, -1].data_ptr() == x[-1, -1, -1].data_ptr()


def test_configs_that_read_the_same_are_told_apart():
    hooks = [lambda args: args["x"].zero_(), lambda args: None]
    configs = [Config({"BLOCK": 64}, pre_hook=hook) for hook in hooks]
    task = doubler(Variant("hooked", [autotune(configs, [])(double)], launch)).task([randn(100)])
    assert [task.find("hooked", candidate.config).configs[0].pre_hook for candidate in task.candidates] == hooks


def test_a_backward_pass_that_reaches_an_operator_without_one_is_an_error():
    operator, x = doubler(variant("right")), randn(100)
    assert not operator(x).requires_grad
    y = operator(x.requires_grad_())
    assert torch.equal(y, 2 * x)
    with pytest.raises(NotImplementedError, match="double has no backward pass"):
        (y + x).sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="double has no forward-mode"):
        operator(forward_ad.make_dual(x.detach(), x.detach()))
    with torch.no_grad():
        assert not operator(x).requires_grad


@pytest.mark.slow
def test_on_the_cpu_the_reference_keeps_its_gradient():
    script = """
import torch
from user_operators import OPERATORS
x = torch.ones(3, requires_grad=True)
print(torch.autograd.grad(OPERATORS[0](x).sum(), x)[0].tolist())
"""
    assert python("-c", script, env={"TRITON_INTERPRET": None}, cwd=ROOT / "tests").stdout == "[2.0, 2.0, 2.0]\n"


@pytest.mark.parametrize("laid_out", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[0].expand(10, 10)])
def test_a_winner_is_checked_on_each_new_kind_of_layout(laid_out):
    # Not the check's own random numbers, which a kernel that reads too far could find in freed memory.
    operator, x = doubler(variant("right")), 1 + randn(10, 10)
    strided = laid_out(x)
    operator(strided.contiguous())
    with pytest.raises(RuntimeError, match=r"no candidate of double works on .* strides"):
        operator(strided)


def test_each_kind_is_checked_once_and_a_candidate_that_is_right_on_it_takes_over(monkeypatch, store):
    def launch_in_place(problem, kernel):
        kernel[by_blocks](problem.x, problem.outputs[0], problem.x.numel(), problem.x.stride(0))

    monkeypatch.setattr(compat, "deterministic", lambda: True)
    operator = doubler(variant("dense"), Variant("strided", [autotune(BLOCKS, [])(double_strided)], launch_in_place))
    checked, check = [], layouts.fault_of
    monkeypatch.setattr(layouts, "fault_of", lambda task, one: checked.append(one.variant) or check(task, one))
    for x in randn(100), randn(101), randn(200)[::2], randn(202)[::2], randn(303)[::3]:
        assert torch.equal(operator(x), 2 * x)
    assert checked == ["dense", "dense", "dense", "strided"]


def test_where_checking_is_not_allowed_it_warns_once(monkeypatch, recwarn):
    doubler(variant("right"))(x := randn(10, 10))
    monkeypatch.setenv("KGEN_MODE", "frozen")
    operator = doubler(variant("right"))
    operator(x), operator(randn(9, 11))
    assert not recwarn
    operator(x.T), operator(randn(10, 20)[:, ::2])
    assert ["not checked double" in str(one.message) and "frozen" in str(one.message) for one in recwarn] == [True]
