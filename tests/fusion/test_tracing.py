"""What a fused function reads never goes stale, and what cannot be fused is refused by name and line."""

import copy
import math
import pickle
import sys
from collections import namedtuple
from dataclasses import dataclass
from functools import partial, wraps

import numpy
import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import assert_same, traces
from helpers import DEVICE, randn
from torch import nn

import kgen

pytestmark = pytest.mark.usefixtures("deterministic")

SCALE, SETTINGS = 2.0, {"shift": 1.0}
Pair = namedtuple("Pair", ["low", "high"])


def helper(x, factor=3.0):
    return x * SCALE * factor + SETTINGS["shift"] + SETTINGS.get("more", 0.0)


@kgen.fuse
def with_globals(x):
    return helper(x)


def check(fused, *args, **kwargs):
    torch.testing.assert_close(fused(*args, **kwargs), fused.__wrapped__(*args, **kwargs))


def test_globals_and_those_of_helpers_are_read_at_each_call(monkeypatch):
    check(with_globals, x := randn(3, 8))
    with traces() as traced:
        for change in (
            partial(monkeypatch.setattr, sys.modules[__name__], "SCALE", 5.0),
            partial(monkeypatch.setitem, SETTINGS, "shift", -1.0),
            partial(monkeypatch.setitem, SETTINGS, "more", 7.0),
            partial(monkeypatch.setattr, helper, "__defaults__", (4.0,)),
        ):
            change()
            check(with_globals, x)
    assert not traced
    monkeypatch.setattr(sys.modules[__name__], "helper", torch.tanh)
    check(with_globals, x)


def test_a_closure_is_read_at_each_call():
    weight, eps = randn(8), 0.5
    fused = kgen.fuse(lambda x: x * weight + eps)
    check(fused, x := randn(3, 8))
    weight, eps = randn(8).requires_grad_(), 0.25
    fused(x).sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0))
    weight, eps = randn(3, 1), randn(8)
    check(fused, x)


@dataclass
class Config:
    eps: float = 1e-6
    centred: bool = False
    cap: float | None = None


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.config, self.activation = nn.Parameter(randn(8)), Config(), nn.LeakyReLU(0.1)

    def centre(self, x):
        return x - x.mean(-1, keepdim=True) if self.config.centred else x

    @kgen.fuse
    def forward(self, x):
        x = self.centre(x.float())
        if self.config.cap is not None:
            x = x.clamp(max=self.config.cap)
        return self.activation(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.config.eps) * self.weight)


def check_module(call, module, x):
    ours, theirs = call(x), Norm.forward.__wrapped__(module, x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), module.weight) for y in (ours, theirs)))


def changes_of(module):
    yield from (partial(setattr, module.config, *pair) for pair in [("eps", 0.5), ("centred", True), ("cap", 0.25)])
    yield partial(setattr, module, "weight", nn.Parameter(randn(8)))
    yield partial(setattr, module.activation, "negative_slope", 0.7)
    yield partial(setattr, module, "activation", nn.GELU())


def test_a_method_reads_its_module_at_each_call():
    first, second, x = Norm(), Norm(), randn(3, 8)
    check_module(first, first, x)
    with traces() as traced:
        second.config.eps = 2.0
        check_module(second, second, x)
    assert not traced
    for change in changes_of(first):
        change()
        check_module(first, first, x)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile_too(dynamic):
    torch.compiler.reset()
    graphs, module = [], Norm()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda x: module(x * 1), backend=backend, fullgraph=True, dynamic=dynamic)
    check_module(compiled, module, randn(3, 8))
    count = len(graphs)
    check_module(compiled, module, randn(5, 8))
    assert len(graphs) == count + (not dynamic) and "rsqrt" not in [node.name for node in graphs[0].graph.nodes]
    for change in changes_of(module):
        change()
        check_module(compiled, module, randn(3, 8))


