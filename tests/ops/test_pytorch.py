"""Every public operator under PyTorch's compiler, exporter and modes."""

import gc
import io
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import DEVICE, ON_GPU, needs_gpu, python, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import kgen
from kgen import modes
from kgen.autotune.operators.registry import operators
from kgen.ops.rotary.op import Rotary
from kgen.runtime import compat


def as_heads(x):
    """[1, 2, length, 8], transposed as in a model."""
    return x.unflatten(-1, (2, 8)).transpose(0, 1)[None]


def attention(x, w):
    mask = x[:, 0] * x[:, 1, None]
    return kgen.attention(
        as_heads(x), *[as_heads(x * w)[:, :1]] * 2, mask, is_causal=True, enable_gqa=True, return_lse=True
    )


def pair_attention(x, w):
    q, bias = as_heads(x)[:, :, None], (x[:, 0] * x[:, 1, None])[None, None, None]
    return kgen.pair_attention(q, q * w[:8], q, bias, q[..., None, :, 0] > -1, q)


def gate_attention(x, w):
    weights = {"qkv_weight": (w * w[:12, None]).view(3, 1, 4, 16), "out_linear_weight": (w * w[:4, None])[None]}
    return kgen.gate_attention(x[None, None], **weights, out_linear_bias=w, has_gating=False)


def varlen_attention(x, w):
    q, length = x.unflatten(-1, (2, 8)), x.shape[0]
    offsets = (torch.arange(3, device=x.device) * (length - 2)).clamp(max=length)
    return kgen.varlen_attention(q, q[:, :1] * w[:8], q[:, 1:], offsets, offsets, length, length, sinks=w[:2])


def flex_attention(x, w):
    q = as_heads(x)
    return kgen.flex_attention(q, q * w[:8], q, lambda score, b, h, i, j: score * w[h] + x[j, 0] * (i - j))


def linear_cross_entropy(x, w):
    options = {"linear_bias": w[:7], "label_smoothing": 0.1, "softcap": 5.0}
    return kgen.linear_cross_entropy(x, w * w[:7, None] / 4, x[:, :7].argmax(1), **options)


def write_cache(x, w):
    tokens, caches = x.detach().unflatten(-1, (2, 8)), [x.new_zeros(1, 16, 2, 8) for _ in range(2)]
    kgen.write_cache(tokens, tokens, *caches, torch.arange(x.shape[0], device=x.device) - 1, v_scale=0.5)
    return caches


# Each takes x of [length, 16] and w of [16].
def rotary(x, w):
    tokens, table = (x * w)[None, None], x.detach()[None]
    return Rotary.operator(tokens, tokens * 2, table.cos(), table.sin(), 1, 8, False, False, False, x.dtype)


DIFFERENTIABLE = {
    "softmax": lambda x, w: kgen.softmax(x, 0, scale=0.5, mask=w),
    "log_softmax": lambda x, w: kgen.log_softmax(x * w),
    "logsumexp": lambda x, w: kgen.logsumexp(x * w, 0),
    "cross_entropy": lambda x, w: kgen.cross_entropy(x * w, x.argmax(1), w.detach().abs(), ignore_index=3),
    "linear_cross_entropy": linear_cross_entropy,
    "layer_norm": lambda x, w: kgen.layer_norm(x, x.shape[-1], w, w * 2),
    "rms_norm": lambda x, w: kgen.rms_norm(x, x.shape[-1], w, 1e-5, residual=x * 2),
    "attention": attention,
    "pair_attention": pair_attention,
    "gate_attention": gate_attention,
    "varlen_attention": varlen_attention,
    "flex_attention": flex_attention,
    "rotary": rotary,
}
CALLS = DIFFERENTIABLE | {
    "quantize_float8": lambda x, w: [one.float() for one in kgen.quantize_float8(x.T, dim=0)],
    "sample": lambda x, w: kgen.sample(x, x[:, 0].abs(), top_k=1, top_p=0.9),
    "write_cache": write_cache,
}
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """The first candidate runs, so that results repeat. Torch's own flag would also change what its compiler does."""
    monkeypatch.setattr(compat, "deterministic", lambda: True)
    yield
    torch.compiler.reset()


def inputs(length=5):
    return randn(length, 16).requires_grad_(), randn(16).requires_grad_()


