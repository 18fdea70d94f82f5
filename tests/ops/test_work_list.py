"""The work list names each block once, the costliest first, and fits the room that the host leaves for it."""

import random

import pytest
import torch
from helpers import DEVICE
from varlen_helpers import packed

import kgen
from kgen.autotune.operators.wrapper import first_task
from kgen.ops.varlen_attention.work_lists import listed
from kgen.primitives.attention.listing import list_work
from kgen.runtime.buffer import Buffer
from kgen.runtime.call import Call

BLOCK = 64


def work_list(queries, keys, is_causal, **cutting):
    """Each item as (sequence, block, part, parts, first partial), and the places of the blocks that were cut."""
    args = packed(queries, keys, heads=1)
    task = first_task(kgen.varlen_attention, *args, is_causal=is_causal)
    tensors = dict(zip(task.args[3:5], args[3:5], strict=True))

    def real(value):
        if isinstance(value, Buffer) and value not in tensors:
            tensors[value] = torch.full(value.shape, -7, dtype=value.dtype, device=DEVICE)
        return tensors[value] if isinstance(value, Buffer) else value

    class Launched:
        def __getitem__(self, grid):
            return lambda *args, **options: Call.bind(list_work, grid, args, options).substitute(real).launch()

    (count, cuts, *_), *rows = tensors[listed(task.problem, Launched(), BLOCK, **cutting).work.ptr].tolist()
    assert count <= len(rows)
    return [(row[0], *row[6:10]) for row in rows[:count]], [row[10] for row in rows[:cuts]]


def ragged(seed):
    draws = random.Random(seed)
    return [draws.choice([0, 1, 64, 65, draws.randint(1, 3000)]) for _ in range(draws.randint(1, 12))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("of_keys", [False, True])
def test_blocks_are_sorted_by_their_work(of_keys, is_causal, seed):
    lengths = ragged(seed)
    items, cuts = work_list(lengths, lengths, is_causal, of_keys=of_keys)
    wanted = [(number, block) for number, length in enumerate(lengths) for block in range(-(-length // BLOCK))]
    wanted.sort(key=lambda pair: pair[1] * BLOCK * is_causal - lengths[pair[0]])
    assert [item[:2] for item in items] == wanted and not cuts


@pytest.mark.parametrize("keys", [[100, 60_000, 5, 300], [5000] * 7, [0, 1]], ids=str)
def test_no_item_has_much_more_than_its_share_of_the_keys(keys):
    items, cuts = work_list([1] * len(keys), keys, True, wanted=20)
    assert sorted(item[:3] for item in items) == sorted(
        {(n, 0, part) for n, _, _, parts, _ in items for part in range(parts)}
    )
    assert {item[0] for item in items} == set(range(len(keys)))
    assert max(keys[number] / parts for number, _, _, parts, _ in items) <= max(256, sum(keys) / (21 - len(keys)) + 1)
    assert len(items) <= 20
    partials = sorted(first + part for _, _, part, parts, first in items if parts > 1)
    assert partials == [*range(len(partials))] and len(partials) <= 2 * 20
    assert sorted(cuts) == [place for place, item in enumerate(items) if item[2] == 0 and item[3] > 1]
