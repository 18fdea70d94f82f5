"""The variants of a linear cross-entropy: a loop over chunks of tokens, by its row kernel and the size of a chunk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from triton import Config

from kgen.autotune import Buffer, Problem, Variant, autotune
from kgen.ops.kernels import Arguments
from kgen.ops.linear_cross_entropy import products
from kgen.primitives.cluster import LARGEST_CLUSTER
from kgen.rows.configs import LARGEST_TILE, PREFETCHED_KIB, WARP, distinct
from kgen.rows.variants import can_run
from kgen.strides import ceil_div
from kgen.templates.kernels import kernel_of

CHUNK_BYTES = 512 << 20
# cuBLAS wants a multiple of the first for the classes. Its tiles span a multiple of the second of the tokens.
CLASS_ALIGNMENT, TOKEN_ALIGNMENT = 64, 128
# For the kernels of one program, and for the last pass over a gradient.
ALONE: Arguments = {"DEPTH": 4096, "num_warps": 16}
RESCALED_TILE, RESCALING_WARPS = 2048, 8

Sums = Sequence[Buffer | None]
"""The float32 gradients of the input, the weight and the bias, before they are multiplied by the unit."""


@dataclass(frozen=True, kw_only=True)
class HeadProblem(Problem):
    call: Any
    """The Definition, on Buffers."""
    sums: Sums
    unit: Buffer
    loss: Buffer | None = None
    dy: Buffer | None = None
    gradients: Sums = (None, None, None)
    """What a backward pass gives."""
    has_sums: bool = False
    """The forward pass has made them, so they only need their last pass."""

    @property
    def makes_sums(self) -> bool:
        return not self.has_sums and any(one is not None for one in self.sums)


class Space(NamedTuple):
    """All that a row kernel's configs depend on."""

    n: int
    """The bucket's most classes."""
    writes: bool
    is_smoothed: bool


class Steps(NamedTuple):
    tuned_rows: Any
    rows: Any
    """The row kernel again, for the chunks that follow the first one's config."""
    survey: Any
    total: Any
    rescale: Any
    stage: Any
    make_logits: Any
    add_gradients: Any


def padded(classes: int) -> int:
    return (classes + CLASS_ALIGNMENT - 1) // CLASS_ALIGNMENT * CLASS_ALIGNMENT


