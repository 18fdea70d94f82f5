"""The launch cache, which the interpreter skips."""

import os
import sqlite3
import threading

import torch
import triton
import triton.language as tl
from kernels import BLOCKS, accumulate, by_blocks
from triton import Config

from kgen.autotune import autotune, heuristics, libentry, signature
from kgen.autotune.call import Call
from kgen.autotune.operator import task_for
from kgen.ops.softmax.operators import SOFTMAX


def test_each_specialisation_gets_its_own_binary(launches):
    kernel, memory = libentry()(accumulate), torch.zeros(65)
    aligned, shifted = memory[:64], memory[1:]
    calls = [(aligned, n, {}) for n in (1, 16, 17, 2**31)] + [(shifted, 16, {})]
    calls += [(aligned, 16, extra) for extra in ({"num_warps": 8}, {"num_warps": 2}, {"EXTRA": 1}, {"EXTRA": 1.0})]
    for x, n, extra in calls * 2:
        kernel[(1,)](x, x, n, 64, **extra)
    functions = [launch.function for launch in launches]
    assert len(set(functions)) == len(calls) and functions[: len(calls)] == functions[len(calls) :]


def test_a_hit_launches_what_triton_would_without_asking_it(launches, monkeypatch):
    kernel = libentry()(autotune(BLOCKS[:1], ["n"])(heuristics({"factor": lambda args: 2.5})(accumulate)))
    first, second = torch.zeros(100), torch.zeros(100)
    kernel[by_blocks](first, n=100, out=first)
    monkeypatch.setattr(type(accumulate), "run", None)
    kernel[by_blocks](second, n=100, out=first)
    miss, hit = launches
    assert (hit.grid, hit.function, hit.values[2:]) == (miss.grid, miss.function, (100, 32, 2.5, 0))
    assert hit.values[0] is second and hit.values[1] is first


def test_100000_floats_take_bounded_memory(launches):
    kernel, x = libentry()(accumulate), torch.zeros(64)
    for step in range(100_000):
        kernel[(1,)](x, x, 64, 64, step / 7)
        assert launches.pop().values[4] == step / 7
    assert len(kernel._replays) <= signature.MAX_SIGNATURES


def test_only_the_last_launch_of_a_first_call_is_on_the_callers_tensors(launches):
    x = torch.zeros(100)
    libentry()(autotune(BLOCKS, ["n"])(accumulate))[by_blocks](x, x, 100)
    assert [launch.values[1].data_ptr() == x.data_ptr() for launch in launches] == [False] * 4 + [True]


@triton.jit
def square(x, BLOCK: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    a = tl.load(x + at)
    tl.store(x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.dot(a, tl.trans(a)))


def test_a_config_that_needs_too_much_shared_memory_is_skipped(store, launches):
    kernel = autotune([Config({"BLOCK": 2048}, num_warps=8), Config({"BLOCK": 64})], [])(square)
    kernel[(1,)](torch.zeros(8, dtype=torch.float16))
    won, failed = store.trials(store.get(1))
    assert (won.status, launches[-1].values[1]) == ("won", 64) and "shared memory" in failed.note


def test_a_config_that_did_not_fit_is_skipped_the_second_time_too(launches, deterministic):
    kernel = autotune([Config({"BLOCK": 2048}, num_warps=8), Config({"BLOCK": 64})], [])(square)
    for size in (8, 9):
        kernel[(1,)](torch.zeros(size, dtype=torch.float16))
    assert [launch.values[1] for launch in launches] == [64, 64]


def test_candidates_compile_side_by_side(monkeypatch, store):
    both, compile_call = threading.Barrier(2, timeout=30), Call.compile
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})

    def meet_then_compile(call):
        if threading.current_thread() is not threading.main_thread():
            both.wait()
        return compile_call(call)

    monkeypatch.setattr(Call, "compile", meet_then_compile)
    autotune(BLOCKS, ["n"])(accumulate)[by_blocks](torch.zeros(9), torch.zeros(9), 9)
    assert not both.broken


def test_a_stored_winner_that_no_longer_compiles_is_tuned_again(store, contests, launches):
    def call():
        autotune([*BLOCKS, Config({"BLOCK": 128})], ["n"])(accumulate)[by_blocks](torch.zeros(9), torch.zeros(9), 9)

    call()
    with sqlite3.connect(store.path) as db:
        db.execute("""UPDATE records SET config = '{"BLOCK": 128, "num_warps": 4}'""")
    call()
    assert len(contests) == 2 and launches[-1].values[3] in (32, 64) and "128" not in store.get(2).config


def test_100_lengths_compile_as_their_buckets_do(launches):
    buckets = set()
    for n in range(200, 300):
        args = (torch.empty(70 + n % 50, n), -1, None, None, None)
        task = task_for(SOFTMAX, args)
        y = task.plan(task.candidates[0])(args)
        buckets.add(task.bucket)
        leading = [value[0] if isinstance(value, tuple) else value for value in launches[-1].values]
        assert leading[0] == args[0].data_ptr() and y.data_ptr() in leading
    assert len({launch.function for launch in launches}) == len(buckets) == 4
