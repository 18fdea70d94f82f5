"""The machinery of a persistent, warp-specialised Gluon kernel on Hopper.

One program stays on each SM. In it, a *producer* warp has the TMA unit load tiles, and two to four *consumers*, of four
warps each, multiply 64 rows apiece. They meet only at pipelines of buffers in shared memory, so one consumer's exp
overlaps another's matrix products.

A consumer's own tile stays in shared memory. In registers it would be 2% faster, but ptxas 12.8 can overwrite a wgmma
operand that is held there through a loop.
"""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Renamed after Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
partition_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gl._core.builtin
def tma_add(descriptor: Any, coordinates: Any, buffer: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the operation, but no name for it in Gluon."""
    place = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, place, buffer.handle)


CONSUMER_ROWS = gl.constexpr(64)
# An accumulator's layout repeats after so many columns.
THREAD_COLUMNS = gl.constexpr(8)
FOUR_ROWS = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
SIXTEEN_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Pipeline(NamedTuple):
    """A circular queue in shared memory. Each *stage* holds one tile of each of some tensors, and has two mbarriers.

    The producer waits on `empty` and then loads, which signals `full`. Consumers wait on `full` and then `release`.
    A *step* counts from 0 for the program's life. It uses stage step % stages, in *phase* step // stages % 2.
    """

    buffers: Any
    full: Any
    empty: Any


@gluon.constexpr_function
def accumulator_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def row_indices(COLUMNS: gl.constexpr):
    """The row numbers of an accumulator that is COLUMNS wide, in its layout."""
    return gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, accumulator_layout(COLUMNS)))


@gluon.jit
def column_indices(COLUMNS: gl.constexpr):
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator_layout(COLUMNS)))


def warp_specialized(producer: Any, consumer: Any) -> Any:
    """A helper that runs `producer(*producer_args)` on one warp, and `consumer(*args, index)` on each warp group.

    The lists give the warps and the registers of each partition after the first. The producer needs few registers.
    """

    @gluon.jit
    def run(args, INDEX: gl.constexpr):
        consumer(*args, INDEX)

    @gluon.jit
    def start(producer_args, args, CONSUMERS: gl.constexpr):
        if CONSUMERS == 2:
            gl.warp_specialize([(run, (args, 0)), (run, (args, 1)), (producer, producer_args)], [4, 1], [240, 24])
        elif CONSUMERS == 3:
            gl.warp_specialize(
                [(run, (args, 0)), (run, (args, 1)), (run, (args, 2)), (producer, producer_args)],
                [4, 4, 1],
                [160, 160, 32],
            )
        else:
            gl.static_assert(CONSUMERS == 4)
            gl.warp_specialize(
                [(run, (args, 0)), (run, (args, 1)), (run, (args, 2)), (run, (args, 3)), (producer, producer_args)],
                [4, 4, 4, 1],
                [112, 112, 112, 32],
            )

    return start


@gluon.jit
def buffers_for(descriptor, STAGES: gl.constexpr):
    """Shared memory for STAGES of the descriptor's tiles."""
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def _pipeline(buffers, ARRIVALS: gl.constexpr, CONSUMERS: gl.constexpr):
    STAGES: gl.constexpr = buffers[0].shape[0]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=ARRIVALS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return Pipeline(buffers, full, empty)


@gluon.jit
def pipeline_for(descriptors, STAGES: gl.constexpr, CONSUMERS: gl.constexpr):
    """A stage is free again once CONSUMERS consumers have released it."""
    return _pipeline([buffers_for(descriptor, STAGES) for descriptor in descriptors], len(descriptors), CONSUMERS)


@gluon.constexpr_function
def _shared_layout(columns, dtype):
    return gl.NVMMASharedLayout.get_default_for([CONSUMER_ROWS.value, columns], dtype)


@gluon.jit
def pipeline_between(
    DTYPE: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr
):
    """One that consumers fill, with `hand_over`. A stage has a tile from each writer."""
    buffers = ()
    for _ in gl.static_range(WRITERS):
        buffers += (gl.allocate_shared_memory(DTYPE, [STAGES, CONSUMER_ROWS, COLUMNS], _shared_layout(COLUMNS, DTYPE)),)
    return _pipeline(buffers, WRITERS, READERS)


@gluon.jit
def pipeline_of_slabs(
    descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr, CONSUMERS: gl.constexpr
):
    """For `produce_slabs`. Its tiles are larger than the descriptor's."""
    buffers = gl.allocate_shared_memory(descriptor.dtype, [STAGES, 1, 1, ROWS, COLUMNS], descriptor.layout)
    return _pipeline([buffers], 1, CONSUMERS)


@gluon.jit
def _stage_and_phase(pipe, step):
    step = step.to(gl.uint32)
    return (step % pipe.full.shape[0]).to(gl.int32), (step // pipe.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def stage_of(pipe, step):
    return _stage_and_phase(pipe, step)[0]


@gluon.jit
def _matrix(tile):
    if len(tile.shape) > 2:
        tile = tile.reshape([tile.shape[len(tile.shape) - 2], tile.shape[len(tile.shape) - 1]])
    return tile


@gluon.jit
def acquire(pipe, step):
    """For the producer: waits until the step's stage is free, and returns it."""
    stage, phase = _stage_and_phase(pipe, step)
    mbarrier.wait(pipe.empty.index(stage), phase ^ 1)
    return stage


@gluon.jit
def start_loads(pipe, stage, descriptors, coordinates):
    for i in gl.static_range(len(descriptors)):
        mbarrier.expect(pipe.full.index(stage), descriptors[i].block_type.nbytes)
        tma_load(descriptors[i], coordinates[i], pipe.full.index(stage), pipe.buffers[i].index(stage))


@gluon.jit
def produce(pipe, step, descriptors, coordinates):
    start_loads(pipe, acquire(pipe, step), descriptors, coordinates)


@gluon.jit
def produce_slabs(pipe, step, descriptor, places):
    """Fills a tile from the top down, with the rows at each of these coordinates, which lack their column.

    Shared memory holds a tile as strips of 64 columns, and its swizzle repeats every 8 rows. So each slab of a strip is
    laid out as a tile of its own.
    """
    SLAB: gl.constexpr = descriptor.block_type.shape
    STRIPS: gl.constexpr = pipe.buffers[0].shape[-1] // SLAB[-1]
    COUNT: gl.constexpr = pipe.full.shape[0] * STRIPS * len(places)
    stage = acquire(pipe, step)
    slabs = reinterpret(pipe.buffers[0], descriptor.dtype, [COUNT] + SLAB, descriptor.layout)
    mbarrier.expect(pipe.full.index(stage), descriptor.block_type.nbytes * STRIPS * len(places))
    for i in gl.static_range(len(places)):
        for strip in gl.static_range(STRIPS):
            slab = slabs.index((stage * STRIPS + strip) * len(places) + i)
            tma_load(descriptor, places[i] + (strip * SLAB[-1],), pipe.full.index(stage), slab)


@gluon.jit
def hand_over(pipe, step, tile, WRITER: gl.constexpr):
    stage = acquire(pipe, step)
    pipe.buffers[WRITER].index(stage).store(tile)
    hopper.fence_async_shared()
    partition_barrier()
    mbarrier.arrive(pipe.full.index(stage))


@gluon.jit
def wait_for(pipe, step, needed=True):
    """For a consumer: waits until the step's tiles have arrived, and returns them."""
    stage, phase = _stage_and_phase(pipe, step)
    mbarrier.wait(pipe.full.index(stage), phase, needed)
    return [_matrix(buffers.index(stage)) for buffers in pipe.buffers]


@gluon.jit
def held(pipe, step, iteration):
    """The tiles of a step that has arrived, for one iteration of a loop.

    `iteration` adds 0, but the compiler cannot tell. It would otherwise work out a wgmma descriptor for each slice of
    each tile before the loop, and spill them.
    """
    return [_matrix(buffers.index(stage_of(pipe, step) + (iteration >> 30))) for buffers in pipe.buffers]


@gluon.jit
def release(pipe, step, needed=True):
    mbarrier.arrive(pipe.empty.index(stage_of(pipe, step)), pred=needed)


@gluon.jit
def keep_order(pipe, step):
    """A scheduling fence: waits again for a step that has already arrived.

    ptxas would hoist a later wait for the tensor cores above earlier arithmetic, and so undo their overlap. It moves
    nothing across this.
    """
    wait_for(pipe, step)


@gluon.jit
def skip(pipes, first, end):
    """Releases steps that only other consumers need."""
    for step in range(first, end):
        for i in gl.static_range(len(pipes)):
            wait_for(pipes[i], step)
            release(pipes[i], step)


@gluon.jit
def zero_rows_from(tile, first):
    """For keys past a length that only the GPU knows. They may hold NaN, which a weight of 0 would not cancel.

    Every consumer does this before it reads the tile, and all write the same values.
    """
    if first < tile.shape[0]:
        for start in gl.static_range(0, gl.constexpr(tile.shape[0]), 16):
            part, row = tile.slice(start, 16), start + gl.arange(0, 16, gl.SliceLayout(1, SIXTEEN_ROWS))
            part.store(gl.where(row[:, None] < first, part.load(SIXTEEN_ROWS), 0.0).to(tile.dtype))
        hopper.fence_async_shared()
        partition_barrier()


@gluon.jit
def zero_columns_from(tile, first):
    """As `zero_rows_from`, for a tile of four rows."""
    if first < tile.shape[1]:
        column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, FOUR_ROWS))
        tile.store(gl.where(column[None, :] < first, tile.load(FOUR_ROWS), 0.0))
        hopper.fence_async_shared()
        partition_barrier()


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([CONSUMER_ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def start_product(left, right):
    """Starts left @ right.T."""
    return hopper.warpgroup_mma(left, right.permute((1, 0)), zeros(right.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_left_operand(tile, right):
    """Rounds a tile to the dtype of `right`, in the layout for tile @ right."""
    return gl.convert_layout(tile.to(right.dtype), gl.DotOperandLayout(0, accumulator_layout(right.shape[1]), 2))


@gluon.jit
def packed(tile, DTYPE: gl.constexpr):
    """Rounds a tile, two values to an int32. LLVM would unpack and repack half values that a loop carries."""
    low, high = gl.split(tile.reshape([CONSUMER_ROWS, tile.shape[1] // 2, 2]))
    PACK: gl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $2;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(PACK, "=r,f,f", [high, low], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def unpacked(pairs, right):
    """From `packed` to a left operand."""
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).reshape([CONSUMER_ROWS, 2 * pairs.shape[1]])
    return as_left_operand(halves.to(right.dtype, bitcast=True), right)


@gluon.jit
def scaled_rows(tile, factors):
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def _halved(tiles):
    halves = ()
    for i in gl.static_range(len(tiles)):
        halves += gl.split(tiles[i].reshape([CONSUMER_ROWS, 2, tiles[i].shape[1] // 2]).permute(0, 2, 1))
    return halves


@gluon.jit
def _in_pieces(tile, WIDTH: gl.constexpr):
    """Cuts a tile into pieces of WIDTH columns, from left to right. No value leaves its register."""
    pieces = (tile,)
    for _ in gl.static_range(5):
        if pieces[0].shape[1] > WIDTH:
            pieces = _halved(pieces)
    return pieces


@gluon.jit
def reduced_in_threads(tile, HOW: gl.constexpr):
    """Reduces each row to THREAD_COLUMNS values, by "sum" or by "max". That takes no shuffle."""
    pieces = _in_pieces(tile, THREAD_COLUMNS)
    total = pieces[0]
    for i in gl.static_range(1, len(pieces)):
        total = total + pieces[i] if HOW == "sum" else gl.maximum(total, pieces[i])
    return gl.convert_layout(total, accumulator_layout(THREAD_COLUMNS))


@gluon.jit
def fill(buffer, tile):
    """Hands a tile to the TMA unit, once that has read what it was last given."""
    tma.store_wait(0)
    partition_barrier()
    _matrix(buffer).store(tile)
    hopper.fence_async_shared()
    partition_barrier()


@gluon.jit
def start_store(tile, buffer, descriptor, coordinates):
    """Stores through shared memory, without waiting. The TMA unit drops what lies outside the tensor.

    A tile that is wider than the buffer goes in pieces.
    """
    WIDTH: gl.constexpr = buffer.shape[len(buffer.shape) - 1]
    pieces = _in_pieces(tile.to(descriptor.dtype), WIDTH)
    for i in gl.static_range(len(pieces)):
        fill(buffer, pieces[i])
        tma_store(descriptor, coordinates[:-1] + (i * WIDTH,), buffer)
