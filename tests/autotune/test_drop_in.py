"""What code written for `triton.autotune` counts on, and what kgen's adds to it."""

import contextvars
import inspect

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, ROOT, needs_gpu, python, randn
from small_kernels import BLOCKS, SHAPING, accumulate, add_one, add_one_on_device, by_blocks, double, set_blocks
from triton import Config
from triton.tools.tensor_descriptor import TensorDescriptor

from kgen.autotune import autotune, heuristics, libentry
from kgen.autotune.decorators.scratch import Copier

either_entry = pytest.mark.parametrize("entry", [libentry(), lambda kernel: kernel], ids=["libentry", "bare"])


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def statuses(store):
    return sorted(trial.status for trial in store.trials(store.get(1)))


def test_the_signature_starts_with_tritons():
    ours, theirs = (inspect.signature(function).parameters.values() for function in (autotune, triton.autotune))
    positional = [(one.name, one.default) for one in ours if one.kind is not one.KEYWORD_ONLY]
    assert positional == [(one.name, one.default) for one in theirs]


def test_a_key_that_is_no_argument_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="'m'"):
        kernel = autotune(BLOCKS, ["m", "n"], warmup=5, rep=5, use_cuda_graph=True, cache_results=True)(accumulate)
    kernel[by_blocks](ones(9), out := ones(9), 9)
    assert (out == 2).all()


@either_entry
def test_attributes_run_and_warmup(entry, contests):
    kernel, out = entry(autotune(BLOCKS, ["n"])(accumulate)), ones(9)
    assert (kernel.configs, kernel.arg_names) == (BLOCKS, accumulate.arg_names)
    assert len(kernel.warmup(torch.float32, torch.float32, 9, grid=(1,))) == 2 and not contests
    kernel.run(ones(9), out, 9, grid=by_blocks, warmup=True)
    assert (out == 1).all() and len(contests) == 1
    kernel.run(ones(9), out, n=9, grid=by_blocks, warmup=False)
    assert (out == 2).all() and kernel.best_config in BLOCKS


@either_entry
def test_best_config_is_that_of_the_latest_call(entry):
    prune = {"early_config_prune": lambda configs, args: [configs[args["n"] > 32]]}
    kernel = entry(autotune(BLOCKS, ["n"], prune)(accumulate))
    for n in (9, 40, 9, 40):
        kernel[by_blocks](ones(n), ones(n), n)
        assert kernel.best_config is BLOCKS[n > 32]


def test_pruning_is_called_once_and_as_triton_calls_it(store):
    seen = []

    def prune(configs, named, **keywords):
        seen.append((list(named), keywords))
        return configs

    def model(x, out, n, factor, BLOCK, num_warps, num_ctas, num_stages):
        return BLOCK

    by = {"early_config_prune": prune, "perf_model": model, "top_k": 2}
    kernel = heuristics({"factor": lambda args: 2.0})(
        autotune([Config({"BLOCK": 128}), *BLOCKS], ["n"], by)(accumulate)
    )
    for _ in range(2):
        kernel[by_blocks](ones(9), ones(9), n=9)
    assert seen == [(["x", "out"], {"n": 9, "factor": 2.0})] and len(statuses(store)) == 2
    assert "failed" not in statuses(store)


def test_without_libentry_heuristics_are_evaluated_on_every_call(contests):
    state, out = {"factor": 1.0, "EXTRA": 0}, torch.zeros(9, device=DEVICE)
    outer, inner = (heuristics({name: lambda args, name=name: state[name]}) for name in state)
    kernel = outer(autotune(BLOCKS, ["n", "EXTRA"])(inner(accumulate)))
    for factor, extra in [(1.0, 0), (2.0, 0), (2.0, 10)]:
        state.update(factor=factor, EXTRA=extra)
        kernel[by_blocks](ones(9), out, 9)
    assert (out == 15).all() and [bucket.sizes for bucket in contests] == ["n=9 EXTRA=0", "n=9 EXTRA=10"]


def test_another_dtype_is_tuned_for_itself(contests):
    kernel = autotune(BLOCKS, ["n"])(accumulate)
    for dtype in (torch.float32, torch.float16) * 2:
        kernel[by_blocks](ones(9).to(dtype), ones(9).to(dtype), 9)
    assert len(contests) == 2


