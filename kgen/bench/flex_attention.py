"""The benchmarks of score and mask functions. The backward pass is timed with the forward one, through autograd."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.bench.attention import matmul_of
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, Verdict, compiled, judge_by_errors
from kgen.ops.attention.workloads import shapes_of
from kgen.ops.flex_attention.recipes import RECIPES

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None
    score_mod: Any
    block_mask: BlockMask | None
    learned: list[Tensor]
    workload: Workload


def _arguments(has_backward: bool, job: Job) -> Call:
    """The recipe's real tensors and its real block mask, where the tuner makes some up."""
    workload: Any = job.workload
    (query, key), options, device = shapes_of(workload), workload.options, job.task().device
    generator = torch.Generator(device).manual_seed(0)
    shapes = query, key, key, query
    q, k, v, dout = (torch.randn(shape, generator=generator, device=device).to(workload.dtype) for shape in shapes)
    score_mod, mask_mod = RECIPES[options.get("recipe", "causal")]((*query[:3], key[2]), device)
    size = options.get("block_size", 128)
    block_mask = mask_mod and create_block_mask(mask_mod, None, None, query[2], key[2], device, size)
    cells = score_mod.__closure__ if score_mod and has_backward and options.get("learned") else ()
    learned = [cell.cell_contents.requires_grad_() for cell in cells if torch.is_tensor(cell.cell_contents)]
    return Call(q, k, v, dout if has_backward else None, score_mod, block_mask, learned, workload)


def _timed(make: Callable[[Call], Attend | None], *args: Any) -> Run | None:
    if (attend := make(call := Call(*args))) is None:
        return None
    if call.dout is None:
        return partial(attend, *args[:3])
    leaves = [tensor.detach().requires_grad_() for tensor in args[:3]]
    return lambda: (out := attend(*leaves), *torch.autograd.grad(out, leaves + call.learned, call.dout)[:3])


def _kgen(call: Call) -> Attend:
    given = {"score_mod": call.score_mod, "block_mask": call.block_mask, "enable_gqa": True}
    return partial(kgen.flex_attention, **given, dropout_p=call.workload.options.get("dropout_p", 0.0))


def _call_flex(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    return flex_attention(q, k, v, enable_gqa=True, **given)


def _flex(call: Call) -> Attend | None:
    if not call.q.is_cuda or call.workload.options.get("dropout_p"):
        return None
    # With its default, the table's tiles do not fit in shared memory.
    options = {"num_stages": 2} if call.workload.options.get("recipe") == "table" else None
    attend = compiled(_call_flex, call.workload, call.dout is None)
    return partial(attend, score_mod=call.score_mod, block_mask=call.block_mask, kernel_options=options)


def _is_causal(call: Call) -> Attend | None:
    is_plain = call.workload.options.get("recipe", "causal") == "causal" and "dropout_p" not in call.workload.options
    return partial(kgen.attention, is_causal=True, enable_gqa=True) if is_plain else None


def _places(call: Call, head: int) -> list[Tensor]:
    """Of the scores of one head in the last batch entry."""
    i, j = (torch.arange(tensor.shape[2], device=call.q.device) for tensor in (call.q, call.k))
    return [i.new_full((1, 1), len(call.q) - 1), i.new_full((1, 1), head), i[:, None], j[None, :]]


def _limit(*args: Any) -> tuple[str, Run]:
    call = Call(*args)
    scores = call.q.shape[2] * call.k.shape[2]
    if call.block_mask is not None:
        scores = int(call.block_mask.mask_mod(*_places(call, 0)).sum())
    operations = 2 * (2 if call.dout is None else 7) * scores * call.q[:, :, 0].numel()
    return matmul_of(operations, call.q)


def _judge(*args: Any) -> Judge:
    """By the last key head, with the functions run on whole tensors."""
    call = Call(*args)
    if call.workload.options.get("dropout_p"):
        return lambda result, slack: Verdict(None)  # the tuner has checked it

    def cut(tensor: Tensor) -> Tensor:
        return tensor[-1, -tensor.shape[1] // call.k.shape[1] :]

    q, k, v = (cut(tensor).double().requires_grad_(call.dout is not None) for tensor in args[:3])
    outs = []
    for head, own in enumerate(q, call.q.shape[1] - len(q)):
        scores, places = own @ k[0].T * q.shape[-1] ** -0.5, _places(call, head)
        scores = scores if call.score_mod is None else call.score_mod(scores, *places)
        scores = scores if call.block_mask is None else scores.where(call.block_mask.mask_mod(*places), -math.inf)
        outs.append(scores.softmax(-1).nan_to_num() @ v[0])
    exact = {"out": (out := torch.stack(outs)).detach()}
    if call.dout is not None:
        exact |= dict(
            zip(("dq", "dk", "dv"), torch.autograd.grad(out, (q, k, v), cut(call.dout).double()), strict=True)
        )
    return judge_by_errors(exact, cut, call.q.dtype)


def _benchmark(has_backward: bool) -> Benchmark:
    def topic(workload: Workload) -> str:
        topics = {"causal": "causal alone", "table": "a table"}
        name = topics.get(workload.options.get("recipe", "causal"), "with a block mask")
        return name + ", timed with the forward pass" * has_backward

    ours: Any = partial(_timed, _kgen)
    return Benchmark(
        ours=ours,
        limit=_limit,
        peers={
            "Flex": Peer(partial(_timed, _flex), compiles_ahead=True),
            "is_causal": Peer(partial(_timed, _is_causal)),
        },
        judge=_judge,
        is_case=lambda workload: has_backward or "learned" not in workload.options,
        host_workload=Workload((1, 4, 128, 64), torch.bfloat16, options={"recipe": "alibi"}),
        arguments=partial(_arguments, has_backward),
        topic=topic,
    )


BENCHMARKS = {"flex_attention": _benchmark(False), "flex_attention.backward": _benchmark(True)}
