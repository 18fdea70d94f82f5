"""Launches the kernel that writes a work list: see kgen.primitives.attention.work."""

from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer, current_gpu
from kgen.ops.kernels import Arguments
from kgen.ops.varlen_attention.problems import BatchProblem, decoding_queries
from kgen.primitives.attention.heads import Sizes
from kgen.primitives.attention.listing import ALL, PAGES, SHORT, Cutting
from kgen.primitives.attention.work import FIELDS, WorkList
from kgen.primitives.tiles import tag, untag
from kgen.strides import ceil_div


def overlapped() -> dict[str, bool]:
    """For a launch that may start while the one before still runs: a programmatic dependent launch."""
    return dict.fromkeys(("PDL", "launch_pdl"), current_gpu().capability >= (9, 0))


def listed(
    problem: BatchProblem,
    list_work: Any,
    block: int,
    *,
    of_keys: bool = False,
    rows_per_query: int = 1,
    which: Any = ALL,
    wanted: int | None = None,
) -> Sizes:
    """Launches `list_work` for blocks of this size, and gives the sizes that hold its list."""
    few = decoding_queries(problem.group)
    tokens = min(problem.queries, problem.sequences * few) if which is SHORT else problem.queries
    # Each sequence may end in a block that is not full, and cutting adds at most `wanted` items.
    room = ceil_div(problem.keys if of_keys else tokens * rows_per_query, block) + problem.sequences + (wanted or 0)
    items = Buffer((1 + room, FIELDS.value), torch.int32)
    cutting = Cutting(*map(constexpr, (of_keys, block, rows_per_query, which, few)))
    checkers = 0 if problem.shape.pages is None else min(ceil_div(problem.shape.pages.table.shape[1], PAGES.value), 8)
    list_work[(problem.sequences, 1 + checkers)](
        problem.batch, items, room, wanted, cutting, overlapped()["PDL"], debug=True, sanitize_overflow=False
    )
    return problem.shape._replace(work=WorkList(items, tag(problem.sequences)))


def by_items(arguments: Arguments) -> tuple[int]:
    """A program for each group of each item that the list has room for."""
    sizes = arguments["sizes"]
    return (sizes.work.room * untag(sizes.kv_heads),)
