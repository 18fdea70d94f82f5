import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from attention_helpers import assert_close
from helpers import DEVICE, ON_GPU, needs_gpu, python, randn
from sample_records import RECORD
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import kgen
from kgen.autotune.tuner import timing
from kgen.cache.records import Filter
from kgen.integrations import arrivals, buckets, comparison, overrides, switch
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache

sdpa = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(comparison, "_known", BoundedCache())
    monkeypatch.setattr(arrivals, "_by_place", BoundedCache())
    yield
    kgen.disable()


@pytest.fixture
def untuned(monkeypatch):
    monkeypatch.setattr(compat, "deterministic", lambda: True)


@pytest.fixture
def timings(monkeypatch):
    """Sets the GPU's and the host's microseconds for each side. The tuner's own timings are real."""
    given = {}

    class Stopwatch(timing.Stopwatch):
        def sample(self, runs, repeats):
            self.host_microseconds = {run: [given[side][1]] for side, run in runs.items()}
            return {side: [given[side][0]] for side in runs}

    monkeypatch.setattr(comparison, "Stopwatch", Stopwatch)
    return given


@pytest.fixture
def first_calls(monkeypatch):
    """Sets the microseconds that a new shape adds on each side, and lists the calls that were timed for that."""
    given = {"timed": []}

    def on_host(run, device):
        run()
        given["timed"].append(run)
        return 20 + given[run.args[0]] * (given["timed"].count(run) == 1)

    monkeypatch.setattr(comparison, "_on_host", on_host)
    return given


def went(side):
    counts = {}
    for route in kgen.report():
        if route.side == side:
            counts[route.operator] = counts.get(route.operator, 0) + route.calls
    return counts


def reasons():
    return " ".join(route.reason for route in kgen.report())


def with_gradient(function, x):
    out = function(x := x.detach().requires_grad_())
    return out.detach(), *torch.autograd.grad(out.sin().sum(), x)