def test_hooks_surround_each_tuning_run_on_copies_that_are_zeroed():
    out, events = ones(9), []

    def before(args, reset_only=False):
        events.append(("before", args["out"].sum().item(), args["out"].data_ptr() == out.data_ptr()))

    def after(args, exception):
        events.append(("after", args["out"].sum().item(), exception))

    kernel = autotune(BLOCKS, ["n"], None, ["out"], None, before, after)(accumulate)
    for expected in (2, 3):  # the caller's tensor is never zeroed, so the first call does what the second does
        kernel[by_blocks](ones(9), out, 9)
        assert (out == expected).all()
    assert events and events == [("before", 0, False), ("after", 9, None)] * (len(events) // 2)


@pytest.mark.parametrize("answer", [lambda ms: ms, lambda ms: [ms, 0, 9]], ids=["number", "quantiles"])
def test_do_bench_decides(answer, store):
    ran = []

    def do_bench(run, quantiles):
        run(), run()
        assert ran[-1][1] == ran[-2][1] == 9  # restored between its runs
        return answer({32: float("inf"), 64: 2.0, 256: 1.5}[ran[-1][0]])

    def note(args):
        ran.append((args["BLOCK"], args["out"].sum().item()))

    configs = [*BLOCKS, Config({"BLOCK": 256})]
    kernel = autotune(configs, ["n"], restore_value=["out"], pre_hook=note, do_bench=do_bench)(accumulate)
    kernel[by_blocks](ones(9), ones(9), 9)
    assert kernel.best_config is configs[2] and store.get(1).microseconds == 1500


def test_max_trials_bounds_the_search(store):
    configs = [Config({"BLOCK": 32}, num_stages=stages) for stages in range(1, 7)]
    autotune(configs, ["n"], max_trials=3)(accumulate)[by_blocks](ones(9), ones(9), 9)
    assert len(statuses(store)) == 3


def doubled(args):
    return {"out": args["x"].mul_(2)}  # its arguments are its own


@pytest.mark.parametrize("fault", ["last", "half"])
@pytest.mark.parametrize("before", [torch.zeros_like, lambda x: x * 2], ids=["zeros", "the answer"])
def test_a_config_that_disagrees_with_the_reference_is_wrong(fault, before, store):
    configs, x = [Config({"BLOCK": 64, "FAULT": one}) for one in ("", fault)], randn(50)
    autotune(configs, ["n"], reference=doubled)(double)[by_blocks](x, out := before(x), 50)
    assert statuses(store) == ["won", "wrong"] and torch.equal(out, x * 2)


def test_a_reference_serves_kernels_that_accumulate_or_work_in_place():
    x, out = randn(50), randn(50)
    expected = x + out
    autotune(BLOCKS, ["n"], reference=lambda a: {"out": a["out"] + a["x"]})(accumulate)[by_blocks](x, out, 50)
    autotune(BLOCKS, ["n"], reference=doubled)(double)[by_blocks](out, out, 50)
    assert torch.equal(out, expected * 2)


def test_a_winner_that_was_never_checked_does_not_stand():
    configs, x = [Config({"BLOCK": block, "FAULT": "last"}) for block in (32, 64)], randn(50)
    autotune(configs, ["n"])(double)[by_blocks](x, ones(50), 50)
    with pytest.raises(RuntimeError, match="its error is"):
        autotune(configs, ["n"], reference=doubled)(double)[by_blocks](x, ones(50), 50)


def test_copies_keep_strides_alignment_and_aliasing():
    memory, copy = randn(6, 8), Copier()
    views = [memory.t(), memory[1:, 1::2], memory[0].expand(3, 8), memory.view(torch.int32)]
    copies = [copy(view) for view in views]
    for view, copied in zip(views, copies, strict=True):
        assert torch.equal(view, copied) and view.stride() == copied.stride()
        assert view.data_ptr() != copied.data_ptr() and view.data_ptr() % 16 == copied.data_ptr() % 16
    copies[0].zero_()
    assert not any(copied.any() for copied in copies) and memory.all()


def test_a_reinterpreted_tensor_is_copied_too():
    out = ones(9)
    autotune(BLOCKS, ["n"])(accumulate)[by_blocks](ones(9), triton.reinterpret(out.view(torch.int32), tl.float32), 9)
    assert (out == 2).all()


def test_with_no_memory_for_copies_tuning_is_skipped(monkeypatch, store):
    def no_memory(storage):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.UntypedStorage, "clone", no_memory)
    with pytest.warns(RuntimeWarning, match="no memory"):
        autotune(BLOCKS, ["n"])(accumulate)[by_blocks](ones(9), out := ones(9), 9)
    assert (out == 2).all()


@either_entry
def test_a_configs_hook_shapes_host_descriptors(entry, store):
    kernel = entry(autotune(SHAPING, ["n"])(add_one))
    for _ in range(3):
        x = randn(100, 16)
        expected = x + 1
        kernel[by_blocks](TensorDescriptor.from_tensor(x, [1, 1]), TensorDescriptor.from_tensor(x, [1, 1]), 100)
        assert torch.equal(x, expected)
    assert "failed" not in statuses(store)


def test_a_hook_that_reads_and_writes_touches_the_callers_tensors_once():
    def hook(args):
        set_blocks(args)
        args["source"].base.add_(args["source"].base[0, 0].item())

    x, out, configs = ones(40, 16), ones(40, 16), [Config(config.kwargs, pre_hook=hook) for config in BLOCKS]
    autotune(configs, ["n"])(add_one)[by_blocks](*(TensorDescriptor.from_tensor(t, [1, 1]) for t in (x, out)), 40)
    assert (out == 3).all()


@either_entry
def test_descriptors_made_on_the_device(entry):
    def three_calls():
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=DEVICE))
        kernel, x = entry(autotune(BLOCKS, ["n"])(add_one_on_device)), ones(100, 16)
        for _ in range(3):
            kernel[by_blocks](x, x, 100)
        return x

    assert (contextvars.copy_context().run(three_calls) == 4).all()


@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        tl.store(out + at, tl.load(x + at) * 2)
    else:
        tl.store(out + at, tl.load(x + at, at < n) * 2, at < n)


EVEN = heuristics({"EVEN": lambda args: args["n"] % 64 == 0})
BARE = autotune(BLOCKS, ["n"])(twice)
EVEN_OUTSIDE = libentry()(EVEN(autotune(BLOCKS, ["n"])(twice)))
EVEN_INSIDE = libentry()(autotune(BLOCKS, ["n"])(EVEN(twice)))


def times_eight(x):
    first, second, third = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
    BARE[by_blocks](x, first, 100, EVEN=False)
    EVEN_OUTSIDE[by_blocks](first, second, 100)
    EVEN_INSIDE[by_blocks](second, third, 100)
    return third


@needs_gpu
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_torch_compile(backend):
    from torch._inductor import config

    x = randn(100)
    with config.patch(compile_threads=1):  # a pool of workers takes longer to start
        assert torch.equal(torch.compile(times_eight, backend=backend, fullgraph=True)(x), x * 8)


@pytest.mark.slow
def test_the_example_matmul_runs():
    assert "best of 32 configs" in python(ROOT / "examples/matmul.py").stdout