@pytest.mark.slow
def test_globals_closures_and_sizes_under_torch_compile(monkeypatch):
    torch.compiler.reset()
    weight = randn(1)
    scaled = kgen.fuse(lambda x, t: (x * weight / t / math.sqrt(x.shape[-1])).softmax(-1))
    compiled = torch.compile(lambda x, t: scaled(with_globals(x), t=t), backend="aot_eager", fullgraph=True)
    for step in range(1, 4):
        monkeypatch.setitem(SETTINGS, "shift", step / 2)
        weight, x = randn(1), randn(3, 8 + step)
        torch.testing.assert_close(compiled(x, step / 3), scaled.__wrapped__(helper(x), step / 3))


@pytest.mark.slow
def test_an_exported_program_holds_the_graph_and_its_gradient(tmp_path):
    module, x = Norm(), randn(3, 8)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "norm.pt2")
    loaded = torch.export.load(tmp_path / "norm.pt2").module()
    assert "kgen.fused" in loaded.code
    assert_same(loaded, x, function=partial(Norm.forward.__wrapped__, module))


def test_new_sizes_and_numbers_neither_trace_nor_change_the_kernels():
    calls = []

    @kgen.fuse
    def attend(x, temperature, top):
        calls.append(1)
        scale = x.shape[-1] ** -0.5 / math.log(x.size(-1) + 1) * float(numpy.sqrt(temperature))
        return (x * scale).clamp(max=top).softmax(-1)

    source = attend.source(randn(1, 8), 1.0, 3)
    for shape, temperature in ((4, 8), 0.5), ((1, 13), 2.0), ((6, 1), 3.0), ((6, 6), 1e-3):
        found, count = attend(x := randn(*shape), temperature, 2), len(calls)
        torch.testing.assert_close(found, attend.__wrapped__(x, temperature, 2))
        assert count == 1 and attend.source(x, temperature, 2) == source
        calls.pop()


def test_branches_on_numbers_sizes_and_flags_are_checked():
    @kgen.fuse
    def function(x, dim, temperature=1.0, *, kind="max"):
        x = x / temperature if temperature > 1 else x
        x = -x if x.shape[0] > 3 else x
        return x.amax(dim) if kind == "max" else x.mean(dim)

    for rows in 2, 5:
        for args, kwargs in ((0,), {}), ((1,), {}), ((1, 2.0), {}), ((), {"dim": 1, "kind": "mean"}), ((1, 4), {}):
            check(function, randn(rows, 4), *args, **kwargs)


def test_dtypes_ranks_and_broadcasts_are_checked():
    fused = kgen.fuse(lambda x, y: (x * y).sum(-1))
    for x, y in [(randn(1, 4), randn(1, 4)), (randn(3, 4), randn(1, 4)), (randn(3, 1), randn(3, 4))]:
        check(fused, x, y), check(fused, x[None], y), check(fused, x.half(), y)
    with pytest.raises(RuntimeError, match=r"\(4\) must match .* \(5\)"):
        fused(randn(3, 4), randn(3, 5))


MISSING = object()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.overrides = nn.ParameterDict({"0": randn(8), "1": randn(8)}), {}

    @property
    def scale(self):
        return self.weights["0"].exp() * SCALE


class Bounds(Pair):
    def width(self):
        return (self.high - self.low) * SCALE


@wraps(F.gelu)
def scaled_gelu(x):
    return F.gelu(x) * SCALE


def test_what_is_read_in_a_roundabout_way(monkeypatch):
    @kgen.fuse
    def function(x, layer, number, option):
        x = scaled_gelu(x) * layer.weights[str(number)] + layer.overrides.get("w", x) * layer.scale
        x = x * 2 if type(option) is float or isinstance(x, nn.Parameter) else x
        return x if option is MISSING else x + bounds.width() + x.shape[1:].numel() + (number & 1)

    x, layer, bounds = randn(3, 8), Layer(), Bounds(1.0, 3.0)
    for number, option in (0, object()), (1, object()), (1, MISSING), (1, 0.5), (1, 1):
        check(function, x, layer, number, option)
    layer.overrides["w"] = randn(8)
    check(function, x, layer, 1, 1)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    check(function, x, layer, 1, 1)