CALLS = {
    "function": (lambda x: torch.softmax(x, 1), "softmax"),
    "method": (lambda x: x.softmax(-1), "softmax"),
    "module": (nn.Softmax(0), "softmax"),
    "log_softmax": (nn.LogSoftmax(1), "log_softmax"),
    "cross_entropy": (lambda x: functional.cross_entropy(x, x.detach().argmin(1)), "cross_entropy"),
    "CrossEntropyLoss": (
        lambda x: nn.CrossEntropyLoss(x.detach()[0, :, 0].abs(), None, 1, None, "none")(x, x.argmin(1)),
        "cross_entropy",
    ),
    "logsumexp": (lambda x: x.logsumexp((0, 2), keepdim=True), "logsumexp"),
    "rms_norm": (lambda x: functional.rms_norm(x, (3, 8), x[0]), "rms_norm"),
    "RMSNorm": (nn.RMSNorm(8, elementwise_affine=False), "rms_norm"),
    "layer_norm": (lambda x: functional.layer_norm(x, (3, 8), x[0], x[1]), "layer_norm"),
    "LayerNorm": (nn.LayerNorm(8, elementwise_affine=False), "layer_norm"),
    "sdpa": (
        lambda x: sdpa(x[None], x[None, :1], x[None, 1:], is_causal=True, scale=0.2, enable_gqa=True),
        "attention",
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_existing_calls_go_to_kgen_with_their_gradients(call, untuned):
    (function, operator), x = CALLS[call], randn(2, 3, 8)
    exact = with_gradient(function, x.double())
    with kgen.enable(force=True):
        found = with_gradient(function, x)
        with torch.inference_mode():
            assert torch.equal(function(x), found[0])
    for actual, wanted in zip(found, exact, strict=True):
        assert_close(actual, wanted, eps=2**-17)
    assert went("kgen") == {operator: 2} | ({f"{operator}.backward": 1} if "softmax" in operator else {})
    assert not went("torch")


def test_a_loss_with_label_smoothing_is_routed(untuned):
    x = randn(2, 3, 8)
    loss = partial(functional.cross_entropy, target=x.argmin(1), weight=randn(3).abs(), label_smoothing=0.1)
    wanted = with_gradient(loss, x)
    with kgen.enable(force=True):
        torch.testing.assert_close(with_gradient(loss, x), wanted)
    assert went("kgen") == {"cross_entropy": 1}


@pytest.mark.parametrize("only, soft, reason", [("log_softmax", False, ""), (None, True, "class indices")])
def test_a_loss_that_stays_with_torch_still_sends_its_log_softmax(only, soft, reason, untuned):
    x = randn(2, 3, 8)
    loss = partial(functional.cross_entropy, target=x.softmax(1) if soft else x.argmin(1))
    wanted = with_gradient(loss, x)
    with kgen.enable(only, force=True):
        torch.testing.assert_close(with_gradient(loss, x), wanted)
    assert went("kgen") == {"log_softmax": 1, "log_softmax.backward": 1} and reason in reasons()


def test_a_weighted_loss_is_compared_on_its_own_labels_and_refuses_what_torch_does(timings):
    x, weight = randn(6, 5), randn(5).abs()
    loss = partial(functional.cross_entropy, target=x.argmin(1), weight=weight)
    wanted = with_gradient(loss, x)
    timings.update(kgen=(1, 1), torch=(9, 9))
    with kgen.enable("cross_entropy"):
        torch.testing.assert_close(with_gradient(loss, x), wanted)
        assert went("kgen") == {"cross_entropy": 1}
        with pytest.raises(RuntimeError, match="Half"):
            loss(x, weight=weight.half())


def test_multihead_attention_under_autocast_and_a_wider_weight_keep_torchs_dtypes(untuned):
    layer, norm, x = nn.MultiheadAttention(16, 2, device=DEVICE), nn.RMSNorm(16, device=DEVICE), randn(5, 1, 16)

    def run():
        with torch.autocast(DEVICE, torch.bfloat16):
            y = layer(x, x, x, need_weights=False)[0]
            inside = [y, norm(y), y.softmax(-1), y.logsumexp(-1)]
            inside.append(functional.cross_entropy(y[:, 0], x[:, 0].argmax(1), x[0, 0].abs()))
        return [*inside, norm(y), y.half().log_softmax(-1, torch.float32)]

    wanted = run()
    with kgen.enable(force=True):
        torch.testing.assert_close(run(), wanted, rtol=0.03, atol=0.03)
    assert set(went("kgen")) == {"attention", "rms_norm", "softmax", "logsumexp", "log_softmax", "cross_entropy"}


def test_disable_and_nested_blocks_restore_the_dispatcher(untuned):
    def tables():
        names = "_softmax", "logsumexp", "rms_norm", "scaled_dot_product_attention", "add.Tensor"
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]

    before, x = tables(), randn(2, 8)
    kgen.enable(only=["softmax"], force=True)
    assert [now == then for now, then in zip(tables(), before, strict=True)] == [False] + [True] * 4
    with pytest.raises(KeyError), kgen.enable(only="logsumexp", force=True):
        x.softmax(0), x.logsumexp(0)
        assert went("kgen") == {"logsumexp": 1}
        raise KeyError
    x.softmax(0), x.logsumexp(0), x.log_softmax(0)
    kgen.disable()
    x.softmax(0)
    assert went("kgen") == {"softmax": 1} and tables() == before
    with kgen.enable():
        assert tables()[-1] == before[-1] and not torch.overrides.has_torch_function([x])
    assert tables() == before and str(kgen.report()) == "kgen has seen no call"


def is_on():
    return "switch.py" in torch._C._dispatch_dump_table("aten::_softmax")


def test_blocks_on_two_threads_overlap_in_any_order():
    def on_its_own_thread(step):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(step).result()

    with ThreadPoolExecutor(1) as other:
        first = kgen.enable()
        first.__enter__()
        second = other.submit(kgen.enable).result()
        other.submit(second.__enter__).result()
        first.__exit__()
        assert is_on()
        other.submit(second.__exit__).result()
    assert not is_on()
    with kgen.enable():
        on_its_own_thread(kgen.disable)
        assert not is_on()
    assert not is_on()


def test_what_a_block_sets_ends_with_it_and_switching_often_keeps_nothing():
    kgen.enable()
    with kgen.enable():
        kgen.disable()
    assert is_on()
    for _ in range(20):
        kgen.enable(), kgen.disable()
    with kgen.enable():
        kgen.enable()
    assert not is_on() and len(switch._SWITCH._requests) == 1


def test_as_a_decorator_it_holds_during_each_call(untuned):
    decorate = kgen.enable(only="softmax", force=True)

    @decorate
    def function(x):
        return x.softmax(0).sum(), is_on()

    @kgen.enable()
    def generator():
        yield is_on()

    @kgen.enable()
    async def coroutine():
        return is_on()

    assert not is_on() and list(generator()) == [True] and asyncio.run(coroutine())
    assert function(randn(8))[1] and function(randn(8))[1] and not is_on() and went("kgen") == {"softmax": 2}
    with pytest.raises(TypeError, match="decorates a function"):
        kgen.enable()(nn.Linear)
    with pytest.raises(TypeError, match="needs parentheses"):
        kgen.enable(function)
    assert not is_on()


def test_attention_has_the_higher_derivatives_that_torch_has(untuned):
    def derivatives():
        (first,) = torch.autograd.grad(sdpa(q, q, q, is_causal=True).sin().sum(), q, create_graph=True)
        batched = torch.autograd.grad(sdpa(q, q, q), q, torch.stack([q, 2 * q]).detach(), is_grads_batched=True)
        return first, *torch.autograd.grad(first.square().sum(), q), *batched

    q = randn(1, 2, 3, 8).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        wanted = derivatives()
    with kgen.enable(force=True):
        torch.testing.assert_close(derivatives(), wanted, rtol=1e-4, atol=1e-4)
    assert went("kgen") == {"attention": 2}


LAID_OUT = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(1),
    "cross_entropy": lambda x: functional.cross_entropy(x, x.argmax(1), reduction="none"),
    "rms_norm": lambda x: functional.rms_norm(x, [8]),
    "layer_norm": lambda x: functional.layer_norm(x, [8]),
    "attention": lambda x: sdpa(x, x, x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16][: 1 + ON_GPU], ids=str)
