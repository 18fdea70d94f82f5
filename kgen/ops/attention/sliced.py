"""The variants for wide float32 heads: their decorators and launches."""

from functools import cache
from typing import Any

import torch

from kgen.autotune import Buffer, autotune, heuristics
from kgen.ops.attention import configs, plain
from kgen.ops.attention.configs import Space
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.attention.tile_lists import Lister, with_lister
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.slices import SLICE, pitch
from kgen.primitives.tiles import tag
from kgen.strides import ceil_div

PIECE_ROWS = 32


def _supports(problem: AttentionProblem) -> bool:
    return not problem.rules.TF32.value and bool(configs.sliced(Space.of(problem)))


def _kernel(name: str) -> Any:
    return plain.attention_kernel("attention_sliced", name, torch.float32)


@cache
def _tuned(name: str, space: Space) -> Any:
    return autotune(configs.sliced(space), key=[])(heuristics(plain.ONCE_CHOSEN)(_kernel(name)))


def _launch_pieces(problem: AttentionProblem, kernel: Any, *names: str) -> Arguments:
    found = {}
    for name in names:
        heads, tensor = 1 if name in ("k", "v") else problem.group, problem.tensors[name]
        rows, size = tensor.buffer.shape[-2:]
        found[name] = Buffer((problem.groups * heads, rows, 3, pitch(size)), torch.bfloat16)
        grid = problem.groups * heads * ceil_div(rows, PIECE_ROWS), ceil_div(size, SLICE.value)
        kernel[grid](tensor.operand(), found[name], tag(rows), problem.shape, heads, size, PIECE_ROWS)
    return found


def _launch(problem: AttentionProblem, lister: Lister, cut: Any, kernel: Any) -> None:
    pieces = _launch_pieces(problem, cut, "q", "k", "v")
    kernel[plain.by_rows](**pieces, **problem.arguments("out", "lse", "lse_rest") | {"rules": lister.of_rows})


def _kernels(problem: AttentionProblem) -> list[Any]:
    return [_kernel("pieces"), _tuned("sliced", Space.of(problem))]


def _backward_kernels(problem: AttentionProblem) -> list[Any]:
    dq = _tuned("dq_sliced", Space.of(problem))
    return [_kernel("pieces"), *plain.backward_kernels(problem, dq, _kernel("dk_sliced")), _kernel("dv_sliced")]


def _launch_backward(
    problem: AttentionProblem, lister: Lister, cut: Any, find_terms: Any, dq: Any, dk: Any, dmask: Any, dv: Any
) -> None:
    """dK and dV take the config of dQ, with queries and keys changing places."""
    terms, pieces = plain.launch_terms(problem, find_terms), _launch_pieces(problem, cut, "q", "k", "v", "dout")
    chosen = dq[plain.by_rows](**pieces, **problem.arguments("dq") | {"rules": lister.of_rows}, terms=terms)
    config = {"ROWS": chosen["KEYS"], "KEYS": chosen["ROWS"], "num_warps": chosen["num_warps"]}
    grid = (problem.groups * ceil_div(problem.keys, config["KEYS"]),)
    rules = lister.of_keys(config)
    for kernel, gradient in (dk, "dk"), (dv, "dv"):
        kernel[grid](**pieces, **problem.arguments(gradient) | {"rules": rules}, terms=terms, **config)
    plain.launch_dmask(problem, dmask, terms)


SLICED = with_lister("sliced", _kernels, _launch, supports=_supports)
SLICED_BACKWARD = with_lister("sliced", _backward_kernels, _launch_backward, supports=_supports)
