"""The benchmark of linear cross-entropy: the loss and its gradients together, as in training."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, Verdict, compiled, judge_by_errors, runs_cute
from kgen.ops.linear_cross_entropy.op import LinearCrossEntropy
from kgen.ops.linear_cross_entropy.references import CHECKED_COLUMNS, Excerpt
from kgen.ops.linear_cross_entropy.variants import padded

Loss = Callable[..., Tensor]
"""Takes the input, the weight, the target and the bias."""

WEIGHT_DEVIATION = 0.02
LONG_CASE = Workload((65536, 2048, 128256), torch.bfloat16)
# The limit multiplies so many tokens at a time, which is enough to hide what each product costs to start.
LIMIT_TOKENS = 8192
# What a peer holds at its peak, in bytes for each logit.
EAGER_BYTES, COMPILED_BYTES = 12, 4


def _is_trained(call: LinearCrossEntropy) -> bool:
    return any(call.wants) or call.reduction == "none"


def _timed(make: Callable[[LinearCrossEntropy], Loss | None], *args: Any) -> Run | None:
    if (function := make(call := LinearCrossEntropy(*args))) is None:
        return None
    leaves = [one.detach().requires_grad_(_is_trained(call)) for one in call.leaves if one is not None]
    x, matrix, bias, *_ = *leaves, None
    dy = x.new_ones(call.target.shape if call.reduction == "none" else (), dtype=torch.float32)

    def run() -> tuple[Tensor, ...]:
        with torch.autocast(x.device.type, call.dtype, enabled=x.dtype != call.dtype):
            loss = function(x, matrix, call.target, bias)
        return loss.detach(), *(torch.autograd.grad(loss, leaves, dy.to(loss.dtype)) if x.requires_grad else ())

    return run


def _kgen(call: LinearCrossEntropy) -> Loss:
    names = "weight", "reduction", "ignore_index", "label_smoothing", "softcap", "logit_scale", "z_loss"
    options = {name: getattr(call, name) for name in names}
    options["dtype"] = torch.float32
    return lambda x, matrix, target, bias: kgen.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options)


def _fits(call: LinearCrossEntropy, bytes_per_logit: int) -> bool:
    needed = len(call.input) * len(call.linear_weight) * bytes_per_logit
    return not call.input.is_cuda or needed < torch.cuda.get_device_properties(call.input.device).total_memory // 2


def _in_torch(call: LinearCrossEntropy) -> Loss:
    """As transformers has it: half logits, made float32 for the loss."""
    weight, reduction, ignored, smoothing = call.weight, call.reduction, call.ignore_index, call.label_smoothing
    softcap, scale, z_loss = call.softcap, call.logit_scale, call.z_loss

    def loss(x: Tensor, matrix: Tensor, target: Tensor, bias: Tensor | None) -> Tensor:
        logits = linear(x, matrix, bias).float()
        logits = logits if scale is None else logits * scale
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        found = cross_entropy(logits, target, weight, None, ignored, None, reduction, smoothing)
        if not z_loss:
            return found
        is_kept = target != ignored
        penalty = z_loss * logits.logsumexp(1).square() * is_kept
        counted = is_kept if weight is None else weight[target * is_kept] * is_kept
        divisor = counted.sum() if reduction == "mean" else 1
        return found + (penalty if reduction == "none" else penalty.sum() / divisor)

    return loss


def _torch(call: LinearCrossEntropy) -> Loss | None:
    return _in_torch(call) if _fits(call, EAGER_BYTES) else None


def _compiled(call: LinearCrossEntropy) -> Loss | None:
    return compiled(_in_torch(call), *call) if call.input.is_cuda and _fits(call, COMPILED_BYTES) else None


def _liger(call: LinearCrossEntropy) -> Loss | None:
    if not call.input.is_cuda or call.logit_scale is not None:
        return None
    return partial(
        importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy,
        ce_weight=call.weight,
        ignore_index=call.ignore_index,
        lse_square_scale=call.z_loss,
        label_smoothing=call.label_smoothing,
        reduction=call.reduction,
        softcap=call.softcap,
    )


def _quack(call: LinearCrossEntropy) -> Loss | None:
    """Its chunked loss has no options, and takes only sizes that are multiples of 8."""
    given = (one is not None for one in (call.linear_bias, call.weight, call.softcap, call.logit_scale))
    if not runs_cute(call.input) or any(given) or call.label_smoothing or call.z_loss or call.reduction == "none":
        return None
    if call.dtype == torch.float32 or any(size % 8 for size in (len(call.input), *call.linear_weight.shape)):
        return None
    function = importlib.import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
    options = {"ignore_index": call.ignore_index, "reduction": call.reduction}
    return lambda x, matrix, target, bias: function(x, matrix, target, **options)


def _limit(*args: Any) -> tuple[str, Run]:
    call = LinearCrossEntropy(*args)
    classes, x = len(call.linear_weight), call.input.to(call.dtype)
    matrix = pad(call.linear_weight.to(call.dtype), (0, 0, 0, padded(classes) - classes))

    def run() -> None:
        for rows in x.split(LIMIT_TOKENS):
            logits = rows @ matrix.T
            if _is_trained(call):
                torch.mm(logits, matrix)
                torch.mm(logits.T, rows)

    return "3 matmuls" if _is_trained(call) else "matmul", run


def _judge(*args: Any) -> Judge:
    """The errors are the gradients'. That of one loss is too much a matter of chance to compare."""
    call = LinearCrossEntropy(*args)
    trained = _is_trained(call)
    call = replace(call, wants_input=trained, wants_weight=trained, wants_bias=trained and call.linear_bias is not None)
    loss, unit, *sums = Excerpt(call, None, torch.float64).reference()
    exact = {name: unit * one for name, one in zip(("dx", "dweight", "dbias"), sums, strict=False)}
    of_loss = judge_by_errors({"loss": loss}, lambda one: one, call.dtype)
    of_gradients = judge_by_errors(exact, lambda one: one[:, -CHECKED_COLUMNS:] if one.ndim == 2 else one, call.dtype)

    def judge(result: Any, slack: float) -> Verdict:
        return verdict if (verdict := of_loss(result[0], slack)).fault else of_gradients(result[1:], slack)

    return judge


