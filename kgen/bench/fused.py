"""The benchmark of any fused function. Its backward pass is timed with the forward one, as in training."""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, compiled, copy_of, judge_by_errors
from kgen.fusion.fused import Fused
from kgen.fusion.operator import FusedOperator
from kgen.runtime.buffer import buffer_of, random_tensor

CHECKED = 8


def _arguments(fused: Fused, with_gradients: bool, job: Job) -> Sequence[Any]:
    """The function's own, with the random tensors that the tuner would choose."""
    assert isinstance(job.workload, Workload)
    example, task = fused.example(job.workload, **job.workload.options), Job(fused.operators[0], job.workload).task()
    drawn = {id(meta): real for meta, real in zip(example.values, task.random_arguments()[1:], strict=True)}

    def real(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if (found := drawn.get(id(tensor))) is None:
            found = random_tensor(buffer_of(tensor), torch.Generator(task.device))
        return found.requires_grad_(with_gradients and tensor.requires_grad)

    return pytree.tree_map_only(Tensor, real, example.args)


def _timed(function: Callable[..., Any] | None, *args: Any) -> Run | None:
    if function is None:
        return None
    if not (leaves := [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]):
        return partial(function, *args)
    seeds: list[Tensor] = []

    def run() -> Sequence[Tensor]:
        ends = [result for result in pytree.tree_leaves(function(*args)) if result.requires_grad]
        if not seeds:  # the same for each peer, whatever its dtype
            generator = torch.Generator(leaves[0].device).manual_seed(1)
            drawn = (
                torch.randn(end.shape, generator=generator, device=end.device, dtype=torch.bfloat16) for end in ends
            )
            seeds.extend(torch.empty_like(end).copy_(seed) for end, seed in zip(ends, drawn, strict=True))
        return *ends, *(one for one in torch.autograd.grad(ends, leaves, seeds, allow_unused=True) if one is not None)

    return run


def _judge(function: Callable[..., Any], *args: Any) -> Judge:
    """By the function on float32 inputs. In float64 its own casts to float32 would hold all the same."""

    def widened(tensor: Tensor) -> Tensor:
        return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor

    def last(tensor: Tensor) -> Tensor:
        return torch.atleast_1d(tensor.detach())[-CHECKED if tensor.ndim > 1 else 0 :].double()

    run = _timed(function, *pytree.tree_map_only(Tensor, widened, args))
    assert run is not None
    exact = {f"result {place}": last(result) for place, result in enumerate(pytree.tree_leaves(run()))}
    floats = [arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()] or [torch.float32]
    judge = judge_by_errors(exact, last, max(floats, key=lambda dtype: torch.finfo(dtype).eps))
    return lambda result, slack: judge(pytree.tree_leaves(result), slack)


def _limit(function: Callable[..., Any], *args: Any) -> tuple[str, Run]:
    """A backward pass reads the inputs again and the results' gradients, and writes those of the inputs."""
    inputs = [arg for arg in args if isinstance(arg, Tensor)]
    moved = sum(tensor.nbytes for tensor in (*inputs, *pytree.tree_leaves(function(*args))))
    gradients = sum(tensor.nbytes for tensor in inputs if tensor.requires_grad)
    return copy_of(2 * moved + gradients if gradients else moved, inputs[0].device)


def _compiled(function: Callable[..., Any], *args: Any) -> Run | None:
    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = getattr(function, "__name__", "call")
    return _timed(compiled(call, *args), *args) if torch.cuda.is_available() else None


def _liger_layer_norm(x: Tensor, dims: int, weight: Any, bias: Any, eps: float) -> Callable[..., Any] | None:
    if not x.is_cuda or dims > 1 or weight is None or bias is None:
        return None
    apply = importlib.import_module("liger_kernel.ops.layer_norm").LigerLayerNormFunction.apply
    return lambda x, dims, weight, bias, eps: apply(x, weight, bias, eps)


def _layer_norm(x: Tensor, dims: int, weight: Any, bias: Any, eps: float, function: Any = kgen.layer_norm) -> Tensor:
    return function(x, x.shape[-dims:], weight, bias, eps)


def benchmark_of(operator: FusedOperator) -> Benchmark:
    fused: Fused = operator.fused
    is_layer_norm, with_gradients = fused.name == "layer_norm", operator.name != fused.name
    peers = {
        "torch": Peer(partial(_timed, fused.function)),
        "torch.compile": Peer(partial(_compiled, fused.function), compiles_ahead=True),
    }
    if is_layer_norm:
        peers["Liger"] = Peer(lambda *args: _timed(_liger_layer_norm(*args), *args), "liger_kernel", True)
    ours: Any = partial(_timed, _layer_norm if is_layer_norm else fused.call)
    return Benchmark(
        ours=ours,
        limit=partial(_limit, fused.call),
        peers=peers,
        judge=partial(_judge, fused.function),
        arguments=partial(_arguments, fused, with_gradients),
        is_case=lambda workload: not is_layer_norm or workload.dtype == torch.bfloat16,
        group="fuse" + ".backward" * with_gradients,
        is_timed=not operator.name.endswith(".training"),
        host_workload=min(operator.workloads, key=lambda workload: math.prod(workload.shape), default=None),
        topic=lambda workload: "timed with the forward pass" * with_gradients,
    )
