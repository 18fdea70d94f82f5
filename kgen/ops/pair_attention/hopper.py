"""The forward variant in Gluon, for Hopper GPUs: its decorators, TMA descriptors and launch."""

from functools import cache, partial
from typing import Any

from kgen.autotune import Variant, autotune, current_gpu, heuristics
from kgen.ops.attention.descriptors import CONSUMER_ROWS, View
from kgen.ops.attention.hopper import RENAMED, suits_gluon
from kgen.ops.kernels import Arguments
from kgen.ops.pair_attention import configs
from kgen.ops.pair_attention.configs import Space
from kgen.ops.pair_attention.plain import aligned, bias_matrices, pair_kernel
from kgen.ops.pair_attention.problems import PairProblem
from kgen.strides import ceil_div


def _tiles(name: str, width: int, arguments: Arguments) -> Any:
    if (view := arguments[name]) is None:
        return None
    keys = arguments["KEYS"]
    return view.descriptor(keys if name in ("k", "v") else CONSUMER_ROWS, keys if name == "bias" else width)


@cache
def _kernels(space: Space) -> list[Any]:
    tiles = {name: partial(_tiles, name, space.width) for name in ("q", "k", "v", "bias", "gate", "out")}
    kernel = heuristics(tiles)(pair_kernel("pair_attention_hopper", "hopper", space.dtype))
    return [pair_kernel("pair_attention", "repack", space.dtype), autotune(configs.hopper(space), key=[])(kernel)]


def _launch(problem: PairProblem, repack: Any, kernel: Any) -> None:
    def grid(meta: Arguments) -> tuple[int]:
        rows = meta["QUERY_TILES"] * CONSUMER_ROWS
        blocks = ceil_div(problem.sharers, meta["SHARERS"]) * ceil_div(problem.queries, rows)
        return (min(bias_matrices(problem.shape) * blocks, current_gpu().sm_count),)

    tensors, tables = dict(problem.tensors), dict(problem.tables)
    if "bias" in tables:
        tensors["bias"] = tables["bias"] = aligned("bias", problem, repack)
    views = {name: View(buffer, buffer.shape, strides) for name, (buffer, strides) in tensors.items()}
    rules = problem.rules_reading(tables, problem.shape.keys)
    kernel[grid](**{"bias": None, "gate": None, **views, **problem.arguments("lse", "lse_rest"), "rules": rules})


HOPPER = Variant("hopper", lambda problem: _kernels(Space.of(problem)), _launch, supports=suits_gluon, renamed=RENAMED)
