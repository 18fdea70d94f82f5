"""libentry, autotune and heuristics on a user's kernel."""

import gc
import importlib.util
import itertools
import sqlite3
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, ON_GPU, needs_gpu, python, randn
from small_kernels import BLOCKS, accumulate, by_blocks
from triton import Config

from kgen.autotune import autotune, heuristics, libentry
from kgen.cache.records import Filter


def tuned(configs=BLOCKS, **options):
    return libentry()(autotune(configs, ["n"], **options)(accumulate))


def run(kernel, n=100, grid=by_blocks, **kwargs):
    """What the kernel adds to an x of ones."""
    x, out = torch.ones(n, device=DEVICE), torch.zeros(n, device=DEVICE)
    kernel[grid](x, out, n, **kwargs)
    return out.unique().item()


LAYERS = {
    "block": autotune(BLOCKS, ["n"]),
    "extra": autotune([Config({"EXTRA": 5}, num_warps=2), Config({"EXTRA": 5}, num_warps=8)], ["n"]),
    "factor": heuristics({"factor": lambda args: args["n"] / 50}),
}


@pytest.mark.parametrize("order", list(itertools.permutations(LAYERS)), ids="-".join)
@pytest.mark.parametrize("entry", [libentry(), lambda kernel: kernel], ids=["libentry", "bare"])
def test_layers_stack_in_any_order(order, entry, store):
    kernel, metas = accumulate, []
    for name in order:
        kernel = LAYERS[name](kernel)
    kernel = entry(kernel)
    assert [run(kernel, grid=lambda meta: metas.append(meta) or by_blocks(meta)) for _ in range(2)] == [7, 7]
    assert all(meta["factor"] == 2 and meta["EXTRA"] == 5 and meta["num_warps"] in (2, 8) for meta in metas)
    (record,) = store.records(Filter())
    assert len(store.trials(record)) == 4


def test_an_inner_layer_sees_arguments_defaults_and_outer_values():
    seen = []
    inner = heuristics({"EXTRA": lambda args: seen.append(args.copy()) or args["BLOCK"]})(accumulate)
    assert run(libentry()(autotune(BLOCKS[:1], ["n"])(inner))) == 33
    assert {name: seen[0][name] for name in ("n", "factor", "BLOCK", "num_warps")} == {
        "n": 100,
        "factor": 1.0,
        "BLOCK": 32,
        "num_warps": 4,
    }


def test_a_hit_skips_the_layers_but_replays_their_values_and_hooks():
    heuristic_calls, hook_calls = [], []
    config = Config({"BLOCK": 32}, pre_hook=lambda args: hook_calls.append(args["out"].fill_(args["BLOCK"])))
    inner = heuristics({"factor": lambda args: heuristic_calls.append(1) or 3.0})(accumulate)
    kernel = libentry()(autotune([config], ["n"])(inner))
    assert run(kernel) == 35
    heuristic_calls.clear(), hook_calls.clear()
    assert run(kernel) == 35
    assert (len(heuristic_calls), len(hook_calls)) == (0, 1)


def test_a_hit_uses_the_grid_of_that_call():
    kernel, x, out = tuned(BLOCKS[:1]), torch.ones(64, device=DEVICE), torch.zeros(64, device=DEVICE)
    kernel[(2,)](x, out, 64)
    kernel[(1,)](x, out, 64)
    assert out.tolist() == [2] * 32 + [1] * 32


def test_a_heuristic_that_reads_a_shape_is_evaluated_again():
    kernel = libentry()(heuristics({"EXTRA": lambda args: args["x"].shape[0], "BLOCK": lambda args: 64})(accumulate))
    for shape in [(4, 16), (8, 8), (4, 16)]:
        out = torch.zeros(64, device=DEVICE)
        kernel[(1,)](torch.zeros(shape, device=DEVICE), out, 64)
        assert out.unique().item() == shape[0]


