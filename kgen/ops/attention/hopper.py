"""The variants in Gluon, for Hopper GPUs: their decorators, TMA descriptors and launches."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import triton
from triton import Config

from kgen.autotune import Variant, autotune, current_gpu, heuristics
from kgen.ops.attention import configs, plain
from kgen.ops.attention.configs import Space
from kgen.ops.attention.descriptors import CONSUMER_ROWS, View
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.heads import padded
from kgen.primitives.tiles import untag
from kgen.strides import ceil_div

FEWEST_QUERIES = 64
RENAMED = {"TEAMS": "CONSUMERS", "AHEAD": "BLOCK_STAGES", "TALL": "QUERY_TILES"}
# The versions under which these kernels have passed their tests on a GPU.
GLUON_HAS_RUN = triton.__version__.startswith(("3.6.", "3.8.", "3.9."))


def _tiles(name: str, rows: str | None, arguments: Arguments) -> Any:
    view = arguments[name]
    return view.descriptor(arguments[rows] if rows else CONSUMER_ROWS, padded(view.shape[-1]))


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


def _blocks(over_keys: bool, arguments: Arguments) -> tuple[int, int]:
    """How many heads there are to schedule, and how many blocks each has."""
    sizes, rows = arguments["sizes"], arguments["CONSUMERS"] * CONSUMER_ROWS
    if over_keys:
        return untag(sizes.groups), ceil_div(untag(sizes.keys), rows)
    return untag(sizes.groups) * sizes.GROUP.value, ceil_div(untag(sizes.queries), rows)


def _grid(over_keys: bool, arguments: Arguments) -> tuple[int]:
    heads, blocks = _blocks(over_keys, arguments)
    return (min(heads * blocks, current_gpu().sm_count),)


def _section(over_keys: bool, arguments: Arguments) -> int:
    """Heads enough for two blocks on each SM; see kgen.primitives.attention.scheduler. Equal blocks need no sorting."""
    rules, (heads, blocks) = arguments["rules"], _blocks(over_keys, arguments)
    return 1 if rules.right is None else max(1, min(heads, round(2 * current_gpu().sm_count / blocks)))


@cache
def _tuned(kernel: str, offer: Callable[[Space], list[Config]], space: Space) -> Any:
    template = "attention_hopper" if kernel == "hopper" else "attention_backward_hopper"
    function, over_keys = plain.attention_kernel(template, kernel, space.dtype), kernel == "dkv_hopper"
    streamed = dict.fromkeys(("q", "dout"), "ROWS") if over_keys else dict.fromkeys(("k", "v"), "KEYS")
    tensors = {"q", "k", "v", "out", "dout", "dq", "dk", "dv"}.intersection(function.arg_names)
    values: dict[str, Any] = {name: partial(_tiles, name, streamed.get(name)) for name in tensors}
    if over_keys:
        values["terms"] = lambda arguments: arguments["terms"].descriptor(4, arguments["ROWS"])
    return autotune(offer(space), key=[])(heuristics(values | {"section": partial(_section, over_keys)})(function))


def suits_gluon(problem: AttentionProblem) -> bool:
    return (
        current_gpu().capability == (9, 0)
        and problem.dtype != torch.float32
        and problem.bucket("queries") >= FEWEST_QUERIES
        and all(tensor.is_aligned and tensor.buffer.numel() for tensor in problem.tensors.values())
    )


def _supports(problem: AttentionProblem) -> bool:
    return len(problem.shape.batch) == 1 and suits_gluon(problem)


def _launch(problem: AttentionProblem, kernel: Any) -> None:
    kernel[partial(_grid, False)](**_views(problem, "q", "k", "v", "out"), **problem.arguments("lse", "lse_rest"))


def _backward_kernels(problem: AttentionProblem) -> list[Any]:
    space = Space.of(problem)
    dq, dkv = _tuned("dq_hopper", configs.dq_hopper, space), _tuned("dkv_hopper", configs.dkv_hopper, space)
    return plain.backward_kernels(problem, dq, dkv)


def _launch_backward(problem: AttentionProblem, find_terms: Any, dq: Any, dkv: Any, dmask: Any) -> None:
    terms, inputs = (
        plain.launch_terms(problem, find_terms),
        _views(problem, "q", "k", "v", "dout") | problem.arguments(),
    )
    dq[partial(_grid, False)](**inputs, **_views(problem, "dq"), terms=terms)
    dkv[partial(_grid, True)](**inputs, **_views(problem, "dk", "dv"), terms=View(terms, terms.shape, terms.stride()))
    plain.launch_dmask(problem, dmask, terms)


HOPPER = Variant(
    "hopper",
    lambda problem: [_tuned("hopper", configs.hopper, Space.of(problem))],
    _launch,
    supports=_supports,
    renamed=RENAMED,
)
HOPPER_BACKWARD = Variant(
    "hopper",
    _backward_kernels,
    _launch_backward,
    supports=lambda problem: _supports(problem) and bool(configs.dkv_hopper(Space.of(problem))),
    renamed=RENAMED,
)