def results(function, x, w):
    """The outputs, and then the gradients if there are any."""
    outputs = tree_leaves(function(x, w))
    loss = sum(output.sin().sum() for output in outputs if output.requires_grad)
    return [output.detach().clone() for output in outputs] + list(
        torch.autograd.grad(loss, [x, w]) if torch.is_tensor(loss) else []
    )


def assert_same(function, eager, x, w):
    torch.testing.assert_close(results(function, x, w), results(eager, x, w), rtol=2e-5, atol=2e-5)


def everything(x, w):
    return [call(x, w) for call in CALLS.values()]


def kgen_ops(graph):
    return {node.target.name().removeprefix("kgen::") for node in graph.nodes if str(node.target).startswith("kgen.")}


def test_the_calls_cover_every_operator():
    assert {name.partition(".")[0] for name in operators()} <= set(CALLS)


@each_call
def test_one_graph_serves_every_length(name):
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled, CALLS[name], *inputs(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, CALLS[name], *inputs(7))


@pytest.mark.parametrize("options", [{"dynamic": True}, *[{}, {"mode": "reduce-overhead"}] * ON_GPU], ids=str)
@pytest.mark.slow
def test_inductor(options):
    compiled, skips = torch.compile(everything, fullgraph=True, **options), torch._dynamo.utils.counters["inductor"]
    for _ in range(4 if "mode" in options else 1):
        assert_same(compiled, everything, *inputs())
    assert not skips["cudagraph_skips"]


@needs_gpu
def test_the_first_call_may_tune_inside_reduce_overhead(monkeypatch, contests):
    monkeypatch.undo()

    def function(x, w):
        q = x.view(1, 2, -1, 24)
        return kgen.attention(q, q, q * w, is_causal=True), kgen.rms_norm(q, 24, w), kgen.softmax(x)

    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same(compiled, function, randn(46, 24).requires_grad_(), randn(24).requires_grad_())


def test_compiled_calls_draw_anew():
    def draw(x):
        return [kgen.sample(x * 0), kgen.sample(x * 0), kgen.attention(x, x, x, dropout_p=0.5)]

    compiled = torch.compile(
        draw, fullgraph=True, **{"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"}
    )
    x = randn(4, 128)
    draws = [tuple(one.flatten().tolist()) for _ in range(4 if ON_GPU else 2) for one in compiled(x)]
    assert len(set(draws)) == len(draws)


@pytest.mark.slow
def test_a_first_use_inside_the_compiler_and_cpu_tensors():
    script = """
import torch, kgen
def function(x):
    return kgen.attention(x, x, kgen.softmax(x), x @ x.T), kgen.sample(x, 0), kgen.quantize_float8(x)[1]
x = torch.randn(3, 8, requires_grad=True)
found, wanted = torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x)
torch.testing.assert_close(found, wanted)
torch.testing.assert_close(*(torch.autograd.grad(one[0].sin().sum(), x) for one in (found, wanted)))
print("same")
"""
    assert python("-c", script, env={"TRITON_INTERPRET": None}).stdout == "same\n"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_export_keeps_the_ops_and_a_dynamic_length(strict):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return everything(x, w)

    shapes = {0: torch.export.Dim("length", min=3, max=4096)}, None
    torch.export.save(
        torch.export.export(Model(), inputs(), dynamic_shapes=shapes, strict=strict), saved := io.BytesIO()
    )
    program = torch.export.load(saved)
    assert kgen_ops(program.graph) == {*CALLS, "fused"} - {"gate_attention", "layer_norm"}
    # An op that writes is then inside one of torch's own.
    assert kgen_ops(program.run_decompositions().graph) == kgen_ops(program.graph) - {"write_cache"}
    assert_same(program.module(), everything, *inputs(6))


