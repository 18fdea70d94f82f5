import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from attention_helpers import assert_close
from helpers import DEVICE, ON_GPU, needs_gpu, python, randn
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import kgen
from kgen.autotune.tuner import timing
from kgen.cache.records import Filter
from kgen.integrations import comparison, switch
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache

sdpa = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(comparison, "_known", BoundedCache())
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


@pytest.mark.parametrize(
    "only, smoothing, soft, reason",
    [("log_softmax", 0, False, ""), (None, 0.1, False, "label smoothing"), (None, 0, True, "class indices")],
)
def test_a_loss_that_stays_with_torch_still_sends_its_log_softmax(only, smoothing, soft, reason, untuned):
    x = randn(2, 3, 8)
    loss = partial(functional.cross_entropy, target=x.softmax(1) if soft else x.argmin(1), label_smoothing=smoothing)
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
