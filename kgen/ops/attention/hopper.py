"""The variants in Gluon, for Hopper GPUs: their decorators, TMA descriptors and launches."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from triton import Config

from kgen.autotune import Buffer, autotune, current_gpu, heuristics
from kgen.ops.attention import configs, plain
from kgen.ops.attention.configs import Space
from kgen.ops.attention.descriptors import CONSUMER_ROWS, View
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.attention.tile_lists import Lister, with_lister
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.heads import padded
from kgen.primitives.tiles import untag
from kgen.strides import ceil_div

FEWEST_QUERIES, LARGEST_HEAD = 64, 256
RENAMED = {"TEAMS": "CONSUMERS", "AHEAD": "BLOCK_STAGES", "TALL": "QUERY_TILES"}
# The versions under which these kernels have passed their tests on a GPU.
GLUON_HAS_RUN = triton.__version__.startswith(("3.6.", "3.8.", "3.9."))


class _Kernel(NamedTuple):
    template: str
    offer: Callable[[Space], list[Config]]
    block_keys: int = 0
    """0 if its blocks are of queries."""
    piece_bytes: Callable[[Space], int] = lambda space: 256
    """How much of a row of an output fits in the shared memory that its pipelines leave."""


KERNELS = {
    "hopper": _Kernel("attention_hopper", configs.hopper),
    "dq_hopper": _Kernel("attention_dq_hopper", configs.dq_hopper),
    "dkv_hopper": _Kernel("attention_dkv_hopper", configs.dkv_hopper, 128, lambda space: space.row_bytes),
    "wide_hopper": _Kernel("attention_dkv_hopper", configs.wide_hopper, 64, lambda space: 128),
    "unordered_hopper": _Kernel("attention_dkv_hopper", configs.unordered_hopper, 128, lambda space: space.width),
}


def _tiles(name: str, rows: str | None, arguments: Arguments) -> Any:
    view = arguments[name]
    return view.descriptor(arguments[rows] if rows else CONSUMER_ROWS, padded(view.shape[-1]))


def _pieces(name: str, piece_bytes: int, arguments: Arguments) -> Any:
    """For an output. With several PARTS, each has a float32 one of its own."""
    view = arguments[name]
    if (parts := arguments.get("PARTS", 1)) > 1:
        batch, heads, *matrix = view.shape
        view = View.of(Buffer((batch, heads * parts, *matrix), torch.float32))
    return view.descriptor(CONSUMER_ROWS, min(padded(view.shape[-1]), piece_bytes // view.buffer.element_size()))


def _views(problem: AttentionProblem, *names: str) -> Arguments:
    # The TMA unit reads zeros past a view's end, so keys that no query sees never come into a tile.
    rules, seen_keys = problem.rules, problem.keys
    if rules.right is not None and not rules.BOTTOM_RIGHT.value:
        seen_keys = min(seen_keys, problem.queries + untag(rules.right))
    views = {}
    for name in names:
        buffer, strides = problem.tensors[name]
        heads, rows, columns = buffer.shape[-3:]
        shape = (untag(problem.shape.batch[0]), heads, seen_keys if name in ("k", "v") else rows, columns)
        views[name] = View(buffer, shape, strides)
    return views


def _blocks(block_keys: int, arguments: Arguments) -> tuple[int, int]:
    """How many heads there are to schedule, and how many blocks each has. A packed batch may have more."""
    sizes = arguments["sizes"]
    if block_keys:
        heads, blocks = untag(sizes.groups) * arguments.get("PARTS", 1), ceil_div(untag(sizes.keys), block_keys)
    else:
        rows = arguments["CONSUMERS"] * CONSUMER_ROWS
        heads, blocks = untag(sizes.groups) * sizes.GROUP.value, ceil_div(untag(sizes.queries), rows)
    return heads, blocks


def grid(kernel: str) -> Callable[[Arguments], tuple[int]]:
    def programs(arguments: Arguments) -> tuple[int]:
        (heads, blocks), work = _blocks(KERNELS[kernel].block_keys, arguments), arguments["sizes"].work
        return (min(heads * (blocks if work is None else work.room), current_gpu().sm_count),)

    return programs


def _section(block_keys: int, arguments: Arguments) -> int:
    """Heads enough for a few blocks on each SM; see kgen.primitives.attention.scheduler. Equal ones need no sorting."""
    (heads, blocks), rules = _blocks(block_keys, arguments), arguments["rules"]
    waves = 4 if rules.tiles is not None else 0 if rules.right is None else 2
    if arguments["sizes"].work is not None:
        waves = 16  # it has a few long blocks among many short ones, so it takes more to even out
    return max(1, min(heads, round(waves * current_gpu().sm_count / blocks)))


@cache
def tuned(kernel: str, space: Space) -> Any:
    template, offer, block_keys, piece_bytes = KERNELS[kernel]
    streamed = dict.fromkeys(("q", "dout"), "ROWS") if block_keys else dict.fromkeys(("k", "v"), "KEYS")
    values: dict[str, Any] = {name: partial(_tiles, name, streamed.get(name)) for name in ("q", "k", "v", "dout")}
    outputs = ("dk", "dv") if block_keys else ("out", "dq")
    values |= {name: partial(_pieces, name, piece_bytes(space)) for name in outputs}
    values["section"] = partial(_section, block_keys)
    if block_keys:
        values["terms"] = lambda arguments: arguments["terms"].descriptor(4, arguments["ROWS"])
    function = plain.attention_kernel(template, kernel, space.dtype)
    own = {name: value for name, value in values.items() if name in function.arg_names}
    return autotune(offer(space), key=[])(heuristics(plain.ONCE_CHOSEN | own)(function))


def suits_gluon(problem: AttentionProblem) -> bool:
    return (
        current_gpu().capability == (9, 0)
        and problem.dtype != torch.float32
        and max(problem.shape.HEAD.value, problem.shape.VALUE_HEAD.value) <= LARGEST_HEAD
        and problem.bucket("queries") >= FEWEST_QUERIES
        and all(tensor.is_aligned and tensor.buffer.numel() for tensor in problem.tensors.values())
    )


def _supports(problem: AttentionProblem) -> bool:
    return len(problem.shape.batch) == 1 and suits_gluon(problem)


def _of_queries(lister: Lister, chosen: Arguments) -> Any:
    return lister.listed(chosen["CONSUMERS"] * CONSUMER_ROWS, chosen["KEYS"], is_persistent=True)


def _launch(problem: AttentionProblem, lister: Lister, kernel: Any) -> None:
    arguments = problem.arguments("lse", "lse_rest") | {"rules": partial(_of_queries, lister)}
    kernel[grid("hopper")](**_views(problem, "q", "k", "v", "out"), **arguments)


def dkv_name(space: Space) -> str:
    return "wide_hopper" if space.width > 128 else "dkv_hopper"


def _after_dkv(name: str, space: Space) -> Any:
    return plain.attention_kernel("attention_dkv_hopper", name, space.dtype)


def _backward_kernels(problem: AttentionProblem) -> list[Any]:
    space = Space.of(problem)
    dq, dkv = tuned("dq_hopper", space), tuned(dkv_name(space), space)
    return [*plain.backward_kernels(problem, dq, dkv), _after_dkv("dkv_from_parts", space)]


def _unordered_kernels(problem: AttentionProblem) -> list[Any]:
    space = Space.of(problem)
    dq, dkv = _after_dkv("dq_from_sums", space), tuned("unordered_hopper", space)
    return [*plain.backward_kernels(problem, dq, dkv), _after_dkv("dkv_from_parts", space)]


def _launch_dkv(problem: AttentionProblem, lister: Lister, dkv: Any, from_parts: Any, terms: Buffer, **dq: Any) -> None:
    def of_keys(chosen: Arguments) -> Any:
        return lister.listed(KERNELS[dkv_name(space)].block_keys, chosen["ROWS"], of_keys=True, is_persistent=True)

    space, views = Space.of(problem), _views(problem, "q", "k", "v", "dout", "dk", "dv")
    chosen = dkv[grid(dkv_name(space))](**views, sizes=problem.shape, rules=of_keys, terms=View.of(terms), **dq)
    if (parts := chosen.get("PARTS", 1)) > 1:
        keys, gradients = 2048 // space.width, (problem.tensors[name].operand() for name in ("dk", "dv"))
        programs = problem.groups * ceil_div(problem.keys, keys)
        from_parts[(programs,)](chosen["dk"].base, chosen["dv"].base, *gradients, problem.shape, keys, parts)


def _launch_backward(
    problem: AttentionProblem, lister: Lister, find_terms: Any, dq: Any, dkv: Any, dmask: Any, from_parts: Any
) -> None:
    terms = plain.launch_terms(problem, find_terms)
    views, rules = _views(problem, "q", "k", "v", "dout", "dq"), partial(_of_queries, lister)
    dq[grid("dq_hopper")](**views, sizes=problem.shape, rules=rules, terms=terms)
    _launch_dkv(problem, lister, dkv, from_parts, terms)
    plain.launch_dmask(problem, dmask, terms)


def _launch_unordered(
    problem: AttentionProblem, lister: Lister, find_terms: Any, from_sums: Any, dkv: Any, dmask: Any, from_parts: Any
) -> None:
    terms = plain.launch_terms(problem, find_terms)
    heads, pitch = terms.shape[0], terms.shape[-1]
    sums = Buffer((heads * pitch * Space.of(problem).width // 32, 32), torch.float32, zeroed=True)
    _launch_dkv(problem, lister, dkv, from_parts, terms, dq=View.of(sums).descriptor(128, 32))
    from_sums[(heads * ceil_div(problem.queries, CONSUMER_ROWS),)](sums, **problem.arguments("dq"), num_warps=8)
    plain.launch_dmask(problem, dmask, terms)


def _supports_unordered(problem: AttentionProblem) -> bool:
    """Keys that no query sees may hold NaN. Where a block would load such keys, they would spoil its ds @ k."""
    rules, space = problem.rules, Space.of(problem)
    return (
        not problem.deterministic
        and _supports(problem)
        and rules.lengths is None
        and not (rules.left is not None and rules.BOTTOM_RIGHT.value)
        and padded(problem.shape.HEAD.value) == space.width
        and bool(configs.unordered_hopper(space))
    )


HOPPER = with_lister(
    "hopper",
    lambda problem: [tuned("hopper", Space.of(problem))],
    _launch,
    supports=_supports,
    renamed=RENAMED,
)
HOPPER_BACKWARD = with_lister("hopper", _backward_kernels, _launch_backward, supports=_supports, renamed=RENAMED)
UNORDERED_BACKWARD = with_lister("unordered", _unordered_kernels, _launch_unordered, supports=_supports_unordered)
