# Rendered from kgen/templates/pair_attention_hopper.py.jinja by `kgen generate`. Do not edit.
"""Pair attention over bfloat16 in Gluon, for Hopper. kgen.primitives.attention.hopper explains the roles.

Heads are small here, so a score costs more to fetch from L2 than to multiply. The teams therefore form a grid of
SHARERS by TALL: those with the same queries share each tile of the bias, and those with the same sharer share K and V.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import hopper, pairs, weights
from kgen.primitives.attention.hopper import TEAM_ROWS, fill, release, take
from kgen.primitives.tiles import untag

ONE_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _turns(sizes, SHARERS: gl.constexpr, TALL: gl.constexpr):
    count = pairs.block_count(untag(sizes.queries), sizes, TALL * TEAM_ROWS, SHARERS)
    return gl.cdiv(count - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _block(turn, sizes, SHARERS: gl.constexpr, TALL: gl.constexpr):
    number = turn * gl.num_programs(0) + gl.program_id(0)
    return pairs.block_of(number, untag(sizes.queries), sizes, TALL * TEAM_ROWS, SHARERS)


@gluon.jit
def _place(group, row):
    return group.batch[0], group.batch[1], group.kv_head, row, 0


@gluon.jit
def _load(own, k, v, bias, rings, marks, sizes, rules, SHARERS: gl.constexpr, TALL: gl.constexpr, KEYS: gl.constexpr):
    """The mask may have any strides, so this warp reads it itself, and leaves the teams its marks."""
    own_ring, key_ring = rings
    key, step = gl.arange(0, KEYS, ONE_WARP), 0
    for turn in range(_turns(sizes, SHARERS, TALL)):
        block = _block(turn, sizes, SHARERS, TALL)
        for team in gl.static_range(SHARERS * TALL):
            place = _place(pairs.group_of(block, team // TALL, sizes), block.start + team % TALL * TEAM_ROWS)
            fill(own_ring, turn * SHARERS * TALL + team, own, [place] * len(own))
        for start in range(0, untag(sizes.keys), KEYS):
            found, descriptors, places = (), (), ()
            for i in gl.static_range(SHARERS):
                group = pairs.group_of(block, i, sizes)
                found += (pairs.load_marks(group, start, key, sizes, rules, pairs.PADDED),)
                descriptors += (k, v)
                places += (_place(group, start), _place(group, start))
            for i in gl.static_range(0 if bias is None else TALL):
                descriptors += (bias,)
                places += ((block.entry, 0, block.head, block.start + i * TEAM_ROWS, start),)
            slot = hopper.claim(key_ring, step)
            for i in gl.static_range(SHARERS):
                marks.index(slot * SHARERS + i).store(found[i])
            hopper.team_barrier()
            hopper.request(key_ring, slot, descriptors, places)
            step += 1


@gluon.jit
def _attend(
    out, rooms, lse, lse_rest, rings, marks, sizes, rules,
    SHARERS: gl.constexpr, TALL: gl.constexpr, KEYS: gl.constexpr, TEAM: gl.constexpr,
):
    own_ring, key_ring = rings
    SHARER: gl.constexpr = TEAM // TALL
    row, step = hopper.down(KEYS), 0
    for turn in range(_turns(sizes, SHARERS, TALL)):
        own = turn * SHARERS * TALL + TEAM
        top, total = gl.full_like(row, weights.LOWEST, dtype=gl.float32), gl.zeros_like(row, dtype=gl.float32)
        own_tiles, weighted = take(own_ring, own), hopper.zeros(rooms.shape[5])
        for _ in range(0, untag(sizes.keys), KEYS):
            tiles = take(key_ring, step)
            scoring, v_tile = hopper.start_outer(own_tiles[0], tiles[2 * SHARER]), tiles[2 * SHARER + 1]
            bias = 0.0 if rules.bias is None else tiles[2 * SHARERS + TEAM % TALL].load(hopper.product_layout(KEYS))
            own_marks = marks.index(hopper.slot_of(key_ring, step) * SHARERS + SHARER)
            key_marks = own_marks.load(gl.SliceLayout(0, hopper.product_layout(KEYS)))[None, :]
            scores = pairs.scored(warpgroup_mma_wait(0, deps=[scoring]), bias, key_marks, rules)
            p, rescale, top, total = weights.fold(scores, top, total, rules)
            left = hopper.as_factor(p, v_tile)
            summing = warpgroup_mma(left, v_tile, hopper.scaled_rows(weighted, rescale), is_async=True)
            weighted, left = warpgroup_mma_wait(0, deps=[summing, left])
            hopper.team_barrier()
            release(key_ring, step)
            step += 1

        weighted = hopper.scaled_rows(weighted, weights.normaliser(total, rules))
        if len(own_tiles) > 1:
            weighted *= pairs.sigmoids(own_tiles[1].load(weighted.type.layout))[0]
        block = _block(turn, sizes, SHARERS, TALL)
        group, first = pairs.group_of(block, SHARER, sizes), block.start + TEAM % TALL * TEAM_ROWS
        hopper.send(weighted, rooms.index(TEAM), out, _place(group, first))
        release(own_ring, own)
        weights.store_lse(lse, lse_rest, pairs.queries_from(first, row, group, sizes), top, total, sizes, rules)
    tma.store_wait(0)


_start = hopper.crew(_load, _attend)


@gluon.jit
def pair_attention_hopper_bf16(
    q, k, v, bias, gate, out, lse, lse_rest, sizes, rules,
    SHARERS: gl.constexpr, TALL: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, AHEAD: gl.constexpr,
):
    """The loader runs up to STAGES tiles of keys, and AHEAD blocks of queries, before the teams."""
    TEAMS: gl.constexpr = SHARERS * TALL
    own = [q] if gate is None else [q, gate]
    streamed = [k, v] * SHARERS if bias is None else [k, v] * SHARERS + [bias] * TALL
    rings = hopper.ring_for(own, TEAMS * AHEAD, 1), hopper.ring_for(streamed, STAGES, TEAMS)
    marks = gl.allocate_shared_memory(gl.float32, [STAGES * SHARERS, KEYS], FLAT)
    _start(
        (own, k, v, bias, rings, marks, sizes, rules, SHARERS, TALL, KEYS),
        (out, hopper.room_for(out, TEAMS), lse, lse_rest, rings, marks, sizes, rules, SHARERS, TALL, KEYS),
        TEAMS,
    )
