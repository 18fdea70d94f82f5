# Rendered from kgen/templates/attention_backward_hopper.py.jinja by `kgen generate`. Do not edit.
"""Attention's gradients over bfloat16 in Gluon, for Hopper. The maths is that of attention_backward.

Each product is started as soon as its factors exist, and awaited only when its result is needed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import blocks, heads, hopper, weights
from kgen.primitives.attention.band import keys_seen
from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.hopper import TEAM_ROWS, fill, release, take
from kgen.primitives.attention.scores import capped, load_mask, masked, through_cap
from kgen.primitives.tiles import untag


@gluon.jit
def _load_for_dq(q, k, v, dout, rings, section, sizes, rules, TEAMS: gl.constexpr, KEYS: gl.constexpr):
    own_ring, key_ring = rings
    step = 0
    for turn in range(blocks.query_turns(sizes, TEAMS)):
        block = blocks.query_block(turn, section, sizes, rules, TEAMS, KEYS)
        for team in gl.static_range(TEAMS):
            fill(own_ring, turn * TEAMS + team, [q, dout], [blocks.team_queries(block, team, sizes)] * 2)
        for tile in range(block.tiles):
            fill(key_ring, step + tile, [k, v], [blocks.of_keys(block.group, block.first + tile * KEYS)] * 2)
        step += block.tiles


@gluon.jit
def _sum_dq(
    dq, rooms, terms, rings, section, sizes, rules,
    TEAMS: gl.constexpr, KEYS: gl.constexpr, TEAM: gl.constexpr,
):
    own_ring, key_ring = rings
    step = 0
    for turn in range(blocks.query_turns(sizes, TEAMS)):
        block, own = blocks.query_block(turn, section, sizes, rules, TEAMS, KEYS), turn * TEAMS + TEAM
        rows = blocks.team_rows(block, TEAM, hopper.down(KEYS)[:, None], sizes)
        top, delta, rest = weights.load_terms(terms, rows, sizes)
        q, dout = take(own_ring, own)
        dq_tile = hopper.zeros(q.shape[1])
        for tile in range(block.tiles):
            start = block.first + tile * KEYS
            key = start + hopper.across(KEYS)[None, :]
            k_tile, v_tile = blocks.take_keys(key_ring, step + tile, start, block.band, rules)
            scoring, dp = hopper.start_outer(q, k_tile), hopper.start_outer(dout, v_tile)
            mask = load_mask(rows, key, sizes, rules)
            scores = capped(warpgroup_mma_wait(1, deps=[scoring]), rules)
            p = weights.rebuilt(masked(scores, mask, rows, key, start, block.band, rules), top, rest, rules)
            p = through_cap(p, scores, rules)
            hopper.keep_order(key_ring, step + tile)
            ds = weights.score_gradient(p, warpgroup_mma_wait(0, deps=[dp]), delta, rows, key, rules)
            ds = hopper.as_factor(ds, k_tile)
            dq_tile, ds = warpgroup_mma_wait(0, deps=[warpgroup_mma(ds, k_tile, dq_tile, is_async=True), ds])
            release(key_ring, step + tile)
        release(own_ring, own)
        hopper.send(dq_tile * rules.scale, rooms.index(TEAM), dq, blocks.team_queries(block, TEAM, sizes))
        step += block.tiles
    tma.store_wait(0)


_start_dq = hopper.crew(_load_for_dq, _sum_dq)


@gluon.jit(do_not_specialize=["section"])
def attention_dq_hopper_bf16(
    q, k, v, dout, terms, dq, section, sizes, rules,
    TEAMS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, AHEAD: gl.constexpr,
):
    """A block is 64 queries for each team."""
    rings = hopper.ring_for([q, dout], TEAMS * AHEAD, 1), hopper.ring_for([k, v], STAGES, TEAMS)
    _start_dq(
        (q, k, v, dout, rings, section, sizes, rules, TEAMS, KEYS),
        (dq, hopper.room_for(dq, TEAMS), terms, rings, section, sizes, rules, TEAMS, KEYS),
        TEAMS,
    )


@gluon.jit
def _load_for_dkv(q, k, v, dout, terms, rings, section, sizes, rules, TEAMS: gl.constexpr, ROWS: gl.constexpr):
    own_ring, query_ring = rings
    step = 0
    for turn in range(blocks.key_turns(sizes, TEAMS)):
        block = blocks.key_block(turn, section, sizes, rules, TEAMS, ROWS)
        for team in gl.static_range(TEAMS):
            own = blocks.of_keys(block.group, block.start + team * TEAM_ROWS)
            fill(own_ring, turn * TEAMS + team, [k, v], [own, own])
        for visit in range(block.tiles * sizes.GROUP):
            member, start = _visited(block, visit, sizes, ROWS)
            place = blocks.of_queries(block.group, member, start, sizes)
            head = block.group.number * sizes.GROUP + member
            fill(query_ring, step + visit, [q, dout, terms], [place, place, (head, 0, 0, start)])
        step += block.tiles * sizes.GROUP


@gluon.jit
def _visited(block, visit, sizes, ROWS: gl.constexpr):
    """The head and first query of a tile. Causal blocks all end at the last query: from there, they share L2."""
    return visit % sizes.GROUP, block.first + (block.tiles - 1 - visit // sizes.GROUP) * ROWS


@gluon.jit
def _term(tile, TERM: gl.constexpr):
    return tile.slice(TERM, 1).load(hopper.product_layout(tile.shape[1]))


@gluon.jit
def _sum_dkv(
    dk, dv, dk_rooms, dv_rooms, rings, section, sizes, rules,
    TEAMS: gl.constexpr, ROWS: gl.constexpr, TEAM: gl.constexpr,
):
    own_ring, query_ring = rings
    step = 0
    for turn in range(blocks.key_turns(sizes, TEAMS)):
        block, own = blocks.key_block(turn, section, sizes, rules, TEAMS, ROWS), turn * TEAMS + TEAM
        first_key = block.start + TEAM * TEAM_ROWS
        key = first_key + hopper.down(ROWS)[:, None]
        k, v = take(own_ring, own)
        dk_tile, dv_tile = hopper.zeros(k.shape[1]), hopper.zeros(v.shape[1])
        for visit in range(block.tiles * sizes.GROUP):
            member, start = _visited(block, visit, sizes, ROWS)
            rows = heads.rows_of(block.group, member, start + hopper.across(ROWS)[None, :], start, start + ROWS, sizes)
            q_tile, dout_tile, terms = take(query_ring, step + visit)
            scoring, dp = hopper.start_outer(k, q_tile), hopper.start_outer(v, dout_tile)
            mask = load_mask(rows, key, sizes, rules)
            top, rest = _term(terms, weights.TOP), _term(terms, weights.REST)
            scores = capped(warpgroup_mma_wait(1, deps=[scoring]), rules)
            p = weights.rebuilt(masked(scores, mask, rows, key, first_key, block.band, rules), top, rest, rules)
            kept = hopper.as_factor(dropped(p, rows, key, rules), dout_tile)
            p = through_cap(p, scores, rules)
            summing_dv = warpgroup_mma(kept, dout_tile, dv_tile, is_async=True)
            delta = _term(terms, weights.DELTA)
            ds = weights.score_gradient(p, warpgroup_mma_wait(1, deps=[dp]), delta, rows, key, rules)
            ds = hopper.as_factor(ds, q_tile)
            summing_dk = warpgroup_mma(ds, q_tile, dk_tile, is_async=True)
            dv_tile, dk_tile, kept, ds = warpgroup_mma_wait(0, deps=[summing_dv, summing_dk, kept, ds])
            release(query_ring, step + visit)
        release(own_ring, own)
        # A key that no query sees may hold NaN, and then so does its row here.
        first_seen, end_seen = keys_seen(block.band, 0, untag(sizes.queries), rules)
        dk_key = first_key + hopper.down(dk_tile.shape[1])[:, None]
        dk_tile = gl.where((dk_key >= first_seen) & (dk_key < end_seen), dk_tile * rules.scale, 0.0)
        hopper.send(dk_tile, dk_rooms.index(TEAM), dk, blocks.of_keys(block.group, first_key))
        hopper.send(boosted(dv_tile, rules), dv_rooms.index(TEAM), dv, blocks.of_keys(block.group, first_key))
        step += block.tiles * sizes.GROUP
    tma.store_wait(0)


_start_dkv = hopper.crew(_load_for_dkv, _sum_dkv)


@gluon.jit(do_not_specialize=["section"])
def attention_dkv_hopper_bf16(
    q, k, v, dout, terms, dk, dv, section, sizes, rules,
    TEAMS: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr, AHEAD: gl.constexpr,
):
    """A block is 64 keys for each team. Tiles are transposed, so that p and ds are left factors."""
    rings = hopper.ring_for([k, v], TEAMS * AHEAD, 1), hopper.ring_for([q, dout, terms], STAGES, TEAMS)
    dk_rooms, dv_rooms = hopper.room_for(dk, TEAMS), hopper.room_for(dv, TEAMS)
    _start_dkv(
        (q, k, v, dout, terms, rings, section, sizes, rules, TEAMS, ROWS),
        (dk, dv, dk_rooms, dv_rooms, rings, section, sizes, rules, TEAMS, ROWS),
        TEAMS,
    )