def test_a_tensor_from_a_heuristic_is_never_replayed():
    kernel = libentry()(heuristics({"x": lambda args: args["out"] + 1, "BLOCK": lambda args: 64})(accumulate))
    out = torch.zeros(64, device=DEVICE)
    for expected in (1, 3, 7):
        kernel[(1,)](out=out, n=64)
        assert out.unique().item() == expected


def test_no_tensor_is_kept_alive():
    kernel, x = tuned(), randn(100)
    kernel[by_blocks](x, torch.zeros_like(x), 100)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_tuning_has_no_effect_of_its_own(contests):
    kernel, memory = tuned(), randn(202)
    x, expected = memory[1:101], memory.clone()
    state = torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state()
    for _ in range(2):
        kernel[by_blocks](x, x, 100)  # in place, through aliased pointers
        expected[1:101] *= 2
        assert torch.equal(memory, expected)
    assert len(contests) == 1
    assert torch.equal(state, torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state())


def test_alignment_and_special_integers_get_the_right_binary():
    kernel, memory = libentry()(accumulate), torch.ones(65, device=DEVICE)
    for start, n in itertools.product([0, 1, 0], [1, 16, 17, 16]):
        out = torch.zeros(65, device=DEVICE)
        kernel[(1,)](memory[start:][:64], out[start:][:64], n, BLOCK=64, num_warps=1)
        assert out.nonzero().flatten().tolist() == list(range(start, start + n))


def test_a_key_is_exact_unless_bucketed(contests):
    for kernel in (tuned(), tuned(bucket={"n": triton.next_power_of_2})):
        assert [run(kernel, n) for n in (40, 41, 70)] == [1, 1, 1]
    assert [bucket.sizes for bucket in contests] == ["n=40", "n=41", "n=70", "n=64", "n=128"]


def test_pruned_configs_are_not_tried(store):
    configs = [*BLOCKS, Config({"BLOCK": 256})]
    prune = {"early_config_prune": lambda configs, args, **_: [c for c in configs if c.kwargs["BLOCK"] <= args["n"]]}
    assert run(tuned(configs, prune_configs_by=prune)) == 1
    assert len(store.trials(store.get(1))) == 2


def test_a_config_that_fails_to_compile_is_skipped(store):
    assert run(tuned([Config({"BLOCK": 128}), *BLOCKS])) == 1
    failed = store.trials(store.get(1))[-1]
    assert failed.status == "failed" and "no blocks of 128" in failed.note


def test_when_every_config_fails_the_error_says_why():
    with pytest.raises(RuntimeError, match="no blocks of 128"):
        run(tuned([Config({"BLOCK": 128}), Config({"BLOCK": 128}, num_warps=2)]))


def test_a_record_spares_the_next_process_its_tuning(contests):
    assert [run(tuned()), run(tuned())] == [1, 1]
    assert len(contests) == 1


@pytest.mark.parametrize("config", ['{"BLOCK": 128, "num_warps": 4}', '{"BLOCK": 16, "num_warps": 4}'])
def test_a_stored_winner_that_fails_or_is_not_declared_is_tuned_again(config, contests, store):
    configs = [*BLOCKS, Config({"BLOCK": 128})]
    if "128" in config and not ON_GPU:
        pytest.skip("the interpreter compiles nothing; see tests/offline")
    run(tuned(configs))
    with sqlite3.connect(store.path) as db:
        db.execute("UPDATE records SET config = ?", [config])
    assert run(tuned(configs)) == 1
    (record,) = store.records(Filter())
    assert len(contests) == 2 and record.config != config


