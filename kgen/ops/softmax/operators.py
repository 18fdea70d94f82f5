"""Declares the six operators."""

from functools import partial

import torch

from kgen.autotune import Buffer, Operator, Workload
from kgen.ops.rows.variants import variants
from kgen.ops.softmax import checking, problems, references
from kgen.ops.softmax.workloads import WORKLOADS


def _tensor(workload: Workload) -> Buffer:
    return Buffer(workload.shape, workload.dtype)


def _per_row(workload: Workload) -> Buffer:
    return problems.logsumexp(_tensor(workload), workload.dim).outputs[0]


# Shared is never the best guess: its rounding can depend on timing.
VARIANTS = variants("one_tile", "split", "online", "shared")

_declare = partial(Operator, variants=VARIANTS, workloads=WORKLOADS, sample=checking.corners)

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
    condition=checking.make_probabilities,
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
    condition=checking.make_log_probabilities,
)
LOGSUMEXP = _declare(
    "logsumexp",
    describe=problems.logsumexp,
    reference=references.logsumexp,
    condition=checking.make_positive,
    arguments=lambda work: (_tensor(work), work.dim, False),
)
LOGSUMEXP_BACKWARD = _declare(
    "logsumexp.backward",
    describe=problems.logsumexp_backward,
    reference=references.logsumexp_backward,
    arguments=lambda work: (_tensor(work), _per_row(work), work.dim),
)

OPERATORS = [SOFTMAX, SOFTMAX_BACKWARD, LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD, LOGSUMEXP, LOGSUMEXP_BACKWARD]
