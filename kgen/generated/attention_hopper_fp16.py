# Rendered from kgen/templates/attention_hopper.py.jinja by `kgen generate`. Do not edit.
"""Attention over float16 in Gluon, for Hopper. kgen.primitives.attention.hopper explains the roles.

A block is 64 queries for each team, and the teams share every tile of K and V.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import blocks, hopper, weights
from kgen.primitives.attention.dropout import dropped
from kgen.primitives.attention.hopper import fill, release, take
from kgen.primitives.attention.scores import capped, load_mask, masked


@gluon.jit
def _load(q, k, v, rings, section, sizes, rules, TEAMS: gl.constexpr, KEYS: gl.constexpr):
    q_ring, k_ring, v_ring = rings
    step = 0
    for turn in range(blocks.query_turns(sizes, TEAMS)):
        block = blocks.query_block(turn, section, sizes, rules, TEAMS, KEYS)
        for team in gl.static_range(TEAMS):
            fill(q_ring, turn * TEAMS + team, [q], [blocks.team_queries(block, team, sizes)])
        for tile in range(block.tiles):
            fill(k_ring, step + tile, [k], [blocks.of_keys(block.group, block.first + tile * KEYS)])
            fill(v_ring, step + tile, [v], [blocks.of_keys(block.group, block.first + tile * KEYS)])
        step += block.tiles


@gluon.jit
def _weigh(scoring, STARTED_SINCE: gl.constexpr, k_ring, step, start, top, total, rows, band, sizes, rules):
    """Makes weights of the products under way, which are with the tile of keys at `start`."""
    key = start + hopper.across(k_ring.tiles[0].shape[3])[None, :]
    mask = load_mask(rows, key, sizes, rules)
    products = warpgroup_mma_wait(STARTED_SINCE, deps=[scoring])
    release(k_ring, step)
    scores = masked(capped(products, rules), mask, rows, key, start, band, rules)
    p, rescale, top, total = weights.fold(scores, top, total, rules)
    return dropped(p, rows, key, rules), rescale, top, total


@gluon.jit
def _attend(
    out, rooms, lse, lse_rest, rings, section, sizes, rules,
    TEAMS: gl.constexpr, KEYS: gl.constexpr, OVERLAP: gl.constexpr, TEAM: gl.constexpr,
):
    q_ring, k_ring, v_ring = rings
    row, step = hopper.down(KEYS), 0
    for turn in range(blocks.query_turns(sizes, TEAMS)):
        block, own = blocks.query_block(turn, section, sizes, rules, TEAMS, KEYS), turn * TEAMS + TEAM
        rows, band = blocks.team_rows(block, TEAM, row[:, None], sizes), block.band
        first, last = blocks.team_tiles(block, rows, rules, TEAMS, KEYS)
        hopper.pass_over([k_ring, v_ring], step, step + first)

        top, total = gl.full_like(row, weights.LOWEST, dtype=gl.float32), gl.zeros_like(row, dtype=gl.float32)
        q, start = take(q_ring, own)[0], block.first + first * KEYS
        scoring = hopper.start_outer(q, take(k_ring, step + first)[0])
        p, rescale, top, total = _weigh(scoring, 0, k_ring, step + first, start, top, total, rows, band, sizes, rules)
        pairs, weighted = hopper.paired(p, out.dtype), hopper.zeros(rooms.shape[4])

        # The tensor cores work on one tile's p @ V while the next tile's scores become weights.
        for now in range(step + first, step + last):
            k_tile, v_tile = take(k_ring, now + 1)[0], take(v_ring, now)[0]
            left = hopper.unpaired(pairs, v_tile)
            scoring = hopper.start_outer(q, k_tile)
            summing = warpgroup_mma(left, v_tile, weighted, is_async=True)
            start += KEYS
            p, rescale, top, total = _weigh(scoring, 1, k_ring, now + 1, start, top, total, rows, band, sizes, rules)
            if OVERLAP:
                hopper.keep_order(v_ring, now)
            weighted, left = warpgroup_mma_wait(0, deps=[summing, left])
            release(v_ring, now)
            pairs, weighted = hopper.paired(p, out.dtype), hopper.scaled_rows(weighted, rescale)

        v_tile = blocks.take_keys(v_ring, step + last, start, band, rules)[0]
        left = hopper.unpaired(pairs, v_tile)
        summing = warpgroup_mma(left, v_tile, weighted, is_async=True)
        release(q_ring, own)
        weighted, left = warpgroup_mma_wait(0, deps=[summing, left])
        release(v_ring, step + last)

        weighted = hopper.scaled_rows(weighted, weights.normaliser(total, rules))
        hopper.send(weighted, rooms.index(TEAM), out, blocks.team_queries(block, TEAM, sizes))
        weights.store_lse(lse, lse_rest, blocks.team_rows(block, TEAM, row, sizes), top, total, sizes, rules)
        hopper.pass_over([k_ring, v_ring], step + last + 1, step + block.tiles)
        step += block.tiles
    tma.store_wait(0)


_start = hopper.crew(_load, _attend)


@gluon.jit(do_not_specialize=["section"])
def attention_hopper_fp16(
    q, k, v, out, lse, lse_rest, section, sizes, rules,
    TEAMS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, AHEAD: gl.constexpr, OVERLAP: gl.constexpr,
):
    """The loader runs up to STAGES tiles of keys, and AHEAD blocks of queries, before the teams."""
    q_ring, rooms = hopper.ring_for([q], TEAMS * AHEAD, 1), hopper.room_for(out, TEAMS)
    rings = q_ring, hopper.ring_for([k], STAGES, TEAMS), hopper.ring_for([v], STAGES, TEAMS)
    _start(
        (q, k, v, rings, section, sizes, rules, TEAMS, KEYS),
        (out, rooms, lse, lse_rest, rings, section, sizes, rules, TEAMS, KEYS, OVERLAP),
        TEAMS,
    )
