"""What a Definition and a wrapper give a user's operator."""

import runpy
import shutil
from typing import Any, ClassVar

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, ROOT, needs_gpu, python, randn
from torch import Tensor
from triton import Config

import kgen
from kgen.autotune import Buffer, Definition, Problem, Variant, Workload, autotune, check_operator, heuristics, wrapper
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.cache.records import Filter

BLOCKS = autotune([Config({"BLOCK": 32}), Config({"BLOCK": 64})], [])
VECTORS = [Workload((100,), torch.float32)]


@triton.jit
def axpy(x, y, out, n, a, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = a * tl.load(x + at, at < n)
    if y is not None:
        value += tl.load(y + at, at < n)
    if FUNCTION is not None:
        value = FUNCTION(value)
    tl.store(out + at, value, at < n)


@triton.jit
def add_up(x, partials, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(partials + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def square(value):
    return value * value


@triton.jit
def negate(value):
    return -value


def problem_of(call, **arguments):
    """The Problem, with the kernel's arguments beside it."""
    if call.x.stride() != (1,):
        raise ValueError("x must be a contiguous vector")
    problem = Problem(dtype=call.x.dtype, sizes={"n": call.x.numel()})
    vars(problem)["arguments"] = {"x": call.x, "n": call.x.numel(), **arguments}
    return problem


def launch(problem, kernel):
    return kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](**problem.arguments)


class Vector(Definition):
    x: Tensor

    variants = [Variant("by_blocks", [BLOCKS(axpy)], launch)]
    workloads = VECTORS

    def outputs(self):
        return Buffer(self.x.shape, self.x.dtype)


class Scale(Vector, name="test_scale"):
    a: float = 2.0
    y: Tensor | None = None

    def describe(self, out):
        return problem_of(self, y=self.y, out=out, a=self.a, FUNCTION=None)

    def reference(self):
        return self.a * self.x + (0 if self.y is None else self.y)

    def backward(self, outputs, grads, needed):
        return {"x": Scale.operator(grads["out"].contiguous(), self.a), "y": grads["out"]}


class AddInto(Vector, name="test_add_into"):
    y: Tensor

    returns, writes = (), ["y"]

    def describe(self):
        return problem_of(self, y=self.y, out=self.y, a=1.0, FUNCTION=None)

    def reference(self):
        self.y.add_(self.x)


class Map(Vector, name="test_map"):
    function: Any

    def describe(self, out):
        return problem_of(self, y=None, out=out, a=1.0, FUNCTION=self.function)

    def reference(self):
        return self.function.fn(self.x)


def launch_sum(problem, by_blocks, torch_sum):
    torch_sum(launch(problem, by_blocks)["partials"], 0, out=problem.outputs[0])


class Sum(Vector, name="test_sum"):
    """Its workspace has an element for each block, and torch adds those up."""

    partials = heuristics({"partials": lambda meta: Buffer((triton.cdiv(meta["n"], meta["BLOCK"]),), torch.float32)})
    variants = [Variant("two_steps", [BLOCKS(partials(add_up)), torch.sum], launch_sum)]

    def outputs(self):
        return Buffer((), self.x.dtype)

    def describe(self, out):
        return problem_of(self)

    def reference(self):
        return self.x.sum()

    def condition(self):
        self.x.abs_()


@pytest.mark.parametrize("definition", [Scale, AddInto, Sum])
def test_it_conforms(definition):
    check_operator(definition.operator, "variants", "gradients", "opcheck", "compile", "cuda_graph", "empty")


@pytest.mark.slow
def test_the_example_conforms(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    example = runpy.run_path(str(ROOT / "examples/normalize/normalize.py"), run_name="__main__")
    assert capsys.readouterr().out.count("passes every check") == 2
    x, dy = randn(7, 3, 50).transpose(0, 2).requires_grad_(), randn(50, 3, 7)
    found, wanted = example["normalize"](x, 0), torch.nn.functional.normalize(x, dim=0)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, x, dy), torch.autograd.grad(wanted, x, dy))


@pytest.mark.parametrize(
    "check, fault",
    [
        ("variants", {"reference": lambda self: 3 * self.x}),
        ("gradients", {"backward": lambda self, outputs, grads, needed: {"x": grads["out"]}}),
    ],
)
def test_the_checks_find_faults(check, fault):
    faulty = type("Faulty", (Scale,), fault, name="test_faulty")
    with pytest.raises(AssertionError, match=f"test_faulty fails the check '{check}'"):
        check_operator(faulty.operator, check)


def test_arguments_go_by_place_or_name_and_are_checked():
    x, y = randn(100), randn(100)
    torch.testing.assert_close(Scale.operator(x), 2 * x)
    torch.testing.assert_close(Scale.operator(y=y, a=3, x=x), 3 * x + y)
    torch.testing.assert_close(torch.ops.kgen_user.test_scale(x, y=y), [2 * x + y])
    assert "by_blocks" in str(kgen.explain(Scale.operator, x, y=y))
    with pytest.raises(TypeError, match="test_scale's a must be float, not str"):
        Scale.operator(x, "3")
    with pytest.raises(TypeError, match="'b'"):
        Scale.operator(x, b=3)


def test_the_schema_follows_the_annotations():
    schemas = [str(one.operator.op.overload._schema) for one in (Scale, AddInto)]
    assert schemas == [
        "kgen_user::test_scale(Tensor x, float a=2., Tensor? y=None) -> Tensor[]",
        "kgen_user::test_add_into(Tensor x, Tensor(a1!) y) -> ()",
    ]


def test_a_written_input_is_written_once_even_while_tuning(contests):
    x, y = randn(300), torch.zeros(300, device=DEVICE)
    AddInto.operator(x, y), AddInto.operator(x, y)
    assert len(contests) == 1 and torch.equal(y, 2 * x)


def test_autograd_knows_of_a_write():
    x, y = randn(100).requires_grad_(), randn(100)
    product = (x * y).sum()
    AddInto.operator(x.detach(), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(RuntimeError, match="writes to y, which must therefore not require a gradient"):
        AddInto.operator(y, x)


def test_without_a_rule_a_backward_pass_is_an_error():
    with pytest.raises(NotImplementedError, match="test_sum has no backward pass"):
        Sum.operator(randn(100).requires_grad_()).backward()


def test_a_workspace_follows_the_config():
    x = randn(100)
    task = Sum.operator.task([x])
    assert [candidate.calls[0].arguments["partials"].shape for candidate in task.candidates] == [(4,), (2,)]
    for candidate in task.candidates:
        torch.testing.assert_close(task.plan(candidate)([x]), x.sum())


def test_a_jit_function_is_part_of_the_key(store):
    x = randn(100)
    torch.testing.assert_close([Map.operator(x, square), Map.operator(x, negate)], [x * x, -x])
    assert sorted(record.key.layout.partition("@")[0] for record in store.records(Filter())) == ["negate", "square"]


def test_stored_arguments_outlive_an_added_option(store):
    class Wider(Scale, name="test_wider"):
        bias: float = 0.5

    Scale.operator(randn(300), 3.0)
    (record,) = store.records(Filter())
    assert Job(Wider.operator, StoredCall(record.arguments, "")).task().args[1:] == (3.0, None, 0.5)


def test_a_wrapper_runs_its_body_twice_for_each_signature():
    bodies = []

    @wrapper()
    def triple(x, *, plus=None):
        bodies.append(x.shape)
        return Scale(x, 3.0, plus).run()["out"]

    for n in (100, 100, 100, 90, 100):
        x, y = randn(n), randn(n)
        torch.testing.assert_close(triple(x, plus=y), 3 * x + y)
    assert bodies == [(100,), (100,), (90,)]


@pytest.mark.parametrize(
    "body, wanted",
    [
        (lambda x, y: Scale(x + 1, 2.0, y).run()["out"], lambda x, y: 2 * x + 2 + y),
        (lambda x, y: Scale(x, 2.0, y).run()["out"] + 1, lambda x, y: 2 * x + y + 1),
        (lambda x, y: Scale(x, float(y[0])).run()["out"], lambda x, y: y[0] * x),
    ],
    ids=["before", "after", "reads a value"],
)
def test_a_wrapper_that_does_more_is_never_skipped(body, wanted, deterministic):
    function = wrapper()(body)
    for _ in range(3):
        x, y = randn(100), randn(100)
        torch.testing.assert_close(function(x, y), wanted(x, y))


class Reversed(Scale, name="test_reversed"):
    """Its gradient has a strength that a schedule changes."""

    strengths: ClassVar[list[float]] = []

    def backward(self, outputs, grads, needed):
        return {"x": Scale.operator(grads["out"], -self.strengths.pop())}

    def saves(self):
        return []


class Replayed(Scale, name="test_replayed"):
    bodies: ClassVar[list[str]] = []
    replays_backward = True

    def backward(self, outputs, grads, needed):
        self.bodies.append("backward")
        return {"x": Scale.operator(grads["out"].contiguous(), self.a)}

    def saves(self):
        return []


def test_a_backward_rule_runs_every_time_by_default():
    x, dout = randn(100).requires_grad_(), randn(100)
    for strength in (1.0, 1.0, 3.0):
        Reversed.strengths.append(strength)
        torch.testing.assert_close(torch.autograd.grad(Reversed.operator(x), x, dout), (-strength * dout,))


def test_a_replayed_backward_rule_is_skipped_only_for_gradients_that_it_hands_on():
    x, counts = randn(100).requires_grad_(), []
    for dout in (*(randn(100) for _ in range(3)), *(randn(200)[::2] for _ in range(3)), randn(100)):
        torch.testing.assert_close(torch.autograd.grad(Replayed.operator(x, 3.0), x, dout), (3 * dout,))
        counts.append(len(Replayed.bodies))
    assert counts == [1, 2, 2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    "members, error, words",
    [
        ({"writes": "x"}, TypeError, r"write \['x'\]"),
        ({"writes": ["z"]}, ValueError, "writes names 'z'"),
        ({"returns": ["x"]}, ValueError, "both an argument and an output"),
        ({"variants": []}, ValueError, "one or more variants"),
        ({"__annotations__": {"run": int}}, TypeError, "argument named run"),
    ],
)
def test_a_faulty_definition_is_named(members, error, words):
    with pytest.raises(error, match=words):
        type("Faulty", (Vector,), members, name="test_faulty")


STRAYING = """
import torch, triton, triton.language as tl
from kgen.autotune import Buffer, Definition, Problem, Variant, Workload, check_operator

@triton.jit
def stray(x, out):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.load(x + at + 1, at < 100), at < 100)

class Stray(Definition, name="stray"):
    x: torch.Tensor
    variants = [Variant("only", [stray], lambda problem, kernel: kernel[(1,)](problem.outputs[0], problem.outputs[0]))]
    workloads = [Workload((100,), torch.float32)]
    def outputs(self): return Buffer(self.x.shape, self.x.dtype)
    def describe(self, out): return Problem(dtype=out.dtype, sizes={})
    def reference(self): return self.x

check_operator(Stray.operator, "memcheck")
"""


@needs_gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_sees_a_read_past_the_end(tmp_path):
    (script := tmp_path / "stray.py").write_text(STRAYING)
    errors = python(script, check=False).stderr
    assert "fails the check 'memcheck'" in errors and "Invalid __global__ read" in errors