def test_editing_a_helper_misses_the_old_record(tmp_path, contests):
    def kernel_with(name, value, comment=""):
        path = tmp_path / f"{name}.py"
        path.write_text(f"""{comment}
import triton
import triton.language as tl
import triton.language as tl

@triton.jit
def helper():
    return {value}

@triton.jit
def fill(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, helper(), at < n)
""")
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return autotune(BLOCKS, ["n"])(module.fill)

    assert (run(kernel_with("first", 1.0)), len(contests)) == (1, 1)
    assert (run(kernel_with("moved", 1.0, "# one line down\n")), len(contests)) == (1, 1)
    assert (run(kernel_with("edited", 2.0)), len(contests)) == (2, 2)


@triton.jit
def apply(x, out, n, BLOCK: tl.constexpr, HELPER: tl.constexpr, num_stages: tl.constexpr = 2):
    tl.store(out + tl.arange(0, BLOCK), HELPER(num_stages), tl.arange(0, BLOCK) < n)


@triton.jit
def same(value):
    return value


@triton.jit
def negated(value):
    return -value


def test_a_helper_passed_as_an_argument_is_part_of_the_source(contests):
    results = [run(autotune(BLOCKS, ["n"])(apply), 20, HELPER=helper) for helper in (same, negated, same)]
    assert (results, len(contests)) == ([3, -3, 3], 2)  # the config's num_stages beats the signature's


@pytest.mark.slow
def test_a_thread_tunes_after_the_main_thread_has_returned():
    script = f"""
import threading, torch, kgen
softmax, x = kgen.softmax, torch.zeros(2, 8, device="{DEVICE}")
threading.Thread(target=lambda: threading.main_thread().join() or print(softmax(x)[0, 0].item())).start()
"""
    assert python("-c", script).stdout == "0.125\n"


def test_two_threads_tune_once(contests):
    kernel = tuned()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: run(kernel), range(2))) == [1, 1]
    assert len(contests) == 1


@needs_gpu
def test_first_call_during_graph_capture(contests):
    kernel, x, out, graph = (
        tuned(),
        torch.ones(100, device="cuda"),
        torch.zeros(100, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        kernel[by_blocks](x, out, 100)
    graph.replay()
    assert (out.unique().item(), contests) == (1, [])
    assert (run(kernel), len(contests)) == (1, 1)


@pytest.mark.parametrize(
    "decorate, error, words",
    [
        (lambda: libentry()(libentry()(accumulate)), TypeError, "applied twice"),
        (lambda: LAYERS["block"](LAYERS["block"](accumulate)), TypeError, "applied twice"),
        (lambda: LAYERS["factor"](LAYERS["factor"](accumulate)), TypeError, "applied twice"),
        (lambda: LAYERS["block"](libentry()(accumulate)), TypeError, "outermost"),
        (lambda: libentry()(run), TypeError, "run is a plain function"),
        (lambda: LAYERS["block"](run), TypeError, "@triton.jit"),
        (lambda: libentry()(triton.heuristics({})(accumulate)), TypeError, "Triton's Heuristics"),
        (lambda: tuned(restore_value=["m"]), ValueError, "'m'"),
        (lambda: tuned(bucket={"x": abs}), ValueError, "bucket"),
        (lambda: tuned(bucket={"n": 64}), TypeError, "function"),
        (lambda: tuned(max_trials=0), ValueError, "positive integer"),
        (lambda: run(tuned(reference=lambda args: args["x"])), TypeError, "dict"),
        (lambda: run(tuned(reference=lambda args: {"y": args["x"]})), ValueError, "'y'"),
        (lambda: autotune(BLOCKS, "n")(accumulate), TypeError, "list"),
        (lambda: autotune([{"BLOCK": 32}], ["n"])(accumulate), TypeError, "triton.Config"),
        (lambda: heuristics({"BLOCK": 32})(accumulate), TypeError, "BLOCK"),
        (lambda: run(tuned(), BLOCK=32), ValueError, "tunes BLOCK"),
        (lambda: tuned()(1), TypeError, "grid"),
    ],
)
def test_misuse_is_named(decorate, error, words):
    with pytest.raises(error, match=words):
        decorate()
