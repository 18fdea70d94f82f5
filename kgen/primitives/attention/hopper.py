"""The machinery of a persistent Gluon kernel on Hopper.

One program stays on each SM. In it, a *loader* warp asks the TMA unit for tiles, and two to four *teams* of four warps
each multiply 64 rows. They meet only at rings of tiles in shared memory, so one team's exp overlaps another's products.

A team's own tile stays in shared memory. In registers it would be 2% faster, but ptxas 12.8 can overwrite a wgmma
operand that is held there through a loop.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Renamed after Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
team_barrier = getattr(gl, "barrier", None) or gl.thread_barrier

TEAM_ROWS = gl.constexpr(64)
SIXTEEN_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Ring(NamedTuple):
    """Each slot holds a tile of each of some tensors. Steps count from 0 for the program's life, and wrap around."""

    tiles: Any
    full: Any
    empty: Any


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def down(COLUMNS: gl.constexpr):
    """The numbers of a product's rows."""
    return gl.arange(0, TEAM_ROWS, gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon.jit
def across(COLUMNS: gl.constexpr):
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))


def crew(load: Any, work: Any) -> Any:
    """A helper that runs `load(*loads)`, and `work(*args, team)` for each team, which get the loader's registers."""

    @gluon.jit
    def team(args, INDEX: gl.constexpr):
        work(*args, INDEX)

    @gluon.jit
    def start(loads, args, TEAMS: gl.constexpr):
        if TEAMS == 2:
            gl.warp_specialize([(team, (args, 0)), (team, (args, 1)), (load, loads)], [4, 1], [240, 24])
        elif TEAMS == 3:
            gl.warp_specialize(
                [(team, (args, 0)), (team, (args, 1)), (team, (args, 2)), (load, loads)], [4, 4, 1], [160, 160, 32]
            )
        else:
            gl.static_assert(TEAMS == 4)
            gl.warp_specialize(
                [(team, (args, 0)), (team, (args, 1)), (team, (args, 2)), (team, (args, 3)), (load, loads)],
                [4, 4, 4, 1],
                [112, 112, 112, 32],
            )

    return start


@gluon.jit
def room_for(descriptor, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [SLOTS] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def ring_for(descriptors, SLOTS: gl.constexpr, READERS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=len(descriptors))
        mbarrier.init(empty.index(slot), count=READERS)
    return Ring([room_for(descriptor, SLOTS) for descriptor in descriptors], full, empty)


@gluon.jit
def _slot_and_lap(ring, step):
    step = step.to(gl.uint32)
    return (step % ring.full.shape[0]).to(gl.int32), (step // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def slot_of(ring, step):
    return _slot_and_lap(ring, step)[0]


@gluon.jit
def _matrix(tile):
    return tile.reshape([tile.shape[len(tile.shape) - 2], tile.shape[len(tile.shape) - 1]])


@gluon.jit
def claim(ring, step):
    """Waits until the step's slot is free."""
    slot, lap = _slot_and_lap(ring, step)
    mbarrier.wait(ring.empty.index(slot), lap ^ 1)
    return slot


@gluon.jit
def request(ring, slot, descriptors, coordinates):
    for i in gl.static_range(len(descriptors)):
        mbarrier.expect(ring.full.index(slot), descriptors[i].block_type.nbytes)
        tma_load(descriptors[i], coordinates[i], ring.full.index(slot), ring.tiles[i].index(slot))


@gluon.jit
def fill(ring, step, descriptors, coordinates):
    request(ring, claim(ring, step), descriptors, coordinates)


@gluon.jit
def take(ring, step):
    slot, lap = _slot_and_lap(ring, step)
    mbarrier.wait(ring.full.index(slot), lap)
    return [_matrix(tiles.index(slot)) for tiles in ring.tiles]


@gluon.jit
def release(ring, step):
    mbarrier.arrive(ring.empty.index(slot_of(ring, step)))


@gluon.jit
def keep_order(ring, step):
    """Waits again for a step that has arrived. ptxas would hoist a later wait for the tensor cores above earlier
    arithmetic, and so undo their overlap, but it moves nothing across this."""
    take(ring, step)


@gluon.jit
def pass_over(rings, first, end):
    """Releases steps that only other teams need."""
    for step in range(first, end):
        for i in gl.static_range(len(rings)):
            take(rings[i], step)
            release(rings[i], step)


@gluon.jit
def zero_rows_from(tile, first):
    """For keys past a length that only the GPU knows. They may hold NaN, which a weight of 0 would not cancel.

    Every team does this before it reads the tile, and all write the same values.
    """
    if first < tile.shape[0]:
        for start in gl.static_range(0, gl.constexpr(tile.shape[0]), 16):
            part, row = tile.slice(start, 16), start + gl.arange(0, 16, gl.SliceLayout(1, SIXTEEN_ROWS))
            part.store(gl.where(row[:, None] < first, part.load(SIXTEEN_ROWS), 0.0).to(tile.dtype))
        hopper.fence_async_shared()
        team_barrier()


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([TEAM_ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def start_outer(left, right):
    """Starts left @ right.T."""
    return hopper.warpgroup_mma(left, right.permute((1, 0)), zeros(right.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_factor(tile, right):
    """Rounds a tile, to be multiplied by one like `right`."""
    return gl.convert_layout(tile.to(right.dtype), gl.DotOperandLayout(0, product_layout(right.shape[1]), 2))


@gluon.jit
def paired(tile, DTYPE: gl.constexpr):
    """Rounds a tile, two to an int32. LLVM would take half values apart at each turn of a loop, and pack them again."""
    low, high = gl.split(tile.reshape([TEAM_ROWS, tile.shape[1] // 2, 2]))
    PACK: gl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $2;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(PACK, "=r,f,f", [high, low], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def unpaired(pairs, right):
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).reshape([TEAM_ROWS, 2 * pairs.shape[1]])
    return as_factor(halves.to(right.dtype, bitcast=True), right)


@gluon.jit
def scaled_rows(tile, factors):
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def send(tile, room, descriptor, coordinates):
    """Stores through shared memory, without waiting. The TMA unit drops what lies outside the tensor."""
    tma.store_wait(0)
    team_barrier()
    _matrix(room).store(tile.to(descriptor.dtype))
    hopper.fence_async_shared()
    team_barrier()
    tma_store(descriptor, coordinates, room)