def test_what_could_not_be_followed_is_refused():
    class Called(nn.Identity):
        def __call__(self, x):
            return super().__call__(x) + 1

    counts = {}

    def counted(x):
        counts["n"] = counts.get("n", 0) + 1
        return x * counts.get("n")

    made = {"super": Called(), "changing": counted, "passing a tensor to `Called`": lambda x: Called(x)}
    for message, function in made.items():
        with pytest.raises(NotImplementedError, match=message):
            kgen.fuse(function)(randn(4))


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_are_refused_while_they_are_registered(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # torch would leave it set
    layer, x = nn.Tanh(), randn(4)
    check(fused := kgen.fuse(lambda x: layer(x) * 2), x)
    for register, message in (
        (getattr(layer, f"register_{kind}"), "it has hooks"),
        (getattr(nn.modules.module, f"register_module_{kind}"), "a hook is registered for all modules"),
    ):
        with register(lambda *args: None), pytest.raises(NotImplementedError, match=f"calling Tanh: {message}"):
            fused(x)
        check(fused, x)


class Tagged(torch.Tensor):
    def describe(self):
        return "tagged"


class Intercepting(Tagged):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(torch.sin if function is torch.tanh else function, types, args, kwargs)


class Saturating(Tagged):
    def __rmul__(self, other):
        return torch.mul(self, other).clamp(-1, 1)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_subclass_is_refused_if_it_changes_an_operation(compiled):
    torch.compiler.reset()
    fused, x = kgen.fuse(lambda x: 2 * torch.tanh(x)), randn(4)
    whole, call = (
        torch.compile(lambda x: fused(x), backend="eager", fullgraph=fullgraph) if compiled else fused
        for fullgraph in (True, False)
    )
    for plain in x, nn.Parameter(x), x.as_subclass(Tagged):
        torch.testing.assert_close(whole(plain).as_subclass(torch.Tensor), 2 * x.tanh())
    for kind, name in (Intercepting, "__torch_function__"), (Saturating, "__rmul__"):
        with pytest.raises(NotImplementedError, match=f"`x`, a {kind.__name__}: it defines `{name}`"):
            call(x.as_subclass(kind))


class SineForTanh(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sin if function is torch.tanh else function)(*args, **(kwargs or {}))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_users_function_mode_sees_each_operation(compiled):
    torch.compiler.reset()
    fused, x = kgen.fuse(lambda x: 2 * torch.tanh(x)), randn(4)
    call = torch.compile(lambda x: fused(x), backend="eager", fullgraph=True) if compiled else fused
    for _ in "cold", "warm":
        with SineForTanh():
            found = call(x)
        torch.testing.assert_close(found, 2 * x.sin())
        torch.testing.assert_close(call(x), 2 * x.tanh())


def test_torchs_function_modes_keep_it_fused():
    x = randn(4)
    with torch.device(x.device), pytest.raises(NotImplementedError, match="`cumsum`"):
        kgen.fuse(lambda x: x.cumsum(0))(x)


def test_layer_norm_takes_any_subclass_as_the_other_operators_do():
    x = randn(3, 8)
    found = kgen.layer_norm(x.as_subclass(Intercepting), 8)
    torch.testing.assert_close(found.as_subclass(torch.Tensor), F.layer_norm(x, (8,)))


def test_containers_in_and_out():
    @kgen.fuse
    def function(pair, options, *rest):
        return {"pair": Pair(pair.low + options["x"], pair.high), "list": [sum(rest) * len(rest)]}

    check(function, Pair(randn(4), randn(4)), {"x": 1.0}, randn(4), randn(4))
    check(function, Pair(randn(4), randn(4)), {"x": randn(4)}, randn(4))


def test_what_else_may_be_fused():
    x, inner = randn(3, 8), kgen.fuse(torch.tanh)
    check(kgen.fuse(torch.softmax), x, -1)
    check(kgen.fuse(partial(F.softmax, dim=0)), x)
    layers = nn.Sequential(nn.LayerNorm(8), nn.Dropout(), nn.GELU()).to(DEVICE).eval()
    torch.testing.assert_close(kgen.fuse(layers)(x), layers(x))
    check(kgen.fuse(lambda x: kgen.softmax(inner(x), -1)), x)
    check(kgen.fuse(torch.no_grad()(helper)), x.requires_grad_())
    assert not kgen.fuse(torch.no_grad()(helper))(x).requires_grad


def test_copies_are_their_own():
    module, x = Norm(), randn(3, 8)
    module.centred = kgen.fuse(module.centre)
    twin = copy.deepcopy(module)
    twin.config.centred = True
    assert module.centred(x).equal(x) and not twin.centred(x).equal(x)
    assert pickle.loads(pickle.dumps(with_globals)) is with_globals


class Counter:
    steps = 0.0


def counts(x):
    Counter.steps += 1
    return x * Counter.steps


def keeps(x):
    Counter.kept = x + 1
    return x


REFUSED = {
    "`cumsum`": lambda x: x.cumsum(-1),
    "`matmul`": lambda x: x @ x.T,
    "`arange`": lambda x: x * torch.arange(4),
    "`randn_like`": lambda x: x + torch.randn_like(x),
    "`dropout` like this: it draws": lambda x: F.dropout(x),
    "`item`": lambda x: x / x.max().item(),
    "use torch.where": lambda x: x if x.sum() > 0 else -x,
    "`__getitem__` like this": lambda x: x[:, :2],
    "`view` like this": lambda x: x.view(2, 8),
    "`mean` here: .* another dimension": lambda x: x.sum(-1).mean(),
    "is keepdim=True missing": lambda x: x - x.mean(-1),
    "`double` like this: .*float64": lambda x: x.double(),
    "`mul_` like this: it would write to an input": lambda x: x.float().mul_(2),
    "`round` like this: .*decimals": lambda x: x.round(decimals=1),
    "`gather` like this: it takes one index": lambda x: x.gather(1, x.long()),
    "`attention`": lambda x: kgen.attention(x, x, x),
    "changing `steps`": counts,
    "storing a tensor in `kept`": keeps,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_operation_and_the_line(message):
    function = REFUSED[message]
    line = function.__code__.co_firstlineno + (function in (counts, keeps))
    with pytest.raises(NotImplementedError, match=f'{message}.*\n  File ".*test_tracing.py", line {line}\n    .*[xC]'):
        kgen.fuse(function)(randn(4, 4))


def test_other_errors():
    with pytest.raises(NotImplementedError, match="float64"):
        kgen.fuse(torch.tanh)(randn(4).double())
    with pytest.raises(NotImplementedError, match="returns one or more tensors"):
        kgen.fuse(lambda x: (x, None))(randn(4))
    with pytest.raises(IndexError, match=r"`sum`: dim 2 is out of range"):
        kgen.fuse(lambda x: x.sum(2))(randn(4))
    with pytest.raises(TypeError, match="takes a function"):
        kgen.fuse("softmax")


def test_the_users_names_reach_the_source_and_break_nothing():
    @kgen.fuse
    def größe(tile, rows, tl, ROWS):
        shape = tile * rows
        n = shape.mean(-1, keepdim=True)
        centred, tile_ends = shape - n, n * tl
        return centred * tile_ends * ROWS

    assert_same(größe, *(args := (randn(2, 2051), randn(2, 2051), randn(2, 1), 2.0)))
    assert "centred = " in größe.source(*args)
