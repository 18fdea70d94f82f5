"""The variants in plain Triton, which serve every input on every GPU: their configs, decorators and launches."""

from functools import cache
from typing import Any

import torch
from triton import Config

from kgen.autotune import Buffer, Variant, autotune, current_gpu, heuristics
from kgen.ops.attention import configs
from kgen.ops.attention.configs import Space
from kgen.ops.attention.plain import ONCE_CHOSEN, attention_kernel, term_rows
from kgen.ops.kernels import Arguments
from kgen.ops.varlen_attention.problems import BatchProblem, decoding_queries
from kgen.ops.varlen_attention.work_lists import by_items, listed, overlapped
from kgen.primitives.attention.heads import padded
from kgen.primitives.attention.listing import ALL, SHORT, list_work
from kgen.primitives.attention.weights import TERM_ROWS, TERM_STEP, TERMS
from kgen.primitives.tiles import untag
from kgen.strides import ceil_div

# A block mostly has few parts, so small programs merge them, and all fit on the GPU at once.
MERGING_WAVES, MERGING = 16, {"LANES": 8, "num_warps": 1, "num_stages": 1}


def decoding_configs(space: Space, is_float8: bool) -> list[Config]:
    """`waves` is how many items each SM should get."""
    keys = min(64, (1 << 14) // space.row_bytes)
    if is_float8:  # widening it takes registers and time, which small programs hide best
        shapes = [(keys // 2, 2, 3, 6), (keys // 2, 2, 3, 3), (keys, 4, 3, 2)]
    else:
        shapes = [(keys, 4, 4, 2), (keys, 4, 3, 2), (keys // 2, 2, 3, 4)]
    rows = min(padded(space.group), 16 if space.dtype == torch.float32 or space.width > 256 else 32)
    return [
        Config({"ROWS": rows, "KEYS": max(keys, 16), "waves": waves}, num_warps=warps, num_stages=stages)
        for keys, warps, stages, waves in shapes
    ]


def _prefill_configs(space: Space) -> list[Config]:
    return [
        Config(one.kwargs | {"waves": 2}, num_warps=one.num_warps, num_stages=one.num_stages)
        for one in configs.online(space)
    ]


def _wanted(arguments: Arguments, kv_heads: int) -> int:
    return ceil_div(arguments["waves"] * current_gpu().sm_count, kv_heads)


def _partials(arguments: Arguments) -> Buffer:
    """A block is cut only into parts of over half the wanted size, so there are at most twice as many as wanted."""
    sizes = arguments["sizes"]
    parts = 2 * _wanted(arguments, untag(sizes.kv_heads)) * untag(sizes.kv_heads)
    return Buffer((parts, arguments["ROWS"], padded(sizes.VALUE_HEAD.value) + 4), torch.float32)


@cache
def split_kernels(space: Space, is_decoding: bool, is_float8: bool, most_configs: int | None = None) -> list[Any]:
    offered = (decoding_configs(space, is_float8) if is_decoding else _prefill_configs(space))[:most_configs]
    attend = heuristics(ONCE_CHOSEN | {"partials": _partials})(attention_kernel("attention", "listed", space.dtype))
    return [list_work, autotune(offered, key=[])(attend), attention_kernel("attention", "listed_merge", space.dtype)]


def launch_split(problem: BatchProblem, list_work: Any, attend: Any, merge: Any, which: Any = ALL) -> None:
    def listing(chosen: Arguments) -> Any:
        wanted = _wanted(chosen, problem.groups)
        return listed(problem, list_work, chosen["ROWS"], rows_per_query=problem.group, which=which, wanted=wanted)

    chosen = attend[by_items](**problem.arguments("q", "k", "v", "out", "lse") | {"sizes": listing}, **overlapped())
    most_queries = decoding_queries(problem.group) if which is SHORT else untag(problem.batch.most_queries)
    rows = max(1, min(chosen["ROWS"], most_queries * problem.group))
    programs = min(_wanted(chosen, problem.groups) * problem.groups * rows, MERGING_WAVES * current_gpu().sm_count)
    arguments = problem.arguments("out", "lse") | {"sizes": chosen["sizes"]}
    merge[(programs,)](chosen["partials"], **arguments, most_rows=rows, ROWS=chosen["ROWS"], **MERGING, **overlapped())


def launch_terms(problem: BatchProblem, list_work: Any, kernel: Any) -> Buffer:
    pitch = ceil_div(problem.queries + problem.sequences * TERM_STEP.value, TERM_ROWS.value) * TERM_ROWS.value
    terms, rows = Buffer((problem.groups * problem.group, 1, TERMS.value, pitch), torch.float32), term_rows(problem)
    arguments = problem.arguments("dout", "dlse", "out", "lse", "lse_rest", "dsinks")
    arguments["sizes"] = sizes = listed(problem, list_work, TERM_ROWS.value)
    items = min(sizes.work.room, 4 * ceil_div(problem.queries, TERM_ROWS.value))  # most sequences may be empty
    kernel[(items * terms.shape[0] * (TERM_ROWS.value // rows),)](**arguments, terms=terms, ROWS=rows)
    return terms


@cache
def _backward_kernels(space: Space) -> list[Any]:
    terms, dq, dkv = (attention_kernel("attention_backward", name, space.dtype) for name in ("terms", "dq", "dkv"))
    tuned = (
        autotune(offer(space), key=[])(heuristics(ONCE_CHOSEN)(one))
        for offer, one in [(configs.dq, dq), (configs.dkv, dkv)]
    )
    return [list_work, terms, *tuned]


def _launch_backward(problem: BatchProblem, list_work: Any, find_terms: Any, dq: Any, dkv: Any) -> None:
    def of_queries(chosen: Arguments) -> Any:
        return listed(problem, list_work, chosen["ROWS"], rows_per_query=problem.group)

    def of_keys(chosen: Arguments) -> Any:
        return listed(problem, list_work, chosen["KEYS"], of_keys=True)

    inputs = problem.arguments("q", "k", "v", "dout") | {"terms": launch_terms(problem, list_work, find_terms)}
    dq[by_items](**inputs | problem.arguments("dq") | {"sizes": of_queries})
    dkv[by_items](**inputs | problem.arguments("dk", "dv") | {"sizes": of_keys})


SPLIT = Variant(
    "split", lambda problem: split_kernels(Space.of(problem), problem.is_decoding, problem.is_float8), launch_split
)
ONLINE_BACKWARD = Variant("online", lambda problem: _backward_kernels(Space.of(problem)), _launch_backward)
