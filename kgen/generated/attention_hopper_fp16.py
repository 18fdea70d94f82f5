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
from kgen.primitives.attention.scores import capped, masked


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
def _fold(products, top, total, rows, block, tile, sizes, rules):
    start = block.first + tile * products.shape[1]
    key = start + hopper.across(products.shape[1])[None, :]
    scores = masked(capped(products, rules), rows, key, start, block.band, sizes, rules)
    p, rescale, top, total = weights.fold(scores, top, total, rules)
    return dropped(p, rows, key, rules), rescale, top, total


@gluon.jit
def _attend(
    out, rooms, lse, lse_rest, rings, section, sizes, rules,
    TEAMS: gl.constexpr, KEYS: gl.constexpr, HOLD: gl.constexpr, OVERLAP: gl.constexpr, TEAM: gl.constexpr,
):
    q_ring, k_ring, v_ring = rings
    row, step = hopper.down(KEYS), 0
    for turn in range(blocks.query_turns(sizes, TEAMS)):
        block = blocks.query_block(turn, section, sizes, rules, TEAMS, KEYS)
        rows, last = blocks.team_rows(block, TEAM, row[:, None], sizes), block.tiles - 1
        top = gl.full_like(row, weights.LOWEST, dtype=gl.float32)
        q = hopper.take_factors(q_ring, turn * TEAMS + TEAM, KEYS, HOLD)[0]
        products = warpgroup_mma_wait(0, deps=[hopper.start_outer(q, take(k_ring, step)[0])])
        release(k_ring, step)
        first_p, _, top, total = _fold(products, top, gl.zeros_like(top), rows, block, 0, sizes, rules)
        p, weighted = hopper.as_factor(first_p, rooms), hopper.zeros(rooms.shape[4])

        # The tensor cores work on one tile's p @ V while the next tile's scores become weights.
        for tile in range(last):
            k_tile, v_tile = take(k_ring, step + tile + 1)[0], take(v_ring, step + tile)[0]
            scoring = hopper.start_outer(q, k_tile)
            weighing = warpgroup_mma(p, v_tile, weighted, is_async=True)
            products = warpgroup_mma_wait(1, deps=[scoring])
            release(k_ring, step + tile + 1)
            next_p, rescale, top, total = _fold(products, top, total, rows, block, tile + 1, sizes, rules)
            if OVERLAP:
                take(v_ring, step + tile)  # passes at once, but ptxas cannot hoist the wait below across it
            weighted, p = warpgroup_mma_wait(0, deps=[weighing, p])
            release(v_ring, step + tile)
            p, weighted = hopper.as_factor(next_p, v_tile), hopper.scaled_rows(weighted, rescale)

        hopper.release_factors(q_ring, turn * TEAMS + TEAM, HOLD)
        v_tile = blocks.take_keys(v_ring, step + last, block, last, rules)[0]
        weighing = warpgroup_mma(p, v_tile, weighted, is_async=True)
        factor = weights.finish(lse, lse_rest, blocks.team_rows(block, TEAM, row, sizes), top, total, sizes, rules)
        weighted, p = warpgroup_mma_wait(0, deps=[weighing, p])
        release(v_ring, step + last)
        hopper.send(hopper.scaled_rows(weighted, factor), rooms.index(TEAM), out, blocks.team_queries(block, TEAM, sizes))
        step += block.tiles
    tma.store_wait(0)


_start = hopper.crew(_load, _attend)


@gluon.jit(do_not_specialize=["section"])
def attention_hopper_fp16(
    q, k, v, out, lse, lse_rest, section, sizes, rules,
    TEAMS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, AHEAD: gl.constexpr, HOLD: gl.constexpr, OVERLAP: gl.constexpr,
):
    rings = hopper.ring_for([q], TEAMS * AHEAD, 1), hopper.ring_for([k], STAGES, TEAMS), hopper.ring_for([v], STAGES, TEAMS)
    _start(
        (q, k, v, rings, section, sizes, rules, TEAMS, KEYS),
        (out, hopper.room_for(out, TEAMS), lse, lse_rest, rings, section, sizes, rules, TEAMS, KEYS, HOLD, OVERLAP),
        TEAMS,
    )
