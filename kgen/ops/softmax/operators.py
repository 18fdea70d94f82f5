"""Declares the six operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Buffer, Operator, Workload
from kgen.ops.softmax import problems, references
from kgen.ops.softmax.sampling import corners
from kgen.ops.softmax.variants import VARIANTS
from kgen.ops.softmax.workloads import WORKLOADS


def _tensor(workload: Workload) -> Buffer:
    return Buffer(workload.shape, workload.dtype)


def _per_row(workload: Workload) -> Buffer:
    return problems.logsumexp(_tensor(workload), workload.dim).outputs[0]


def _make_probabilities(finish: Callable[[Tensor], Any], y: Tensor, dy: Tensor, dim: int, *options: Any) -> None:
    """Rows of y that sum to about 1, as a forward pass would have left them."""
    finish(y.abs_().add_(0.2).div_(y.shape[dim] if y.ndim else 1))


def _log(y: Tensor) -> None:
    y.clamp_(min=torch.finfo(y.dtype).tiny).log_()


_declare = partial(Operator, variants=VARIANTS, workloads=WORKLOADS, sample=corners)

SOFTMAX = _declare(
    "softmax",
    describe=problems.softmax,
    reference=references.softmax,
    arguments=lambda work: (_tensor(work), work.dim, None, None, None),
)
SOFTMAX_BACKWARD = _declare(
    "softmax.backward",
    describe=problems.softmax_backward,
    reference=references.softmax_backward,
    arguments=lambda work: (_tensor(work), _tensor(work), work.dim, work.dtype, None),
    condition=partial(_make_probabilities, lambda y: None),
)
LOG_SOFTMAX = _declare(
    "log_softmax",
    describe=problems.log_softmax,
    reference=torch.log_softmax,
    arguments=lambda work: (_tensor(work), work.dim, None),
)
LOG_SOFTMAX_BACKWARD = _declare(
    "log_softmax.backward",
    describe=problems.log_softmax_backward,
    reference=references.log_softmax_backward,
    arguments=lambda work: (_tensor(work), _tensor(work), work.dim, work.dtype),
    condition=partial(_make_probabilities, _log),
)
LOGSUMEXP = _declare(
    "logsumexp",
    describe=problems.logsumexp,
    reference=torch.logsumexp,
    arguments=lambda work: (_tensor(work), work.dim, False),
)
LOGSUMEXP_BACKWARD = _declare(
    "logsumexp.backward",
    describe=problems.logsumexp_backward,
    reference=references.logsumexp_backward,
    arguments=lambda work: (_tensor(work), _per_row(work), work.dim),
)

OPERATORS = [SOFTMAX, SOFTMAX_BACKWARD, LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD, LOGSUMEXP, LOGSUMEXP_BACKWARD]
