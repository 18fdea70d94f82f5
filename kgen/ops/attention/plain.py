"""The variants in plain Triton: their decorators and launches. `online` serves every input on every GPU."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from triton import Config

from kgen.autotune import Buffer, Variant, autotune, current_gpu, heuristics
from kgen.ops.attention import configs
from kgen.ops.attention.configs import MOST_PARTS, Space
from kgen.ops.attention.layout import sharing_of
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.attention.tile_lists import Lister, with_lister
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.heads import padded
from kgen.primitives.attention.weights import TERM_ROWS, TERMS
from kgen.primitives.tiles import untag
from kgen.strides import ceil_div
from kgen.templates.kernels import kernel_of


def _once_chosen(name: str, arguments: Arguments) -> Any:
    return arguments[name](arguments) if callable(arguments[name]) else arguments[name]


ONCE_CHOSEN = {name: partial(_once_chosen, name) for name in ("sizes", "rules")}
"""Heuristics that let these be functions of the config. They may hold a list, which is launched for that config."""


def attention_kernel(template: str, kernel: str, dtype: torch.dtype) -> Any:
    return kernel_of(template, f"attention_{kernel}", dtype)


@cache
def _tuned(template: str, kernel: str, offer: Callable[[Space], list[Config]], space: Space) -> Any:
    return autotune(offer(space), key=[])(heuristics(ONCE_CHOSEN)(attention_kernel(template, kernel, space.dtype)))


def row_blocks(arguments: Arguments) -> int:
    sizes = arguments["sizes"]
    return untag(sizes.groups) * ceil_div(untag(sizes.queries) * sizes.GROUP.value, arguments["ROWS"])


def by_rows(arguments: Arguments) -> tuple[int]:
    return (row_blocks(arguments),)


def _launch_one_tile(problem: AttentionProblem, kernel: Any) -> None:
    kernel[by_rows](**problem.arguments("q", "k", "v", "out", "lse", "lse_rest"))


def _launch_online(problem: AttentionProblem, lister: Lister, kernel: Any) -> None:
    arguments = problem.arguments("q", "k", "v", "out", "lse", "lse_rest")
    kernel[by_rows](**arguments | {"rules": lister.of_rows})


def _parts(arguments: Arguments) -> int:
    that_fill = arguments["waves"] * current_gpu().sm_count // max(row_blocks(arguments), 1)
    return max(1, min(that_fill, untag(arguments["sizes"].keys) // arguments["KEYS"], MOST_PARTS))


def _partials(arguments: Arguments) -> Buffer:
    sizes = arguments["sizes"]
    rows = untag(sizes.groups) * sizes.GROUP.value * untag(sizes.queries)
    return Buffer((rows, arguments["parts"], padded(sizes.VALUE_HEAD.value) + 4), torch.float32)


@cache
def _split_kernels(space: Space) -> list[Any]:
    split, merge = (attention_kernel("attention", name, space.dtype) for name in ("split", "merge"))
    split = heuristics(ONCE_CHOSEN | {"parts": _parts, "partials": _partials})(split)
    return [autotune(configs.split(space), key=[])(split), merge]


def _launch_split(problem: AttentionProblem, lister: Lister, split: Any, merge: Any) -> None:
    pdl = current_gpu().capability >= (9, 0)
    arguments = problem.arguments("q", "k", "v") | {"rules": lister.of_rows}
    chosen = split[lambda meta: (row_blocks(meta) * meta["parts"],)](**arguments, PDL=pdl)
    merge[(problem.groups * problem.group * problem.queries,)](
        chosen["partials"],
        chosen["parts"],
        **problem.arguments("out", "lse", "lse_rest"),
        PDL=pdl,
        launch_pdl=pdl,
        num_stages=1,
    )


def backward_kernels(problem: AttentionProblem, dq: Any, dkv: Any) -> list[Any]:
    terms, dmask = (attention_kernel("attention_backward", name, problem.dtype) for name in ("terms", "dmask"))
    return [terms, dq, dkv, dmask]


def terms_for(problem: AttentionProblem) -> Buffer:
    pitch = ceil_div(problem.queries, TERM_ROWS.value) * TERM_ROWS.value
    return Buffer((problem.groups * problem.group, 1, TERMS.value, pitch), torch.float32)


def term_rows(problem: AttentionProblem) -> int:
    """The queries for one program."""
    return min(TERM_ROWS.value, 4096 // Space.of(problem).width)


def launch_terms(problem: AttentionProblem, kernel: Any) -> Buffer:
    terms, rows = terms_for(problem), term_rows(problem)
    kernel[(terms.shape[0] * terms.shape[-1] // rows,)](
        **problem.arguments("dout", "dlse", "out", "lse", "lse_rest", "dsinks"), terms=terms, ROWS=rows
    )
    return terms


def square_tile(space: Space) -> int:
    """For the kernels that are not tuned."""
    return 64 if space.row_bytes <= 256 and space.dtype != torch.float32 and not space.mixes_swizzles(64, 64) else 16


def launch_dmask(problem: AttentionProblem, kernel: Any, terms: Buffer) -> None:
    if (dmask := problem.others["dmask"]) is None:
        return
    size = square_tile(Space.of(problem))
    matrices = torch.Size(dmask.shape[:-2]).numel()
    kernel[(matrices * ceil_div(dmask.shape[-2], size) * ceil_div(problem.keys, size),)](
        **problem.arguments("q", "k", "v", "dout", "dmask"),
        terms=terms,
        sharing=sharing_of(dmask, problem.tensors["q"].buffer),
        ROWS=size,
        KEYS=size,
        num_stages=1,
    )


def _backward_kernels(problem: AttentionProblem) -> list[Any]:
    space = Space.of(problem)
    dq, dkv = (
        _tuned("attention_backward", "dq", configs.dq, space),
        _tuned("attention_backward", "dkv", configs.dkv, space),
    )
    return backward_kernels(problem, dq, dkv)


def _launch_backward(problem: AttentionProblem, lister: Lister, find_terms: Any, dq: Any, dkv: Any, dmask: Any) -> None:
    terms = launch_terms(problem, find_terms)
    dq[by_rows](**problem.arguments("q", "k", "v", "dout", "dq") | {"rules": lister.of_rows}, terms=terms)
    dkv[lambda meta: (problem.groups * ceil_div(problem.keys, meta["KEYS"]),)](
        **problem.arguments("q", "k", "v", "dout", "dk", "dv") | {"rules": lister.of_keys}, terms=terms
    )
    launch_dmask(problem, dmask, terms)


ONE_TILE = Variant(
    "one_tile",
    lambda problem: [_tuned("attention", "one_tile", configs.one_tile, Space.of(problem))],
    _launch_one_tile,
    supports=lambda problem: bool(configs.one_tile(Space.of(problem))),
)
ONLINE = with_lister(
    "online",
    lambda problem: [_tuned("attention", "online", configs.online, Space.of(problem))],
    _launch_online,
)
SPLIT = with_lister(
    "split",
    lambda problem: _split_kernels(Space.of(problem)),
    _launch_split,
    supports=lambda problem: bool(configs.split(Space.of(problem))),
)
ONLINE_BACKWARD = with_lister("online", _backward_kernels, _launch_backward)
