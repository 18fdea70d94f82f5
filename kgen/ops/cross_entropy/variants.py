"""The variants of the forward pass: a row reduction, and then a launch that adds up what its programs left."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from kgen.autotune import Buffer, Variant, heuristics
from kgen.ops.kernels import Arguments
from kgen.rows import row_variants
from kgen.rows.problem import RowProblem
from kgen.templates.kernels import kernel_of

DEPTH, WARPS = 8192, 16


@dataclass(frozen=True, kw_only=True)
class LossProblem(RowProblem):
    reduction: str


def _sums(arguments: Arguments) -> Buffer:
    return Buffer((arguments["shape"].block_count(arguments["ROWS"]), 2), torch.float32)


def _with_total(by_rows: Any) -> Variant:
    def kernels(problem: LossProblem) -> list[Any]:
        return [kernel_of("cross_entropy", "cross_entropy_total", problem.dtype), *by_rows.kernels(problem)]

    def launch(problem: LossProblem, add_up: Any, *reduce: Any) -> None:
        sums, (loss, totals) = by_rows.launch(problem, *reduce)["sums"], problem.outputs
        out = None if problem.reduction == "none" else loss
        add_up[(1,)](sums, sums.shape[0], int(problem.reduction == "mean"), out, totals, DEPTH, num_warps=WARPS)

    return replace(by_rows, kernels=kernels, launch=launch)


FORWARD = [*map(_with_total, row_variants("one_tile", "split", "online", around_write=heuristics({"sums": _sums})))]