def _condition(workload: Workload, x: Tensor, matrix: Tensor, target: Tensor, *options: Any) -> None:
    """A model at the start of its training, with no token ignored."""
    generator = torch.Generator(x.device).manual_seed(1)
    matrix.normal_(0, WEIGHT_DEVIATION, generator=generator)
    target.random_(len(matrix), generator=generator)


_BENCHMARK = Benchmark(
    ours=lambda *args: _timed(_kgen, *args),  # type: ignore[arg-type, return-value]
    limit=_limit,
    peers={
        "torch": Peer(partial(_timed, _torch)),
        "torch.compile": Peer(partial(_timed, _compiled), compiles_ahead=True),
        "Liger": Peer(partial(_timed, _liger), "liger_kernel", compiles_ahead=True),
    },
    judge=_judge,
    is_case=lambda workload: True,
    host_workload=Workload((8, 64, 128), torch.bfloat16),
    more_cases=[LONG_CASE],
    arguments=lambda job: Job(LinearCrossEntropy.operator, job.workload).task().random_arguments(),
    topic=lambda workload: "a long batch, for its memory" if workload == LONG_CASE else "",
    condition=_condition,
    inputs=lambda *args: args,
)
_QUACK = Peer(partial(_timed, _quack), "quack", compiles_ahead=True, distribution="quack-kernels")
BENCHMARKS = {
    "linear_cross_entropy": _BENCHMARK,
    # Those cases include the backward pass, so its own time them again beside Quack, in a table with its own means.
    "linear_cross_entropy.backward": replace(
        _BENCHMARK,
        peers={"Quack": _QUACK},
        is_timed=_QUACK.is_installed,
        host_workload=None,
        more_cases=(),
        topic=lambda workload: "timed with the forward pass, beside Quack",
    ),
}
