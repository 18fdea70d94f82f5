import math

import pytest
import torch
from attention_helpers import DTYPES
from helpers import DEVICE, ON_GPU, randn
from varlen_helpers import integers

import kgen

FLOAT8 = torch.float8_e4m3fn
SLOTS = [33, -1, 0, 95, 47, -1, 48]
WRITTEN = [place for place, slot in enumerate(SLOTS) if slot >= 0]


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size, value_size", [(64, 64), (19, 24)])
def test_each_token_lands_in_its_slot_and_nothing_else_changes(size, value_size, dtype):
    key, value = randn(7, 5, size, dtype=dtype)[:, 1:4], randn(7, 3, value_size, dtype=dtype)
    caches = randn(2, 48, 3, size, dtype=dtype), randn(2, 3, 48, value_size, dtype=dtype).transpose(1, 2)
    wanted = [cache.flatten(0, 1).clone() for cache in caches]
    assert kgen.write_cache(key, value, *caches, integers(SLOTS, torch.int64)) is None
    for cache, flat, tokens in zip(caches, wanted, (key, value), strict=True):
        flat[[SLOTS[place] for place in WRITTEN]] = tokens[WRITTEN]
        assert torch.equal(cache.flatten(0, 1), flat)


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs float8")
@pytest.mark.parametrize("per_head", [False, True])
def test_float8_is_divided_and_saturates(per_head):
    key = randn(7, 2, 32, dtype=torch.bfloat16)
    key[0, 0, :3] = torch.tensor([1e6, -math.inf, 0])
    scale = torch.tensor([0.013, 0.3], device=DEVICE) if per_head else 0.013
    caches = torch.zeros(2, 6, 16, 2, 32, device=DEVICE).to(FLOAT8)
    kgen.write_cache(key, key, *caches, integers(SLOTS), k_scale=scale)
    for cache, divisor in zip(caches, (scale, 1.0), strict=True):
        wanted = (key.float() / torch.as_tensor(divisor, device=DEVICE).view(-1, 1)).clamp(-448, 448).to(FLOAT8)
        assert torch.equal(bits(cache).flatten(0, 1)[[SLOTS[place] for place in WRITTEN]], bits(wanted)[WRITTEN])
        assert cache[2, 1, 0, :3].float().tolist() == [448, -448, 0]


def test_a_compiled_step_reads_what_it_has_just_written(deterministic):
    def step(key, cache, slots):
        kgen.write_cache(key, 2 * key, cache[0], cache[1], slots)
        return cache.sum()

    key, cache = torch.ones(3, 1, 16, device=DEVICE), torch.zeros(2, 2, 16, 1, 16, device=DEVICE)
    assert torch.compile(step, backend="aot_eager", fullgraph=True)(key, cache, integers([3, -1, 20])) == 96
    assert cache.sum() == 96


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the process's use of the GPU")
@pytest.mark.parametrize("slot", [-2, 32])
def test_a_slot_outside_the_cache_fails_an_assertion(slot):
    key, cache = randn(1, 1, 16), randn(2, 16, 1, 16)
    with pytest.raises(Exception, match="slot_mapping names"):
        kgen.write_cache(key, key, cache, cache.clone(), integers([slot]))


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"slot_mapping": (2,)}, ValueError, r"slot_mapping must be \[tokens\] = \[3\]"),
        ({"slot_mapping": (3,)}, TypeError, "slot_mapping must be int32"),
        ({"key_cache": (2, 2, 16, 8)}, ValueError, "key_cache must be"),
        ({"value_cache": (3, 16, 2, 8)}, ValueError, "value_cache must be"),
        ({"k_scale": (3,)}, ValueError, "one for each of 2 key heads"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    shapes = {"key": (3, 2, 8), "value": (3, 2, 8), "key_cache": (2, 16, 2, 8), "value_cache": (2, 16, 2, 8)}
    tensors = {name: randn(*shape) for name, shape in (shapes | changes).items()}
    with pytest.raises(error, match=words):
        kgen.write_cache(**{"slot_mapping": integers([0, 1, 2])} | tensors)
