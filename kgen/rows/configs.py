"""The configs worth timing for a bucket, for each schedule, the best guess first.

They are the neighbourhood of what won wide searches on an H100. Each costs a compile on a first call, so they are few.
A tile is sized by its *depth*: the elements of each input that one thread holds.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton import Config

from kgen.primitives.cluster import LARGEST_CLUSTER
from kgen.primitives.tiles import VECTOR
from kgen.rows.problem import SATURATING_PROGRAMS, WIDEST_TILE, RowProblem

WARP, VECTOR_BYTES, LINE_BYTES = 32, 16, 128
MOST_WARPS = 32
# Half of an SM's registers, in float32 values.
LARGEST_TILE = 32768
# Rows across memory: 32 of them fill 64 bytes or more. Wider tiles spend their gain on reducing across warps.
CROSSWISE_ROWS = 32
# So many keep the GPU busy with programs of one warp, which reduce without shared memory.
ROWS_FOR_LONE_WARPS = 32768
# A shared row is of use only while all its programs run at once, and each of them reads every part's statistics.
MOST_SHARED_PARTS, MOST_SHARED_SLOTS = 128, 1024
# With no more long rows than these, the GPU is not full, and what counts is how soon one program ends.
FEW_ROWS = 64
# Prefetched lines that wait longer in L2 are evicted before they are read.
PREFETCHED_KIB = 3072


class Space(NamedTuple):
    """All that the configs depend on. The sizes are a bucket's upper bounds."""

    template: str | Path
    dtype: torch.dtype
    inner: bool
    crosswise: bool
    vectorised: bool
    n: int
    rows: int
    run: int
    """How many rows a tile can span."""
    reads_two: bool
    per_row: bool
    may_split: bool
    rows_aligned: bool = False

    @classmethod
    def of(cls, problem: RowProblem) -> "Space":
        rows, (n, count, run) = problem.rows, map(problem.bucket, ("n", "rows", "run"))
        layout = rows.inner, rows.crosswise, rows.vectorised
        traits = problem.reads_two, problem.per_row, problem.may_split, rows.rows_aligned
        return cls(problem.template, problem.dtype, *layout, n, count, run, *traits)

    @property
    def depth(self) -> int:
        """The depth at which the values take 32 registers."""
        return 32 // (1 + self.reads_two) // (1 + (self.dtype == torch.float64))

    @property
    def width(self) -> int:
        """The rows that a tile of long rows spans."""
        return min(CROSSWISE_ROWS, self.run) if self.crosswise else 1

    @property
    def widest(self) -> int:
        """The most rows for a tile. The last bucket of runs has no bound."""
        return min(2 * self.run, self.rows) if self.crosswise and self.run == WIDEST_TILE else self.run

    def rows_in(self, size: int) -> int:
        """How many rows across memory lie in `size` bytes, or in a run if that is shorter."""
        return min(size // self.dtype.itemsize, self.rows if self.run == WIDEST_TILE else self.run)


def one_tile(space: Space) -> list[Config]:
    depth, width = space.depth, space.width
    deepest = min(64, 4 * depth) if space.dtype != torch.float64 else 2 * depth
    shapes = [(width, depth, 1), (width, 2 * depth, 1), (width, depth // 2, 1), (width, depth // 2, 4)]
    if space.n * width >= LARGEST_TILE // 2:
        shapes = [(width, 2 * depth, 1), (width, depth, 1), (width, deepest, 1)]
    if width == CROSSWISE_ROWS:
        shapes += [(width // 2, 2 * depth, 1)] if space.n > 64 else [(2 * width, 2 * depth, 2)]
        if space.n <= 64 and not space.vectorised and not space.reads_two:
            shapes.insert(-1, (4 * width, 2 * depth, 4))  # a wider tile leaves fewer sectors half filled
    if space.crosswise:
        prefetching = shapes[:2] + shapes[-1:]
    elif not space.vectorised:
        prefetching = [(width, depth, 2), (width, 2 * depth, 4) if space.reads_two else (width, depth // 2, 2)]
    else:
        prefetching = [] if space.reads_two else shapes[:1]
    return _whole_rows(space, shapes) + _prefetching(space, _whole_rows(space, prefetching))


def _whole_rows(space: Space, shapes: Iterable[tuple[int, int, int]]) -> list[Config]:
    configs = []
    for least_rows, depth, least_warps in shapes:
        rows = min(space.widest, max(least_rows, least_warps * WARP * depth // space.n))
        warps = max(1, rows * space.n // (WARP * depth))
        if rows * space.n <= LARGEST_TILE and warps <= MOST_WARPS:
            configs.append(Config({"ROWS": rows, "TILE": space.n}, num_warps=warps))
    return distinct(configs)


def _prefetching(space: Space, configs: Iterable[Config]) -> list[Config]:
    """The same configs with a prefetch, for an input large enough to have something ahead."""
    if space.rows * space.n * space.dtype.itemsize < 4 * PREFETCHED_KIB << 10:
        return []
    ahead = {"AHEAD": PREFETCHED_KIB // (1 + space.reads_two)}
    return [Config(one.kwargs | ahead, num_warps=one.num_warps, maxnreg=one.maxnreg) for one in configs]


def online(space: Space) -> list[Config]:
    depth, rows = space.depth, space.width
    if space.rows // rows < 32 and space.n * rows > 1 << 20:
        if space.may_split:
            return []  # a few programs would crawl through it, and even timing that is slow
        rows = min(rows, VECTOR)
    if space.crosswise and space.n * rows >= 8 * LARGEST_TILE:  # few programs, so each needs much under way
        shapes = [(2 * depth, 16), (depth, 32)]
    elif space.crosswise:
        shapes = [(depth, 16), (depth, 8), (depth // 2, 4)]
    elif space.per_row and space.vectorised:  # no second pass wants the rows in L2, so many may be under way
        shapes = [(depth, 16), (depth, 4)]
    else:
        shapes = [(depth, 16), (depth, 32), (depth, 8)] if space.vectorised else [(depth // 2, 16), (depth // 2, 8)]
    tiles = [(depth * WARP * warps // rows, warps) for depth, warps in shapes]
    configs = [Config({"ROWS": rows, "TILE": tile}, num_warps=warps) for tile, warps in tiles if tile < space.n][:2]
    if space.crosswise and space.run >= 2 * rows and space.rows >= ROWS_FOR_LONE_WARPS and depth < space.n:
        counts = [1] if space.vectorised or space.per_row else [1, 4]
        configs += [Config({"ROWS": 2 * rows, "TILE": depth}, num_warps=warps) for warps in counts]
    if space.crosswise and space.vectorised and space.reads_two and space.n >= 512 and space.run >= 2 * rows:
        configs.append(Config({"ROWS": 2 * rows, "TILE": depth * WARP * MOST_WARPS // 2 // rows}, num_warps=MOST_WARPS))
    is_short = not space.crosswise and not space.vectorised and 32 <= space.n <= 128
    if is_short and space.per_row and space.run >= 4096 // space.n and space.rows >= ROWS_FOR_LONE_WARPS:
        # Arithmetic decides here, and a loop over quarters spends less of it on padding.
        configs.append(Config({"ROWS": 4096 // space.n, "TILE": space.n // 4}, num_warps=2))
    return configs


def split(space: Space) -> list[Config]:
    width, depth = space.width, space.depth if space.vectorised else space.depth // 2
    deepest = 32 if space.dtype == torch.float64 else 64
    shapes = [(width, depth, 4, 1024), (width, depth, 8, 1024), (width, depth, 4, 512)]  # rows, depth, warps, programs
    if width == CROSSWISE_ROWS:
        shapes = [(2 * width, 2 * depth, 8, 512), (width, 2 * depth, 8, 512), (width, depth, 4, 1024)]
        if space.vectorised:
            shapes += [(2 * width, deepest, 4, 1024), (4 * width, deepest, 8, 512)]
        else:
            shapes.insert(0, (4 * width, deepest // 2, 4, 4096))
    if not space.may_split or (space.per_row and space.n * space.rows <= 1 << 16):  # not worth a second launch
        return []
    configs = []
    for most_rows, depth, warps, programs in shapes:
        rows = min(most_rows, space.widest)
        tile = depth * WARP * warps // rows
        parts = min(programs * rows // space.rows, space.n // tile, 8192 // rows, _most_parts(space))
        if parts >= 2 and space.n * min(rows, 2 * width) > 8192:
            configs.append(Config({"ROWS": rows, "TILE": tile, "PARTS": parts}, num_warps=warps))
    return distinct(configs)


def split_merged(space: Space) -> list[Config]:
    """Tiles so wide that memory streams, which in `split` would each have too many statistics to read."""
    if space.width < CROSSWISE_ROWS or space.per_row or not space.may_split or space.n < 4096:
        return []
    configs = []
    for row_bytes, warps, programs in (256, 4, 2048), (2048, 8, 1024):
        rows = space.rows_in(row_bytes)
        tile = space.depth // (1 if space.vectorised else 2) * WARP * warps // rows
        parts = min(programs * rows // space.rows, space.n // tile, _most_parts(space))
        if parts >= 2:
            configs.append(Config({"ROWS": rows, "TILE": tile, "PARTS": parts}, num_warps=warps))
    return distinct(configs)


def _most_parts(space: Space) -> int:
    """Their statistics take 1 MiB at most, or else under 1% of the bucket's shortest row."""
    part_bytes = 2 * max(4, space.dtype.itemsize)
    has_bound = space.rows < SATURATING_PROGRAMS * WIDEST_TILE
    in_a_mebibyte = (1 << 20) // part_bytes // space.rows if has_bound else 0
    return max(in_a_mebibyte, space.n // 2 * space.dtype.itemsize // 128 // part_bytes)


def shared(space: Space) -> list[Config]:
    """Programs wait with their tile in registers, so a cap on those, which lets more of them run, often wins."""
    if space.dtype == torch.float64 or space.per_row or not space.may_split or space.n * space.width <= 8192:
        return []
    width, is_half = space.width, space.dtype.itemsize == 2
    shapes: list[tuple[int, int, int, bool, int | None]]  # rows, depth, warps, reload, registers
    if not space.vectorised:
        shapes = [(width, 16, 4, False, None), (width, 16, 16, False, None)]
    elif width == CROSSWISE_ROWS and space.reads_two:
        shapes = [(width // 2, 32, 8, False, 128), (width, 32, 16, False, None), (width, 32, 8, True, 80)]
    elif width == CROSSWISE_ROWS:
        shapes = [(width, 64, 8, False, 128), (width, 64, 16, False, None)]
        # Whole cache lines stream faster than half ones, but leave room for only one program on an SM.
        shapes[1:1] = [(2 * width, 64, 16, False, None)] if is_half and space.run > width else []
    elif space.reads_two:
        shapes = [(width, 32, 4, True, None), (width, 32, 4, True, 64), (width, 16, 4, True, 40)]
    elif is_half:
        shapes = [(width, 32, 4, False, None), (width, 64, 4, False, 96), (width, 64, 2, False, 96)]
    else:
        shapes = [(width, 32, 4, False, None), (width, 32, 8, False, 64)]
    configs = []
    for rows, depth, warps, reload, registers in shapes:
        tile = depth * WARP * warps // rows
        parts = space.n // tile
        if 2 <= parts <= min(MOST_SHARED_PARTS, MOST_SHARED_SLOTS // rows) and _slots_are_small(space, parts):
            lanes = max(parts, WARP * warps // rows)  # see exchange.poll
            values = {"ROWS": rows, "TILE": tile, "LANES": lanes, "RELOAD": reload}
            configs.append(Config(values, num_warps=warps, maxnreg=registers))
    # A tile that is loaded again needs the room in L2.
    return configs + _prefetching(space, [config for config in configs[:2] if not config.kwargs["RELOAD"]])


def cluster(space: Space) -> list[Config]:
    """Small programs do best, since many share an SM. They get more warps only if the row would need too many."""
    if space.dtype == torch.float64 or space.per_row or space.n * space.width <= 8192:
        return []
    depth = space.depth if space.vectorised else space.depth // 2
    shapes: list[tuple[int, int, int | None]]  # depth, least warps, registers
    if space.crosswise:
        is_wide = space.width == CROSSWISE_ROWS and space.vectorised
        shapes = [(2 * depth, 4, 96), (2 * depth, 2, None)] if is_wide and space.n <= 4096 else []
    elif space.rows <= FEW_ROWS:
        shapes = [(depth, 4, None), (depth // 2, 8, None)]
    else:
        shapes = [(2 * depth, 4, 80)] + [(2 * depth, 4, None)] * (not space.reads_two)
    configs = []
    for depth, least_warps, registers in shapes:
        warps = max(least_warps, space.width * space.n // (LARGEST_CLUSTER * WARP * depth))
        tile = depth * WARP * warps // space.width
        if warps <= MOST_WARPS // 2 and tile < space.n:
            values = {"ROWS": space.width, "TILE": tile, "LANES": space.n // tile}
            configs.append(Config(values, num_warps=warps, maxnreg=registers))
    return distinct(configs + _prefetching(space, [] if space.reads_two else configs))


def shared_online(space: Space) -> list[Config]:
    """A tile spans one cache line. Each program polls every part's slots, so longer rows get longer parts."""
    can_share = space.dtype != torch.float64 and not space.per_row and space.may_split
    if not (can_share and space.width == CROSSWISE_ROWS and space.vectorised):
        return []
    depth, rows, configs = space.depth, space.rows_in(LINE_BYTES), []
    shapes = [  # depth, warps, registers, the length of a part, and the most parts
        (2 * depth, 8, None, 512, 32),
        (2 * depth, 16, 128, 1024, 64) if space.reads_two else (depth, 16, 64, 1024, 64),
        (depth, 32, 64, 2048, 64),
    ]
    for depth, warps, registers, length, most_parts in shapes:
        tile, parts = min(length, depth * WARP * warps // rows), space.n // length
        if 2 <= parts <= most_parts and _slots_are_small(space, parts):
            lanes = max(parts, WARP * warps // rows)  # see exchange.poll
            values = {"ROWS": rows, "TILE": tile, "STEPS": length // tile, "LANES": lanes}
            configs.append(Config(values, num_warps=warps, maxnreg=registers))
    return configs


def _slots_are_small(space: Space, parts: int) -> bool:
    """Under 1% of the input, even for the bucket's shortest row, which has just started one more part."""
    return 8 * (parts // 2 + 1) < 0.01 * (space.n // 2) * space.dtype.itemsize


def strands(space: Space, arguments: Mapping[str, Any]) -> int:
    """For rows across memory: as many as a tile's threads have room for side by side."""
    rows, vector = arguments["ROWS"], VECTOR_BYTES // space.dtype.itemsize if space.rows_aligned else 1
    threads = WARP * arguments["num_warps"]
    return max(1, min(threads * min(vector, rows) // rows, arguments["TILE"])) if rows > 1 else 1


def distinct(configs: Iterable[Config]) -> list[Config]:
    return list(dict.fromkeys(configs))