@pytest.mark.parametrize("name", LAID_OUT)
def test_results_have_torchs_strides(name, dtype, untuned):
    orders = [(2, 0, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3), (0, 1, 2, 3), (1, 0, 3, 2)]
    for order in itertools.permutations(range(4)) if ON_GPU else orders:
        x = torch.empty_permuted((2, 2, 3, 8), order, dtype=dtype, device=DEVICE).normal_()
        wanted = LAID_OUT[name](x)
        with kgen.enable(name, force=True):
            found = LAID_OUT[name](x)
        assert went("kgen") == {name: 1} and found.stride() == wanted.stride(), order
        torch.testing.assert_close(found, wanted, **{"rtol": 4e-3, "atol": 4e-3} if dtype == torch.float16 else {})


def test_on_rocm_operators_are_refused_and_enable_does_nothing(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    x = randn(1, 1, 5, 24)
    for call in kgen.softmax, kgen.quantize_float8, lambda x: kgen.attention(x, x, x):
        with pytest.raises(ValueError, match=r"need an NVIDIA GPU, .* ROCm"):
            call(x)
    with kgen.enable(force=True):
        assert not is_on() and x.softmax(0).eq(1).all() and "ROCm" in str(kgen.report())


def test_a_thread_that_was_already_running_is_served_too(untuned):
    enabled = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(lambda: enabled.wait() and randn(2, 8).softmax(0))
        kgen.enable(force=True)
        enabled.set()
        assert result.result().shape == (2, 8) and went("kgen") == {"softmax": 1}


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda: sdpa(*[randn(1, 1, 2, 8).double()] * 3), "not torch.float64"),
        (lambda: sdpa(*[randn(1, 1, 2, 264)] * 3), "head sizes up to 256"),
        (lambda: functional.rms_norm(randn(2, 8).double(), [8]), "not torch.float64"),
        (lambda: sdpa(*[randn(1, 2, 8)] * 3), "math backend"),
        (lambda: torch.arange(4, device=DEVICE).logsumexp(0), "the input is torch.int64"),
        (lambda: randn(3, 0).logsumexp(1), "the input is empty"),
        (lambda: torch.func.grad(lambda x: functional.rms_norm(x, [8])[0])(randn(8)), ""),
        (lambda: torch.func.jvp(lambda x: functional.rms_norm(x, [8]), (randn(8),), (randn(8),)), "transforming"),
    ],
)
def test_what_kgen_does_not_support_stays_with_torch(function, reason, untuned):
    torch.manual_seed(1)
    wanted = function()
    torch.manual_seed(1)
    with kgen.enable(force=True):
        torch.testing.assert_close(function(), wanted)
    assert went("torch") and reason in reasons()