@each_call
def test_opcheck(name):
    calls = {}

    class Collect(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "kgen":
                calls[op, args[0] if op.name() == "kgen::fused" else ""] = args
            return op(*args, **kwargs or {})

    with Collect():
        results(CALLS[name], *inputs(3))
    assert len(calls) == 1 + (name in DIFFERENTIABLE and name != "rotary")  # which is its own backward operator
    for (op, fused), args in calls.items():
        wants = name in DIFFERENTIABLE and "backward" not in op.name() + fused
        # The classes' weight and the rotation's tables have no gradient.
        fixed = {*map(id, {"cross_entropy": args[2:3], "rotary": args[2:4]}.get(name, ()))}

        def leaf(one, wants=wants, fixed=fixed):
            return one.detach().requires_grad_(wants and one.is_floating_point() and id(one) not in fixed)

        leaves = tree_map_only(torch.Tensor, leaf, list(args))
        # opcheck compares and differentiates with operators that torch lacks for float8.
        tests = ["test_autograd_registration", "test_faketensor"] if name == "quantize_float8" else None
        assert set(torch.library.opcheck(op, leaves, **{"test_utils": tests} if tests else {}).values()) == {"SUCCESS"}


def test_inference_mode():
    x, w = inputs()
    with torch.inference_mode():
        found = tree_leaves(everything(x, w))
    torch.testing.assert_close(found, tree_leaves(everything(x, w)), rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(compiled):
    function = torch.compile(everything, backend="aot_eager", fullgraph=True) if compiled else everything
    x, w = inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        found = dict(zip(CALLS, function(x, w), strict=True))
    lowered = {name for name, outputs in found.items() if tree_leaves(outputs)[0].dtype == torch.bfloat16}
    assert lowered == {name for name in CALLS if "attention" in name}
    for name, outputs in found.items():
        actual, wanted = tree_leaves(outputs)[0].double(), tree_leaves(CALLS[name](x, w))[0].double()
        assert (actual - wanted).norm() <= 0.03 * wanted.norm(), name


def saving_kgens(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op.namespace == "kgen" else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {}, {"context_fn": partial(create_selective_checkpoint_contexts, saving_kgens)}],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.slow
def test_activation_checkpointing_with_dropout(options):
    def loss(x, w):
        outputs = [call(x, w) for call in DIFFERENTIABLE.values()] + [kgen.attention(x, x, x, dropout_p=0.5)]
        return sum(output.sin().sum() for output in tree_leaves(outputs))

    x, w = inputs(3)
    gradients = []
    for function in loss, partial(checkpoint, loss, **{"use_reentrant": False} | options):
        torch.manual_seed(1)
        function(x, w).backward()
        gradients.append((x.grad, w.grad))
        x.grad = w.grad = None
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_warm_backward_pass_follows_new_values_and_a_hooks_layout(name):
    def shifted(tensor):
        """A dense copy that starts off the 16-byte grid."""
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    results(CALLS[name], *inputs())
    x, w = inputs()
    warm = results(CALLS[name], x, w)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, shifted):
        moved = results(CALLS[name], x, w)
    with mock.patch("kgen.autotune.operators.operator.goes_to_torch", lambda device: True):
        modes.forget_guesses()
        wanted = results(CALLS[name], x, w)
    torch.testing.assert_close([warm, moved], [wanted, wanted], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_derivative_is_right_or_refused(name):
    def second(function):
        (first,) = torch.autograd.grad(tree_leaves(function(x, w))[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, w])

    x, w = inputs(3)
    if name in ("pair_attention", "gate_attention", "varlen_attention"):
        with pytest.raises(NotImplementedError, match="has no second derivative"):
            second(CALLS[name])
    else:
        found = second(CALLS[name])
        with mock.patch("kgen.autotune.operators.operator.goes_to_torch", lambda device: True):
            modes.forget_guesses()
            torch.testing.assert_close(found, second(CALLS[name]), rtol=1e-4, atol=1e-4)


@needs_gpu
def test_a_cuda_graph():
    x, w = inputs()
    with torch.cuda.stream(torch.cuda.Stream()):  # cuBLAS makes its handles
        results(everything, *inputs())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = results(everything, x, w)
    x, w = x.detach().normal_().requires_grad_(), w.detach().requires_grad_()
    graph.replay()
    torch.testing.assert_close(found, results(everything, x, w))


@needs_gpu  # the interpreter has cycles of its own
@each_call
def test_a_warm_call_leaves_no_tensor_to_the_garbage_collector(name):
    def step():
        results = [one for one in tree_leaves(CALLS[name](*inputs())) if one.requires_grad]
        torch.autograd.backward([one.sum() for one in results])

    step(), step(), gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(), gc.collect()
        kept = [one.shape for one in gc.garbage if type(one) is torch.Tensor]
    finally:
        gc.set_debug(0), gc.garbage.clear()
    assert not kept