def chunk_rows(tokens: int, row_bytes: int, limit: int) -> int:
    """The fewest chunks that fit, as even as cuBLAS's tiles allow."""
    most = max(1, limit // row_bytes)
    step = TOKEN_ALIGNMENT if most >= TOKEN_ALIGNMENT else 1
    chunks = ceil_div(tokens, most // step * step)
    return min(tokens, ceil_div(tokens, chunks * step) * step)


def _one_tile(space: Space) -> list[Config]:
    if space.n > LARGEST_TILE // 2:
        return []
    return distinct(Config({"TILE": space.n}, num_warps=max(1, space.n // (WARP * depth))) for depth in (32, 64))


def _cluster(space: Space) -> list[Config]:
    """Those that win for a softmax: each thread holds 64 scores, and a cap on registers lets more programs run."""
    warps = max(4, space.n // (LARGEST_CLUSTER * WARP * 64))
    if not space.writes or warps > 16 or space.n <= (tile := 64 * WARP * warps):
        return []
    # Smoothing would spill under a lower cap. And an SM has room for one program of 16 warps, whatever the cap.
    caps = [128] if space.is_smoothed or warps == 16 else [80, 96]
    return [
        Config({"TILE": tile, "LANES": space.n // tile, "AHEAD": ahead}, num_warps=warps, maxnreg=registers)
        for ahead, registers in [*((PREFETCHED_KIB, cap) for cap in caps), (0, caps[0])]
    ]


def _online(space: Space) -> list[Config]:
    """A second pass wants the rows in L2, so it has few large programs."""
    if space.n <= LARGEST_TILE // 2:
        return []
    return [Config({"TILE": 32 * WARP * warps}, num_warps=warps) for warps in ((16, 32) if space.writes else (4, 16))]


_CONFIGS: dict[str, Callable[[Space], list[Config]]] = {"one_tile": _one_tile, "cluster": _cluster, "online": _online}


def _kernel(name: str, dtype: torch.dtype) -> Any:
    return kernel_of("linear_cross_entropy", f"linear_cross_entropy_{name}", dtype)


@cache
def _steps(schedule: str, dtype: torch.dtype, space: Space, most_configs: int | None) -> Steps | None:
    if not (configs := _CONFIGS[schedule](space)[:most_configs]):
        return None
    rows, survey, total, rescale = (_kernel(name, dtype) for name in (schedule, "survey", "total", "rescale"))
    in_torch = products.stage, products.make_logits, products.add_gradients
    return Steps(autotune(configs, key=[])(rows), rows, survey, total, rescale, *in_torch)


def _launch_chunks(problem: HeadProblem, steps: Steps, limit: int, *, in_clusters: bool) -> None:
    call, dtype, dy = problem.call, problem.dtype, problem.dy
    (tokens, hidden), classes = call.input.shape, call.linear_weight.shape[0]
    pitch = padded(classes)

    def staged(source: Buffer | None, first: int, shape: tuple[int, ...], dtype: torch.dtype) -> Buffer | None:
        if source is None or not shape[0]:
            return None
        steps.stage(source, first, copy := Buffer(shape, dtype))
        return copy

    # A weight that autocast lowers is copied anyway, so all of it is staged, and no product has two blocks.
    split = classes - classes % CLASS_ALIGNMENT if call.linear_weight.dtype == dtype else 0
    x = call.input if call.input.dtype == dtype else staged(call.input, 0, (tokens, hidden), dtype)
    factors = x, call.linear_weight, split, staged(call.linear_weight, split, (pitch - split, hidden), dtype)
    shared: Arguments = {
        "classes": classes,
        "scale": call.logit_scale,
        "z_loss": call.z_loss,
        "target": call.target,
        "target_stride": call.target.stride(0),
        "ignore_index": call.ignore_index,
        "weight": staged(call.weight, 0, (pitch,), torch.float32),
        "dy": dy,
        "dy_stride": dy.stride(0) if dy is not None and dy.ndim else 0,
        "survey": Buffer((3,), torch.float32),
    }
    steps.survey[(1,)](problem.unit, tokens, is_mean=int(call.reduction == "mean"), **shared, **ALONE)

    is_reduced = problem.loss is not None and call.reduction != "none"
    logits = Buffer((chunk := chunk_rows(tokens, pitch * dtype.itemsize, limit), pitch), dtype)
    losses = Buffer((tokens,), torch.float32) if is_reduced else problem.loss
    shared |= {"losses": losses, "bias": staged(call.linear_bias, 0, (pitch,), dtype), "softcap": call.softcap}
    shared |= {"label_smoothing": call.label_smoothing or None, "RAGGED": classes < pitch}
    kernel, config = steps.tuned_rows, Arguments()
    for start in range(0, tokens, chunk):
        rows = min(chunk, tokens - start)
        steps.make_logits(*factors, start, rows, logits)

        def grid(meta: Arguments, rows: int = rows) -> tuple[int, ...]:
            return (rows, ceil_div(pitch, meta["TILE"])) if in_clusters else (rows,)

        chosen = kernel[grid](logits, pitch, start=start, GRADIENTS=problem.makes_sums, **shared, **config)
        if not config:
            given = {"logits", "pitch", "start", "GRADIENTS", *shared}
            kernel, config = steps.rows, {name: value for name, value in chosen.items() if name not in given}
        if problem.makes_sums:
            steps.add_gradients(*factors, start, rows, logits, *problem.sums)
    if is_reduced:
        steps.total[(1,)](losses, tokens, shared["survey"], problem.loss, **ALONE)
    _launch_rescale(problem, steps.rescale)


def _launch_rescale(problem: HeadProblem, rescale: Any) -> None:
    dy = problem.dy if problem.has_sums else None
    for sums, out in zip(problem.sums, problem.gradients, strict=True):
        if out is not None:
            grid = (ceil_div(out.numel(), RESCALED_TILE),)
            rescale[grid](sums, problem.unit, dy, out, out.numel(), RESCALED_TILE, num_warps=RESCALING_WARPS)


def _chunked(schedule: str, *, is_halved: bool = False) -> Variant:
    """Smaller chunks seldom win, so they are tried with one config of one schedule."""

    def steps_of(problem: HeadProblem, schedule: str = schedule) -> Any:
        space = Space(padded(problem.bucket("classes")), problem.makes_sums, bool(problem.call.label_smoothing))
        return can_run(schedule) and _steps(schedule, problem.dtype, space, 1 if is_halved else None)

    def supports(problem: HeadProblem) -> bool:
        if problem.has_sums or not steps_of(problem):
            return False
        if not is_halved:
            return True
        logits_bytes = problem.bucket("tokens") * problem.bucket("classes") * problem.dtype.itemsize
        return logits_bytes > CHUNK_BYTES // 2 and schedule == next(one for one in _CONFIGS if steps_of(problem, one))

    def launch(problem: HeadProblem, *steps: Any) -> None:
        _launch_chunks(problem, Steps(*steps), CHUNK_BYTES // (1 + is_halved), in_clusters=schedule == "cluster")

    return Variant(schedule + "_half_chunks" * is_halved, steps_of, launch, supports=supports)


CHUNKED = [_chunked(schedule, is_halved=is_halved) for is_halved in (False, True) for schedule in _CONFIGS]
RESCALE = Variant(
    "rescale", lambda problem: [_kernel("rescale", problem.dtype)], _launch_rescale, supports=lambda one: one.has_sums
)