def test_a_vectorised_jacobian(untuned):
    jacobian = partial(
        torch.autograd.functional.jacobian, lambda x: functional.rms_norm(x, [8]), randn(8), vectorize=True
    )
    wanted = jacobian()
    with kgen.enable(force=True):
        torch.testing.assert_close(jacobian(), wanted)
    assert went("kgen") == {"rms_norm": 1}


@pytest.mark.parametrize("call", ["CrossEntropyLoss", "rms_norm"])
def test_vmap_over_a_backward_pass(call, untuned):
    def gradients():
        out = CALLS[call][0](x)
        return torch.vmap(lambda dy: torch.autograd.grad(out, x, dy.expand_as(out), retain_graph=True))(
            x[:, 0].detach()
        )

    x = randn(2, 3, 8).requires_grad_()
    wanted = gradients()
    with kgen.enable(force=True):
        torch.testing.assert_close(gradients(), wanted)
    assert went("kgen")[CALLS[call][1]] == 1


def test_a_graph_break_does_not_lead_the_compiler_into_kgen(untuned):
    def layers(x):
        for _ in range(2):
            x = functional.rms_norm(x, [8]).softmax(-1)
            torch._dynamo.graph_break()
        return x

    wanted = layers(x := randn(2, 8))
    with kgen.enable(force=True):
        torch.testing.assert_close(torch.compile(layers, backend="eager")(x), wanted)
    assert went("kgen") == {"rms_norm": 2, "softmax": 2}


@pytest.mark.slow
def test_gradients_compile_rightly_after_a_first_trace_while_enabled():
    script = f"""
import torch, kgen
x = torch.randn(2, 8, device="{DEVICE}", requires_grad=True)
def gradient(wrap=lambda function: torch.compile(function, backend="aot_eager")):
    torch.compiler.reset()
    return torch.autograd.grad(wrap(lambda x: (torch.nn.functional.rms_norm(x, [8]) + x).sin().sum())(x), x)
with kgen.enable(only="rms_norm"):
    inside = gradient()
torch.testing.assert_close([inside, gradient()], [gradient(lambda function: function)] * 2)
print("same")
"""
    assert python("-c", script).stdout == "same\n"


def test_bad_input_gets_torchs_own_error():
    with kgen.enable(force=True), pytest.raises(IndexError, match="Dimension out of range"):
        randn(2, 3).softmax(2)


