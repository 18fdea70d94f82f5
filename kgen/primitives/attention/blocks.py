"""The blocks of queries or keys that a Hopper program takes in turn. TMA coordinates are [batch, head, row, column]."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kgen.primitives.attention import heads, hopper, rota
from kgen.primitives.attention.band import band_of, keys_seen, queries_seeing
from kgen.primitives.attention.hopper import TEAM_ROWS
from kgen.primitives.tiles import untag


class Block(NamedTuple):
    group: Any
    member: Any
    """Which head of the group a block of queries is in."""
    start: Any
    band: Any
    first: Any
    tiles: Any
    """The block meets so many tiles of the other side, from row `first`."""


@gluon.jit
def query_turns(sizes, TEAMS: gl.constexpr):
    return rota.turns(untag(sizes.groups) * sizes.GROUP, gl.cdiv(untag(sizes.queries), TEAMS * TEAM_ROWS))


@gluon.jit
def query_block(turn, section, sizes, rules, TEAMS: gl.constexpr, KEYS: gl.constexpr):
    """Its tiles start at the very first key seen, so none before that is read. There is always one, if only masked."""
    count = gl.cdiv(untag(sizes.queries), TEAMS * TEAM_ROWS)
    head, rank = rota.dealt(turn, untag(sizes.groups) * sizes.GROUP, count, section)
    group, start = heads.group_of(head // sizes.GROUP, sizes), (count - 1 - rank) * (TEAMS * TEAM_ROWS)
    band = band_of(group, sizes, rules)
    first, end = keys_seen(band, start, gl.minimum(start + TEAMS * TEAM_ROWS, untag(sizes.queries)), rules)
    return Block(group, head % sizes.GROUP, start, band, first, gl.maximum(gl.cdiv(end - first, KEYS), 1))


@gluon.jit
def key_turns(sizes, TEAMS: gl.constexpr):
    return rota.turns(untag(sizes.groups), gl.cdiv(untag(sizes.keys), TEAMS * TEAM_ROWS))


@gluon.jit
def key_block(turn, section, sizes, rules, TEAMS: gl.constexpr, ROWS: gl.constexpr):
    number, rank = rota.dealt(turn, untag(sizes.groups), gl.cdiv(untag(sizes.keys), TEAMS * TEAM_ROWS), section)
    group, start = heads.group_of(number, sizes), rank * (TEAMS * TEAM_ROWS)
    band = band_of(group, sizes, rules)
    first, end = queries_seeing(band, start, start + TEAMS * TEAM_ROWS, sizes, rules)
    return Block(group, 0, start, band, first // ROWS * ROWS, gl.cdiv(end, ROWS) - first // ROWS)


@gluon.jit
def of_queries(group, member, query, sizes):
    return group.batch[0], group.kv_head * sizes.GROUP + member, query, 0


@gluon.jit
def of_keys(group, key):
    return group.batch[0], group.kv_head, key, 0


@gluon.jit
def team_queries(block, TEAM: gl.constexpr, sizes):
    return of_queries(block.group, block.member, block.start + TEAM * TEAM_ROWS, sizes)


@gluon.jit
def team_rows(block, TEAM: gl.constexpr, row, sizes):
    start = block.start + TEAM * TEAM_ROWS
    return heads.rows_of(block.group, block.member, start + row, start, start + TEAM_ROWS, sizes)


@gluon.jit
def team_tiles(block, rows, rules, TEAMS: gl.constexpr, KEYS: gl.constexpr):
    """The first and the last of the block's tiles that a team needs. Only in a tall block can it spare any."""
    first_tile, last_tile = 0, block.tiles - 1
    if TEAMS * TEAM_ROWS > KEYS:
        first, end = keys_seen(block.band, rows.first, rows.end, rules)
        end = gl.where(rows.first < rows.end, end, 0)  # a team past the last query
        first_tile = gl.minimum((first - block.first) // KEYS, last_tile)
        last_tile = gl.maximum(gl.minimum(gl.cdiv(end - block.first, KEYS) - 1, last_tile), first_tile)
    return first_tile, last_tile


@gluon.jit
def take_keys(ring, step, start, band, rules):
    """Tiles of K or V, with zeros past the batch entry's length."""
    tiles = hopper.take(ring, step)
    if rules.lengths is not None:
        for i in gl.static_range(len(tiles)):
            hopper.zero_rows_from(tiles[i], band.length - start)
    return tiles
