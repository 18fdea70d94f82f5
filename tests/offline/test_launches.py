"""The launch cache, which the interpreter skips."""

import gc
import os
import sqlite3
import threading

import pytest
import torch
import triton
import triton.language as tl
from built_ins import SOFTMAX
from small_kernels import BLOCKS, SHAPING, accumulate, add_one, add_one_on_device, by_blocks
from triton import Config
from triton.tools.tensor_descriptor import TensorDescriptor

from kgen.autotune import autotune, heuristics, libentry
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Call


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
    assert len(kernel._replays) <= BoundedCache.MOST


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
        task = SOFTMAX.task(args)
        y = task.plan(task.candidates[0])(args)
        buckets.add(task.bucket)
        leading = [value[0] if isinstance(value, tuple) else value for value in launches[-1].values]
        assert leading[0] is args[0] and any(value is y for value in leading)
    assert len({launch.function for launch in launches}) == len(buckets) == 4


def test_each_config_is_compiled_for_the_descriptors_that_its_hook_shapes(launches, store):
    kernel, x = libentry()(autotune(SHAPING, ["n"])(add_one)), torch.zeros(100, 16)
    for _ in range(2):
        kernel[by_blocks](TensorDescriptor.from_tensor(x, [1, 1]), TensorDescriptor.from_tensor(x, [1, 1]), 100)
    assert {launch.values[3] for launch in launches} == {32, 64} and len(kernel._replays) == 1
    for launch in launches:
        assert launch.values[0].block_shape == launch.values[1].block_shape == [launch.values[3], 16]
    assert [launch.values[1].base is x for launch in launches] == [False] * 4 + [True] * 2


def test_descriptors_made_on_the_device_compile(launches):
    kernel, x = libentry()(autotune(BLOCKS, ["n"])(add_one_on_device)), torch.zeros(100, 16)
    assert all(kernel[by_blocks](x, x, 100).metadata.global_scratch_size for _ in range(2))


@pytest.mark.parametrize("inside", [True, False], ids=["inner heuristics", "outer heuristics"])
def test_after_tuning_no_length_in_the_bucket_compiles(inside, launches, monkeypatch):
    tuned = autotune(BLOCKS, ["n"], bucket={"n": lambda n: n <= 256})
    even = heuristics({"EXTRA": lambda args: int(args["n"] % args.get("BLOCK", 64) == 0)})
    fresh = triton.jit(accumulate.fn)
    kernel, x = libentry()(tuned(even(fresh)) if inside else even(tuned(fresh))), torch.zeros(256)
    kernel[by_blocks](x, x, 200)
    monkeypatch.setattr(fresh, "compile", None)
    launches.clear()
    for n in range(1, 257):
        kernel[by_blocks](x, x, n)
    assert len({launch.function for launch in launches}) == 4


def test_warmup_compiles_every_config_from_dtypes(launches):
    binaries = autotune(BLOCKS, ["n"])(accumulate).warmup(torch.float16, torch.float16, 9, grid=(1,))
    assert len({binary.hash for binary in binaries}) == 2 and not launches


@pytest.fixture
def dynamo(monkeypatch):
    """It only looks for Triton's classes where there is a GPU."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    torch.compiler.reset()


TUNE, FACTOR = autotune(BLOCKS, ["n"]), heuristics({"factor": lambda args: args["n"] / 50})
KEEP_ONE = {"early_config_prune": lambda configs, args, **_: configs[:1]}


@pytest.mark.parametrize("entry", [libentry(), lambda kernel: kernel], ids=["libentry", "bare"])
@pytest.mark.parametrize(
    "inner, factor",
    [
        (TUNE(accumulate), 1),
        (TUNE(FACTOR(accumulate)), 2),
        (FACTOR(TUNE(accumulate)), 2),
        (autotune(BLOCKS, ["n"], KEEP_ONE)(accumulate), 1),
        (heuristics({"BLOCK": lambda args: 64})(FACTOR(accumulate)), 2),
    ],
    ids=["autotune", "inner heuristics", "outer heuristics", "pruned", "heuristics"],
)
def test_dynamo_traces_it_whole(entry, inner, factor, dynamo, launches, monkeypatch):
    # Dynamo rebuilds some kernels under Triton's own Autotuner.
    monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", staticmethod(lambda run, quantiles: [1.0]))
    kernel, graphs, x = entry(inner), [], torch.zeros(100)

    def function(x):
        kernel[by_blocks](x, x, 100)

    torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)(x)
    assert "triton_kernel_wrapper_mutation" in graphs[0].code
    assert launches[-1].values[0] is x and launches[-1].values[4] == factor


@pytest.mark.filterwarnings("error:Dynamo")  # as it would warn on its way through the tuner
def test_what_dynamo_refuses_runs_outside_the_graph(dynamo, launches):
    kernel, x = libentry()(autotune(BLOCKS, ["n"], pre_hook=lambda args: None)(accumulate)), torch.zeros(100)
    for called in (kernel, kernel.fn):
        launches.clear()
        torch.compile(lambda x, called=called: called[by_blocks](x, x + 1, 100) and None, backend="eager")(x)
        assert launches[-1].values[0] is x


def test_a_binary_stays_loaded_when_triton_forgets_it(launches, monkeypatch):
    unloaded, fresh, x = [], triton.jit(accumulate.fn), torch.zeros(64)
    monkeypatch.setattr(triton.runtime.driver.active, "unload_module", unloaded.append)
    module = Call.bind(fresh, (1,), (x, x, 64, 256), {}).load().binary.module
    fresh.device_caches.clear()
    gc.collect()
    assert module not in unloaded


def test_a_profilers_plain_function_sends_warm_launches_through_triton(launches, monkeypatch):
    kernel, x = libentry()(accumulate), torch.zeros(64)
    kernel[(1,)](x, x, 64, 64)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", print)
    kernel[(1,)](x, x, 64, 64)
    assert launches[-1].hook is print


@pytest.mark.filterwarnings("error:.*fusion")
def test_kgens_kernels_ask_for_fused_multiply_adds(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    (call,) = SOFTMAX.task((torch.empty(8, 72), -1, None, None, None)).candidates[0].calls
    assert call.compile().metadata.enable_fp_fusion
