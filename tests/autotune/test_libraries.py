"""What Triton libraries do to their tuners, under `install()`."""

import copy
import itertools
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, python
from sample_records import HINT, TRIALS, cache
from triton import Config
from triton.runtime.errors import AutotunerError

import kgen
from kgen.autotune import Autotuner, Heuristics, autotune, heuristics, install, libentry, uninstall
from kgen.autotune.tuner import timing
from kgen.cache.records import Filter
from kgen.runtime.threads import LOCAL_RANKS, compile_jobs

STOCK = triton.runtime.Autotuner
either_entry = pytest.mark.parametrize("entry", [libentry(), lambda kernel: kernel], ids=["libentry", "bare"])


@pytest.fixture
def installed():
    install()
    yield
    uninstall()


@triton.jit
def add_tag(out, n, TAG: tl.constexpr, seed=0):
    if TAG < 0:
        tl.store(out, tl.lod(out))
    tl.store(out, tl.load(out) + TAG + seed)


def tags(*numbers):
    return [Config({"TAG": number}) for number in numbers]


def run(kernel, n=1, **kwargs):
    """The tag of the config that ran, if it ran once."""
    kernel[(1,)](out := torch.zeros(1, dtype=torch.int32, device=DEVICE), n, **kwargs)
    return out.item()


def tuned(configs, timed=None, decorator=autotune):
    """The highest tag wins."""
    timed = [] if timed is None else timed
    hook = {"pre_hook": lambda args, **_: timed.append(args["TAG"])}

    def do_bench(launch, quantiles):
        launch()
        return [1 / timed[-1]] * 3

    return decorator(configs, ["n"], do_bench=do_bench, **hook)(add_tag)


def test_install_is_undone():
    places = [triton, triton.runtime, triton.runtime.autotuner]
    before = [dict(vars(module)) for module in places]
    install(), install()
    assert (triton.autotune, triton.runtime.heuristics) == (autotune, heuristics)
    kernel = triton.heuristics({"seed": lambda args: 10})(tuned(tags(1, 2), decorator=triton.autotune))
    uninstall(), uninstall()
    assert [vars(module) for module in places] == before
    assert isinstance(kernel, Heuristics) and isinstance(kernel.fn, Autotuner) and run(kernel) == 12


def test_torch_still_knows_every_tuner(installed):
    earlier = STOCK(add_tag, add_tag.arg_names, tags(1), [], None, None)

    class Subclass(triton.runtime.Autotuner):
        pass

    assert isinstance(earlier, triton.runtime.autotuner.Autotuner) and not isinstance(earlier, Subclass)


