"""The variants in plain Triton: their decorators and launches. Between them they serve every input on every GPU.

`direct` reads the bias and the mask where they lie. Unless their rows are aligned that takes narrow loads, once for
every sharer, so `repacked` makes aligned copies first. These are small beside the query.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from kgen.autotune import Buffer, Variant, autotune, current_gpu, heuristics
from kgen.ops.attention.layout import Strided
from kgen.ops.attention.plain import terms_for
from kgen.ops.kernels import Arguments
from kgen.ops.pair_attention import configs
from kgen.ops.pair_attention.configs import Space
from kgen.ops.pair_attention.problems import MOST_SHARERS, PairProblem, as_table
from kgen.primitives.attention.scores import Rules
from kgen.primitives.tiles import VECTOR, tag, untag
from kgen.strides import ceil_div
from kgen.templates.kernels import kernel_of

REPACK_SIDE, MERGE_TILE = 32, 1024
# Programs for each SM, when the bias's gradient is summed in parts.
WAVES = 8
# With fewer sharers to a part, its partial sums would cost as much as the scores that they spare.
FEWEST_IN_A_PART = 8

Place = Callable[[PairProblem, Any], Rules]


def pair_kernel(template: str, kernel: str, dtype: torch.dtype) -> Any:
    return kernel_of(template, f"pair_attention_{kernel}", dtype)


def aligned(name: str, problem: PairProblem, repack: Any) -> Strided:
    """The bias or the mask, or else a copy of it whose rows are padded with zeros."""
    if (table := problem.tables[name]).is_aligned:
        return table
    (entries, sharers, heads, queries, keys), columns = table.buffer.shape, _padded_keys(problem)
    copy = as_table(name, Buffer((entries, sharers, heads, queries, columns), table.buffer.dtype))
    shape = tag(heads), tag(sharers * queries), tag(keys, keys % VECTOR == 0), tag(columns, aligned=True)
    tiles = ceil_div(sharers * queries, REPACK_SIDE) * ceil_div(columns, REPACK_SIDE)
    repack[(entries * heads * tiles,)](table.operand(), copy.operand(), shape, REPACK_SIDE)
    return copy


def _padded_keys(problem: PairProblem) -> int:
    return ceil_div(problem.keys, VECTOR) * VECTOR


def _in_place(problem: PairProblem, repack: Any) -> Rules:
    return problem.rules_reading(problem.tables, problem.shape.keys)


def _repacked(problem: PairProblem, repack: Any) -> Rules:
    tables = {name: aligned(name, problem, repack) for name in problem.tables}
    return problem.rules_reading(tables, tag(_padded_keys(problem), aligned=True))


def _parts(arguments: Arguments) -> int:
    that_fill = ceil_div(WAVES * current_gpu().sm_count, max(_bias_tiles(arguments), 1))
    return max(1, min(that_fill, untag(arguments["sizes"].batch[1]) // FEWEST_IN_A_PART))


def bias_matrices(sizes: Any) -> int:
    return untag(sizes.batch[0]) * untag(sizes.kv_heads)


def _bias_tiles(arguments: Arguments) -> int:
    sizes = arguments["sizes"]
    down, across = ceil_div(untag(sizes.queries), arguments["ROWS"]), ceil_div(untag(sizes.keys), arguments["KEYS"])
    return bias_matrices(sizes) * down * across


def _partials(arguments: Arguments) -> Buffer:
    sizes = arguments["sizes"]
    return Buffer((bias_matrices(sizes), arguments["parts"], untag(sizes.queries), untag(sizes.keys)), torch.float32)


@cache
def _forward_kernels(space: Space) -> list[Any]:
    repack, online = (pair_kernel("pair_attention", name, space.dtype) for name in ("repack", "online"))
    return [repack, autotune(configs.online(space), key=[])(online)]


@cache
def _backward_kernels(space: Space) -> list[Any]:
    names = "dq", "dkv", "dbias", "merge"
    dq, dkv, dbias, merge = (pair_kernel("pair_attention_backward", name, space.dtype) for name in names)
    return [
        _forward_kernels(space)[0],
        autotune(configs.dq(space), key=[])(dq),
        autotune(configs.dkv(space), key=[])(dkv),
        autotune(configs.dbias(space), key=[])(heuristics({"parts": _parts, "partials": _partials})(dbias)),
        merge,
    ]


def _launch_forward(place: Place, problem: PairProblem, repack: Any, online: Any) -> None:
    tensors = problem.arguments("q", "k", "v", "gate", "out", "lse", "lse_rest")
    tensors["rules"] = place(problem, repack)
    online[lambda meta: (problem.groups * ceil_div(problem.queries, meta["ROWS"]),)](**tensors)


def _launch_backward(
    place: Place, problem: PairProblem, repack: Any, dq: Any, dkv: Any, dbias: Any, merge: Any
) -> None:
    terms = terms_for(problem)
    shared = problem.arguments("q", "k", "v", "do") | {"terms": terms, "rules": place(problem, repack)}
    dq[lambda meta: (problem.groups * terms.shape[-1] // meta["ROWS"],)](
        **problem.arguments("gate", "dout", "out", "lse", "lse_rest", "dq", "dgate") | shared
    )
    dkv[lambda meta: (problem.groups * ceil_div(problem.keys, meta["KEYS"]),)](**problem.arguments("dk", "dv") | shared)
    if problem.others["dbias"] is not None:
        chosen = dbias[lambda meta: (_bias_tiles(meta) * meta["parts"],)](**shared)
        merge[(bias_matrices(problem.shape) * ceil_div(problem.queries * problem.keys, MERGE_TILE),)](
            chosen["partials"], chosen["parts"], problem.others["dbias"], problem.shape, MERGE_TILE
        )


def _is_unaligned(problem: PairProblem) -> bool:
    return not all(table.is_aligned for table in problem.tables.values())


def _may_win_in_place(problem: PairProblem) -> bool:
    return problem.bucket("sharers") < MOST_SHARERS or not _is_unaligned(problem)


def _variants(kernels: Callable[[Space], list[Any]], launch: Callable[..., None]) -> list[Variant]:
    def for_problem(problem: PairProblem) -> list[Any]:
        return kernels(Space.of(problem))

    return [
        Variant("repacked", for_problem, partial(launch, _repacked), supports=_is_unaligned),
        Variant("direct", for_problem, partial(launch, _in_place), supports=_may_win_in_place),
    ]


FORWARD = _variants(_forward_kernels, _launch_forward)
BACKWARD = _variants(_backward_kernels, _launch_backward)