def test_second_derivatives_and_the_compiler_still_work(untuned):
    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(x, x, functional.rms_norm(x, [8]).softmax(-1))

    def second():
        (first,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    x = randn(1, 1, 3, 8).requires_grad_()
    wanted, plain = second(), with_gradient(function, x)
    with kgen.enable(force=True):
        torch.testing.assert_close(second(), wanted)
        assert "math backend" in reasons() and "rms_norm" in went("kgen")
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(with_gradient(compiled, x), plain)
        with torch.inference_mode():
            torch.testing.assert_close(compiled(x.clone()), plain[0])


@pytest.mark.parametrize(
    "ours, theirs, side",
    [((5, 10), (9, 8), "kgen"), ((5, 30), (9, 8), "torch"), ((9, 8), (5, 30), "torch"), ((99.5, 5), (100, 9), "torch")],
    ids=["faster", "by the host", "by the GPU", "a tie"],
)
def test_a_bucket_goes_to_the_faster_side_and_the_answer_is_stored(ours, theirs, side, timings, store, monkeypatch):
    timings.update(kgen=ours, torch=theirs)
    with kgen.enable():
        randn(3, 23).softmax(1), randn(4, 19).softmax(1)
    assert went(side) == {"softmax": 2} and f"kgen {ours[0]:.1f} + {ours[1]:.1f}" in str(kgen.report())
    assert [record.variant for record in store.records(Filter("enable"))] == [side]

    timings.clear(), comparison._known.clear(), monkeypatch.setenv("KGEN_MODE", "frozen")
    with kgen.enable():
        randn(3, 21).softmax(1)
        assert went(side) == {"softmax": 1}
        randn(3, 300).softmax(1)
    assert kgen.report()[-1].side == "torch" and "the mode is frozen" in reasons()


def test_tuning_checks_against_torch_and_not_against_kgen(contests):
    with kgen.enable(force=True):
        kgen.log_softmax(randn(3, 70, 5), 1)
    assert len(contests) == 1 and not kgen.report()


@pytest.mark.parametrize("reentrant", [False, True])
def test_comparing_disturbs_neither_the_random_state_nor_a_checkpoint(reentrant, timings):
    def gradient(function):
        torch.manual_seed(1)
        function(leaf := x.clone().requires_grad_()).sum().backward()
        return leaf.grad

    def layer(x):
        return sdpa(x, x, x, dropout_p=0.5).sin()

    x = randn(1, 1, 4, 8, dtype=torch.float16)
    timings.update(kgen=(1, 1), torch=(9, 9))
    with kgen.enable():
        assert torch.equal(gradient(lambda x: checkpoint(layer, x, use_reentrant=reentrant)), gradient(layer))
    assert went("kgen") == {"attention": 3} and len(kgen.report()) == 1


EARLY = arrivals.FEW_SHAPES + comparison.NEW_SHAPES - 1
"""The shapes that keep the warm winner, where new shapes have yet to be compared."""


def decode(lengths, layers=2):
    q = randn(1, 2, 1, 16, dtype=torch.float16)
    for length in lengths:
        k, v = randn(2, 1, 1, length, 16, dtype=torch.float16)
        for _ in range(layers):
            found = sdpa(q, k, v, enable_gqa=True)
        torch.testing.assert_close(found, (q.float() @ k.float().mT / 4).softmax(-1).half() @ v, rtol=0.01, atol=0.01)


def test_a_growing_cache_turns_its_bucket_and_the_answer_is_stored(timings, first_calls, store, monkeypatch):
    timings.update(kgen=(9, 10), torch=(5, 10)), first_calls.update(kgen=200, torch=50_000)
    with kgen.enable("attention"):
        decode(range(10, 20))
    assert went("torch") == {"attention": 2 * EARLY} and went("kgen") == {"attention": 2 * (10 - EARLY)}
    assert "keeps bringing new shapes" in reasons() and "a new shape adds kgen 200, torch 50000 µs" in reasons()
    stored = [(record.variant, record.config) for record in store.records(Filter("enable"))]
    assert sorted(stored) == [("kgen", '{"most_calls": 12450}'), ("torch", "{}")]

    with kgen.enable("attention"):  # each shape keeps its side, in a later block too
        decode([10, 19, 25], layers=1)
    assert (went("torch"), went("kgen")) == ({"attention": 1}, {"attention": 2})

    timings.clear(), first_calls.clear(), comparison._known.clear(), arrivals._by_place.clear()
    monkeypatch.setenv("KGEN_MODE", "frozen")
    with kgen.enable("attention"):
        decode(range(10, 20), layers=1)
    assert went("torch") == {"attention": arrivals.FEW_SHAPES} and went("kgen")


@pytest.mark.parametrize(
    "lengths, layers, gpu, first, is_timed",
    [
        ([10, 11, 12, 13] * 3, 2, 9, 50_000, False),
        (range(10, 20), 2, 9, 900, True),
        (range(10, 20), 6, 1005, 5200, True),
    ],
    ids=["a few fixed shapes", "a small saving", "many calls for each shape"],
)
def test_the_warm_winner_keeps_its_bucket(lengths, layers, gpu, first, is_timed, timings, first_calls):
    timings.update(kgen=(gpu, 10), torch=(5, 10)), first_calls.update(kgen=200, torch=first)
    with kgen.enable("attention"):
        decode(lengths, layers)
    assert went("torch") == {"attention": layers * len(lengths)} and not went("kgen")
    assert len(first_calls["timed"]) == is_timed * 4 * comparison.NEW_SHAPES


def test_new_shapes_can_also_turn_a_bucket_to_torch(timings, first_calls):
    timings.update(kgen=(5, 10), torch=(9, 10)), first_calls.update(kgen=3000, torch=0)
    with kgen.enable("softmax"):
        for length in range(33, 53, 2):
            randn(3, length).softmax(1)
    assert (went("kgen"), went("torch")) == ({"softmax": EARLY}, {"softmax": 10 - EARLY})


@pytest.mark.parametrize("mode", ["frozen", "strict"])
def test_new_shapes_are_timed_only_where_tuning_is_allowed(mode, timings, first_calls):
    timings.update(kgen=(9, 10), torch=(5, 10))
    with kgen.enable("attention"):
        decode([10])
        kgen.configure(mode=mode)
        with mock.patch.object(comparison, "recorded", wraps=comparison.recorded) as looked_up:
            decode(range(11, 21))
    assert went("torch") == {"attention": 22} and not first_calls["timed"] and looked_up.call_count == 2


def test_a_failure_to_time_new_shapes_is_reported_and_spares_the_call(timings, monkeypatch):
    timings.update(kgen=(9, 10), torch=(5, 10))
    monkeypatch.setattr(comparison, "_on_host", timer := mock.Mock(side_effect=torch.OutOfMemoryError("no memory")))
    with kgen.enable("attention"):
        decode(range(10, 20))
    assert went("torch") == {"attention": 20} and "new shapes were not compared" in reasons() and timer.call_count == 1


def test_a_first_call_is_timed_on_strides_that_the_program_has_not_used(monkeypatch, untuned):
    monkeypatch.setattr(comparison, "_runs", runs := mock.Mock(wraps=comparison._runs))
    args, override = tuple(randn(3, 1, 2, 5, 16)), overrides.OVERRIDES[-1]
    place = buckets.Place((task := buckets.task_of(override, override.convert(*args))).bucket, task.device, False)
    assert set(comparison.time_first_call(comparison.Specimen(override, args, {}, place))) == {"kgen", "torch"}
    assert [(one.shape, one.stride(0)) for one in runs.call_args[0][0].args] == [(args[0].shape, 176)] * 3


@pytest.mark.parametrize("config", ["{}", "[]", '{"most_calls": "many"}', '{"most_calls": 1e999}', "?"])
def test_a_damaged_record_of_new_shapes_turns_nothing(config):
    assert comparison.most_calls(replace(RECORD, config=config)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_its_side_when_the_bucket_turns_between_its_passes(reentrant, timings, first_calls):
    def gradients(function):
        torch.manual_seed(1)
        leaves = [x[:, :, :length].clone().requires_grad_() for length in range(9, 17)]
        return torch.autograd.backward([function(leaf).sum() for leaf in leaves]) or [leaf.grad for leaf in leaves]

    def layer(x):
        return sdpa(x, x, x, dropout_p=0.5).sin()

    x = randn(1, 1, 16, 16, dtype=torch.float16)
    timings.update(kgen=(9, 10), torch=(5, 10)), first_calls.update(kgen=200, torch=50_000)
    with kgen.enable("attention"):
        found = gradients(lambda x: checkpoint(layer, x, use_reentrant=reentrant))
        assert (went("torch"), went("kgen")) == ({"attention": 2 * EARLY}, {"attention": 2 * (8 - EARLY)})
        torch.testing.assert_close(found, gradients(layer), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "cross_entropy", "attention"])
def test_guards_find_the_bucket_that_describing_a_new_shape_does(name, monkeypatch):
    def reported():
        with kgen.enable(name):
            for n in range(17, 130):
                for call in CALLS_OF_LENGTH[name]:
                    call(n)
        return kgen.report()

    monkeypatch.setattr(compat, "deterministic", lambda: True)
    with (
        mock.patch.object(buckets, "MOST_TRACES", 0),
        mock.patch.object(buckets, "task_of", wraps=buckets.task_of) as f,
    ):
        wanted = reported()
    with mock.patch.object(buckets, "task_of", wraps=buckets.task_of) as described:
        assert reported() == wanted and len(wanted) > 2
    assert described.call_count < f.call_count / 3


CALLS_OF_LENGTH = {
    "softmax": [lambda n: randn(3, n, 5).softmax(-1), lambda n: randn(2, n).softmax(-1)],
    "rms_norm": [lambda n: functional.rms_norm(randn(3, n, 8), [8])],
    "cross_entropy": [lambda n: functional.cross_entropy(x := randn(3 * n, 8), x.argmax(1))],
    "attention": [lambda n: sdpa(randn(1, 2, 1, 16), *randn(2, 1, 2, n, 16), randn(1, 1, 1, n) > 0)],
}


def test_shapes_that_do_not_fit_get_torchs_error_in_a_known_bucket(untuned):
    def call(rows, labels):
        return functional.cross_entropy(randn(rows, 8), torch.zeros(labels, dtype=torch.int64, device=DEVICE))

    q = randn(1, 1, 1, 16)
    with kgen.enable(force=True):
        for length in 9, 10, 11:
            call(length, length), sdpa(q, *randn(2, 1, 1, length, 16), randn(1, 1, 1, length) > 0)
        with pytest.raises(ValueError, match="Expected input batch_size"):
            call(12, 13)
        with pytest.raises(RuntimeError):
            sdpa(q, *randn(2, 1, 1, 12, 16), randn(1, 1, 1, 13) > 0)
    assert went("kgen")["attention"] == 3 and went("torch")["attention"] == 1


@pytest.mark.parametrize("call", ["function", "cross_entropy", "rms_norm", "layer_norm", "sdpa"])
def test_a_repeated_signature_takes_its_own_tensors(call, untuned):
    function, inputs = CALLS[call][0], [randn(2, 3, 8) for _ in range(4)]
    wanted = [with_gradient(function, x) for x in inputs]
    with kgen.enable(force=True):
        torch.testing.assert_close([with_gradient(function, x) for x in inputs], wanted, rtol=1e-4, atol=1e-4)
    assert went("kgen")[CALLS[call][1]] == 4


def test_real_timings_keep_a_tiny_call_with_torch_and_the_deterministic_flag_forbids_them():
    x = randn(2, 8)
    with kgen.enable():
        with torch.inference_mode():
            functional.rms_norm(x, [8])
        assert "GPU + host µs were" in reasons() and (ON_GPU or went("torch"))
        torch.use_deterministic_algorithms(True)
        try:
            x.softmax(0)
        finally:
            torch.use_deterministic_algorithms(False)
    assert kgen.report()[-1].side == "torch" and "deterministic" in reasons()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"each name in `only` must be one of softmax, .* not 'group_norm'"):
        kgen.enable(only=["group_norm"])
    with pytest.raises(TypeError, match="force must be True or False"):
        kgen.enable(force="yes")


@pytest.mark.slow
def test_cpu_tensors_are_left_alone_outside_the_interpreter():
    script = "import torch, kgen; kgen.enable('softmax', force=True); torch.ones(2).softmax(0); print(kgen.report())"
    assert python("-c", script, env={"TRITON_INTERPRET": None}).stdout == "kgen has seen no call\n"


@needs_gpu
def test_a_capture_never_compares_and_a_later_call_does():
    x = randn(64, 21, 4099)
    with kgen.enable():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = x.softmax(1)
        assert went("torch") == {"softmax": 1} and "CUDA graph" in reasons()
        graph.replay()
        torch.testing.assert_close(x.softmax(1), y)
    assert "GPU + host µs were" in kgen.report()[-1].reason