def test_a_subclass_reaches_kgen_through_super_and_through_a_patched_class(installed, store):
    seen, inherited = [], triton.runtime.Autotuner.run

    class Subclass(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            seen.append(("subclass", len(args), kwargs["seed"]))
            return super().run(*args, **kwargs)

    triton.runtime.Autotuner.run = lambda *args, **kwargs: seen.append("class") or inherited(*args, **kwargs)
    inner = Subclass(add_tag, add_tag.arg_names, tags(1, 2), ["n"], None, None, warmup=None, cache_results=True)
    kernel = triton.heuristics({"seed": lambda args: 10})(inner)
    assert {run(kernel), run(kernel)} == {10 + inner.best_config.kwargs["TAG"]}
    assert seen == [("subclass", 2, 10), "class"] * 2 and len(store.records(Filter())) == 1
    assert run(triton.autotune(tags(3), [])(add_tag)) == 3 and seen[4:] == ["class"]


def test_heuristics_over_a_subclass_of_tritons_tuner():
    class Subclass(STOCK):
        pass

    assert run(heuristics({"seed": lambda args: 10})(Subclass(add_tag, add_tag.arg_names, tags(1), [], [], []))) == 11


def test_a_subclass_with_its_own_bench_is_left_to_triton_on_copies(installed, contests):
    class Subclass(triton.runtime.Autotuner):
        def _bench(self, out, n, config, **kwargs):
            out += 100
            return [-config.kwargs["TAG"]]

    assert run(Subclass(add_tag, add_tag.arg_names, tags(1, 3, 2), ["n"], None, None)) == 3 and not contests


@pytest.mark.parametrize("depth", range(5))
def test_a_run_that_is_wrapped_after_a_launch_is_called(depth, monkeypatch):
    inner = heuristics({"seed": lambda args: 10})(add_tag)
    kernel = layer = libentry()(heuristics({"n": lambda args: 1})(autotune(tags(1), ["n"])(inner)))
    out = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    kernel[(1,)](out), kernel[(1,)](out)
    for _ in range(depth):
        layer = layer.fn
    calls, original = [], layer.run
    monkeypatch.setitem(vars(layer), "run", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    kernel[(1,)](out)
    assert (out.item(), calls) == (33, [1])


@either_entry
def test_configs_may_change_between_calls(entry):
    kernel = entry(tuned(configs := tags(1, 2)))
    assert [run(kernel), run(kernel)] == [2, 2]
    configs.append(Config({"TAG": 3}))
    assert [run(kernel), run(kernel)] == [3, 3]
    kernel.configs = tags(5)
    assert [run(kernel), run(kernel)] == [5, 5]
    kernel.configs[0].kwargs["TAG"] = 6
    assert run(kernel) == 6


@either_entry
def test_a_copy_is_a_tuner_of_its_own(entry):
    kernel = tuned(tags(1, 2))
    run(kernel)
    other = copy.copy(kernel)
    other.configs = tags(3, 4)
    assert [run(copy.copy(entry(one))) for one in (kernel, other) * 2] == [2, 4, 2, 4]


@either_entry
def test_cache_is_read_and_written_with_tritons_keys(entry, contests):
    kernel = entry(tuned(configs := tags(1, 2)))
    run(kernel, 7), run(kernel, 7)
    assert kernel.cache == {(7, "torch.int32"): configs[1]}
    kernel.cache[7, "torch.int32"] = kernel.cache[8, "torch.int32"] = Config({"TAG": 9})
    assert [run(kernel, n) for n in (7, 8, 7)] == [9, 9, 9] and kernel.best_config.kwargs == {"TAG": 9}
    kernel.cache[7, "torch.int32"] = configs[0]
    assert run(kernel, 7) == 1
    kernel.cache.clear()
    assert (run(kernel, 7), len(kernel.cache), len(contests)) == (2, 1, 2)


@pytest.mark.parametrize("variable", ["0", "1"])
def test_a_cleared_cache_is_tuned_again_unless_results_are_cached(variable, contests, monkeypatch):
    with monkeypatch.context() as environment:
        environment.setenv("TRITON_CACHE_AUTOTUNING", variable)
        environment.setenv("TRITON_INTERPRET", "0")  # or Triton ignores the other
        kernel = tuned(tags(1, 2))
    run(kernel), kernel.cache.clear()
    assert (run(kernel), len(contests)) == (2, 2 - int(variable))


def test_cache_results_may_be_none_as_in_triton(installed):
    decorated = triton.autotune(tags(1), [], cache_results=None)(add_tag)
    built = triton.runtime.Autotuner(add_tag, add_tag.arg_names, tags(1), [], None, None, cache_results=None)
    assert [(kernel.cache_results, run(kernel)) for kernel in (decorated, built)] == [(False, 1)] * 2


def test_timings_are_there_after_tuning_and_after_reading_a_record(capsys, monkeypatch):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    for _ in range(2):
        kernel = tuned(configs := tags(1, 2))
        assert not hasattr(kernel, "configs_timings")
        run(kernel), run(kernel)
        assert kernel.configs_timings == {configs[0]: [1.0] * 3, configs[1]: [0.5] * 3}
    assert capsys.readouterr().out.count("best config selected: TAG: 2,") == 1


def test_an_assigned_do_bench_and_hook_are_used():
    kernel, seen = autotune(tags(1, 2, 3), ["n"])(add_tag), []
    kernel.pre_hook = lambda args: seen.append(args["TAG"])
    kernel.do_bench = lambda launch, quantiles: launch() or abs(seen[-1] - 2)
    assert run(kernel) == 2


def test_a_broken_config_warns_once_and_reaches_the_hooks():
    events = []
    hooks = {
        "pre_hook": lambda args: events.append(args["TAG"]),
        "post_hook": lambda args, exception: events.append(exception),
    }
    kernel = autotune(tags(-1, -2, 1), ["n"], **hooks)(add_tag)
    with pytest.warns(RuntimeWarning, match='add_tag without the config {"TAG": -1.*lod') as caught:
        assert [run(kernel, n) for n in (1, 2)] == [1, 1]
    assert len(caught) == 1 and events[0] == -1 and isinstance(events[1], triton.TritonError)


def test_errors_have_tritons_types():
    with pytest.raises(triton.TritonError, match="lod") as caught:
        run(autotune(tags(-1, -2), ["n"])(add_tag))
    assert isinstance(caught.value, RuntimeError) and isinstance(caught.value, type(caught.value.__cause__))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(AutotunerError, match="after pruning") as caught:
        run(autotune(tags(1, 2), ["n"], {"early_config_prune": lambda *_: []})(add_tag))
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("top_k", [0, -1])
def test_a_top_k_below_one_warns(top_k):
    with pytest.warns(UserWarning, match="top_k"):
        kernel = autotune(tags(1, 2), ["n"], {"perf_model": lambda TAG, **_: -TAG, "top_k": top_k})(add_tag)
    assert run(kernel) == 2


@pytest.mark.parametrize("inner", [lambda: tuned(tags(1, 2)), lambda: heuristics({"TAG": lambda args: 2})(add_tag)])
def test_a_heuristic_is_evaluated_once_in_each_call(inner):
    steps = itertools.count(15)
    kernel = heuristics({"seed": lambda args: next(steps)})(inner())
    assert [run(kernel) for _ in range(4)] == [17, 18, 19, 20]


def test_a_changed_list_times_only_what_is_new(store):
    def timed_with(*numbers):
        timed = []
        assert run(tuned(tags(*numbers), timed)) == max(numbers)
        return set(timed)

    assert timed_with(1, 5, 2) == {1, 2, 5}
    assert timed_with(1, 5, 2, 3) == {3, 5}
    assert timed_with(4, 1, 2, 3) == {3, 4}  # the best that is left stands in for the winner
    assert [trial.status for trial in store.trials(store.get(3))] == ["won", "lost", "lost", "lost"]


def test_a_slow_newcomer_never_stands_in_for_the_winner():
    assert [run(tuned(tags(*numbers))) for numbers in [(9, 8), (9, 8, 1), (8, 1)]] == [9, 9, 8]


def test_pruning_the_database_keeps_a_pin(store):
    run(tuned(tags(1, 2))), cache("pin", 1, 1)
    store.save(
        replace(
            pinned := store.get(1),
            key=pinned.key._replace(triton="9"),
            tuned_at="2099-01-01T00:00:00+00:00",
            origin="contest",
        ),
        [],
    )
    assert cache("prune", "--yes", "--older-than", "1s", "--json") == {"deleted": 0}


def test_what_a_subclass_or_a_program_puts_in_place_of_tritons_is_used(installed):
    class Subclass(triton.runtime.Autotuner):
        def do_bench(self, launch, quantiles):
            return [next(times)]

    times = itertools.count(9, -1)
    kernel = Subclass(add_tag, add_tag.arg_names, tags(1, 2), "n", None, None)
    assert run(kernel) in (1, 2) and next(times) == 7
    kernel.prune_configs = lambda kwargs: tags(5)
    assert run(kernel, 2) == 5


def test_new_keys_are_followed():
    kernel = autotune(tags(1, 2), [], {"early_config_prune": lambda configs, args: [configs[args["n"] > 5]]})(add_tag)
    run(kernel, 3), run(kernel, 3)
    kernel.keys = ["n"]
    assert [run(kernel, n) for n in (3, 7)] == [1, 2]


@triton.jit
def add_through(table, out, TAG: tl.constexpr):
    target = tl.load(table).to(tl.pointer_type(tl.int32))
    tl.store(target, tl.load(target) + 1)


def test_restore_value_undoes_writes_through_a_table():
    out = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    autotune(tags(1, 2), [], restore_value=["out"])(add_through)[(1,)](
        torch.tensor([out.data_ptr()], device=DEVICE), out
    )
    assert out.item() == 1


def test_only_a_new_binary_is_noted_and_strict_mode_writes_nothing(store):
    kernel = tuned(tags(1))
    assert {run(kernel, n) for n in range(2, 15)} == {1} and len(store.specialisations(Filter())) == 1
    cache("clear", "--yes"), kgen.configure(mode="strict")
    assert run(tuned(tags(1)), 3) == 1 and not store.specialisations(Filter())


def test_a_pin_outlasts_tuning(store, tmp_path):
    run(tuned(tags(1, 2, 3)))
    assert "TAG=1" in cache("pin", 1, 2) and cache("pin", 1, 2, "--json")["origin"] == "pinned"
    kernel = tuned(tags(1, 2, 3))
    assert run(kernel) == 1
    assert "pinned" in kgen.explain(kernel, torch.zeros(1, dtype=torch.int32, device=DEVICE), 1).reason
    cache("export", file := tmp_path / "pinned.jsonl"), cache("unpin", 1)
    assert run(tuned(tags(1, 2, 3))) == 3
    assert cache("import", file, "--json")["replaced"] == 1
    assert [run(tuned(tags(*numbers))) for numbers in [(1, 2, 3), (1, 2, 3, 4), (2, 3, 4)]] == [1, 1, 4]


def test_an_unpinned_hint_is_a_hint_again(store):
    store.save(HINT, TRIALS[:1])
    cache("pin", 1, 0)
    assert cache("unpin", 1, "--json")["origin"] == "hint"


def test_what_cannot_be_pinned_is_refused():
    with pytest.warns(RuntimeWarning):
        run(autotune(tags(1, -1), ["n"])(add_tag))
    assert "since it is failed" in cache("pin", 1, 1, code=1) and "0 to 1" in cache("pin", 1, 2, code=1)
    assert "no record 2" in cache("pin", 2, 0, code=1) and "not pinned" in cache("unpin", 1, code=1)


def test_explain_runs_nothing(contests):
    kernel = libentry()(heuristics({"n": lambda args: 5})(tuned(tags(1, 2))))
    out = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    before = kgen.explain(kernel, out)
    assert (before.status, before.sizes, out.item(), contests) == ("untuned", "n=5", 0, [])
    kernel[(1,)](out)
    after = kgen.explain(kernel, out)
    assert (after.status, after.config["TAG"], after.record_id) == ("tuned", 2, 1)
    with pytest.raises(TypeError, match="not given n"):
        kgen.explain(kernel.fn.fn, out)
    for fixed in heuristics({"TAG": lambda args: 7})(add_tag), tuned(tags(7)):
        told = kgen.explain(fixed, out, 1)
        assert (told.status, told.config["TAG"]) == ("fixed", 7)


@triton.jit
def gather(pool, out, n, TAG: tl.constexpr):
    tl.store(out, tl.load(out) + tl.load(pool))


def test_read_only_spares_the_copy_unless_another_view_may_be_written():
    pool, out, seen = torch.ones(9, device=DEVICE), torch.zeros(1, device=DEVICE), set()
    kernel = autotune(tags(1, 2), ["n"], pre_hook=lambda args: seen.add(args["pool"].data_ptr()), read_only=["pool"])
    kernel(gather)[(1,)](pool, out, 1)
    assert (seen, out.item()) == ({pool.data_ptr()}, 1)
    kernel(gather)[(1,)](pool, pool[1:], 2)
    assert len(seen) == 2 and pool.tolist() == [1, 2, *[1] * 7]
    for options in {"read_only": ["typo"]}, {"read_only": ["out"], "restore_value": ["out"]}:
        with pytest.raises(ValueError, match="read_only"):
            autotune(tags(1), [], **options)(gather)


def test_read_only_is_refused_where_triton_tunes():
    kernel = autotune(tags(1, 2), ["n"], read_only=["out"])(triton.heuristics({})(add_tag))
    with pytest.raises(TypeError, match="read_only"):
        run(kernel)


LIBRARY = """
import torch, triton, triton.language as tl

@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.autotune([triton.Config({"TAG": tag}) for tag in (1, 2)], ["n"])
@triton.jit
def fill(out, n, TAG: tl.constexpr, EVEN: tl.constexpr):
    tl.store(out, TAG)
"""


@pytest.mark.slow
def test_the_command_warms_a_library_up_from_an_export(tmp_path, store):
    (tmp_path / "library.py").write_text(LIBRARY)
    script = f"""
import torch, kgen.autotune
kgen.autotune.install()
import library
for n in 2, 3, 2:
    library.fill[(1,)](torch.zeros(1, device="{DEVICE}"), n)
"""
    python("-c", script, cwd=tmp_path)
    file = tmp_path / "fleet.jsonl"
    assert "2 records and 2 specialisations" in cache("export", file)
    cache("clear", "--yes")
    assert store.specialisations(Filter()) == []
    cache("import", file), cache("import", file)
    assert python("-m", "kgen", "warmup", "--import", "library", cwd=tmp_path).stdout == "2 buckets are warm.\n"
    assert (
        "must have a Definition"
        in python("-m", "kgen", "tune", "--import", "library", cwd=tmp_path, check=False).stderr
    )
    with pytest.warns(RuntimeWarning, match="does not warm up fill: import the module"):
        assert kgen.warmup() == 0


@pytest.mark.parametrize(
    "variables, own, expected",
    [
        ({}, 16, 16),
        ({"LOCAL_WORLD_SIZE": "8"}, 16, 2),
        ({"LOCAL_WORLD_SIZE": "32"}, 16, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4, 4),  # bound to its own cores
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "KGEN_COMPILE_JOBS": "8"}, 16, 4),
        ({"KGEN_COMPILE_JOBS": " 3 "}, 16, 3),
    ],
)
def test_ranks_share_the_cores(variables, own, expected, monkeypatch):
    for name in (*LOCAL_RANKS, "KGEN_COMPILE_JOBS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16 if pid else own)))
    assert compile_jobs() == expected


@pytest.mark.parametrize("text", ["0", "-1", "many"])
def test_a_bad_cap_is_named(text, monkeypatch):
    monkeypatch.setenv("KGEN_COMPILE_JOBS", text)
    with pytest.raises(ValueError, match="KGEN_COMPILE_JOBS"):
        run(tuned(tags(1, 2)))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_do_bench_that_wraps_the_default_gets_kgens_stopwatch(monkeypatch):
    def wrapping(launch, quantiles):
        return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)

    launches = []
    kernel = autotune(tags(1, 2), ["n"], pre_hook=launches.append, do_bench=wrapping)(add_tag)
    with warnings.catch_warnings(action="error"):
        assert run(kernel) in (1, 2)
    assert len(launches) <= 2 * (1 + 2 * sum(repeats for repeats, _ in timing.HEATS))
    assert triton.runtime.driver.active.get_benchmarker() is triton.testing.do_bench
