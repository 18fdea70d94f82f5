"""What the decorators do with real binaries: read their IR, launch them again, and warm them up."""

import enum
import json
import sqlite3
import warnings

import pytest
import torch
import triton
import triton.language as tl
from small_kernels import BLOCKS, SHAPING, accumulate, add_one, add_one_on_device, by_blocks
from triton import Config
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

import kgen
from kgen.autotune import autotune, heuristics, libentry
from kgen.cache.records import Filter
from kgen.runtime import call as call_module
from kgen.runtime.call import Call
from kgen.runtime.writes import written_arguments


@triton.jit(noinline=True)
def out_of_line(pointer):
    tl.store(pointer, 1.0)


@triton.jit
def uses(a, b, c, n, HOW: tl.constexpr):
    at = tl.arange(0, 16)
    if HOW == "loop":
        source, target, total = a + at, b + at, tl.zeros([16], tl.float32)
        for _ in range(n):
            total += tl.load(source)
            tl.store(target, total)
            source += 16
            target += 16
    elif HOW == "swapped in a loop":
        for _ in range(n):
            a, b = b, a
        tl.store(a, tl.load(c))
    elif HOW == "branch":
        source, target = a, b
        if n > 3:
            source, target = a + tl.load(a).to(tl.int32), c
        tl.store(target, tl.load(source))
    elif HOW == "where":
        tl.store(tl.where(at < n, b + at, c + at), tl.load(a))
    elif HOW == "while":
        while tl.load(a) < n:
            tl.atomic_add(b, 1.0)
            b += 1
    elif HOW == "index":
        tl.store(b + tl.load(a + at).to(tl.int32), 1.0)
    elif HOW == "integer":
        tl.store((a.to(tl.int64) + n).to(tl.pointer_type(tl.float32)), tl.load(b))
    elif HOW == "cast":
        tl.store(c.to(tl.pointer_type(tl.int8)), tl.load(a.to(tl.pointer_type(tl.int8))))
    elif HOW == "call":
        out_of_line(b + tl.load(a).to(tl.int32))
    elif HOW == "assembly":
        tl.inline_asm_elementwise("st.global.b32 [$1], 0; mov.b32 $0, 0;", "=r,l", [c], tl.int32, False, 1)
    elif HOW == "return":
        if n == 5:
            return
        tl.store(b, tl.load(a))


def written(kernel, *args):
    values = [(call := Call.bind(kernel, None, args, {})).arguments[name] for name in kernel.arg_names]
    return [id(value) for value in written_arguments(call.compile(), values)]


@pytest.mark.parametrize(
    "how, names",
    {
        "loop": "b",
        "swapped in a loop": "ab",
        "branch": "bc",
        "where": "bc",
        "while": "b",
        "index": "b",
        "integer": "a",
        "cast": "c",
        "call": "b",
        "assembly": "c",
        "return": "b",
    }.items(),
)
def test_the_ir_shows_what_is_written(how, names):
    tensors = {name: torch.zeros(16) for name in "abc"}
    assert written(uses, *tensors.values(), 7, how) == [id(tensors[name]) for name in names]


@triton.jit
def nested(nothing, one, pair):
    tl.store(pair[1][1], tl.load(pair[0]) + one + pair[1][0])


def test_writes_through_tuples_and_descriptors():
    x, y = torch.zeros(64, 16), torch.zeros(64, 16)
    assert written(nested, None, 1, (x, (1, y))) == written(add_one_on_device, x, y, 64, 32) == [id(y)]
    source, target = (TensorDescriptor.from_tensor(tensor, [32, 16]) for tensor in (x, y))
    assert written(add_one, source, target, 64, 32) == [id(target)]


@pytest.mark.parametrize(
    "configs, options, is_view, copied",
    [
        (BLOCKS, {}, False, False),
        (BLOCKS, {}, True, True),
        (BLOCKS, {"restore_value": ["x"]}, False, True),
        (BLOCKS, {"reset_to_zero": ["x"]}, False, True),
        (BLOCKS, {"pre_hook": len}, False, True),
        (BLOCKS, {"pre_hook": len, "read_only": ["x"]}, False, False),
        ([Config(config.kwargs, pre_hook=len) for config in BLOCKS], {}, False, True),
    ],
)
def test_a_pool_that_is_only_read_is_not_copied(configs, options, is_view, copied, launches):
    pool = torch.zeros(256)
    out = pool[128:] if is_view else torch.zeros(128)
    autotune(configs, ["n"], **options)(accumulate)[by_blocks](pool[:4], out, 4)
    assert {launch.values[0].data_ptr() != pool.data_ptr() for launch in launches[:-1]} == {copied}
    assert all(launch.values[1].data_ptr() != out.data_ptr() for launch in launches[:-1])


STACKS = {
    "tuned": lambda: autotune(BLOCKS[:1], [])(accumulate),
    "heuristics": lambda: heuristics({"BLOCK": lambda args: 32})(accumulate),
    "inside": lambda: autotune([Config({}, num_stages=2)], [])(heuristics({"BLOCK": lambda args: 32})(accumulate)),
}


@pytest.mark.parametrize("stack", STACKS)
def test_a_relaunch_has_the_binary_that_triton_would_choose(stack, launches, monkeypatch):
    kernel, memory = STACKS[stack](), torch.zeros(65)
    calls = [(memory[:64], n, {}) for n in (1, 16, 17, 2**31)] + [(memory[1:], 16, {}), (memory.half(), 16, {})]
    calls += [(memory, 16, {"EXTRA": extra}) for extra in (1, 1.0, True)]
    for x, n, extra in calls * 2:
        kernel[(1,)](x, x, n, **extra)
    monkeypatch.setattr(Call, "launch", None)
    for step, (x, n, extra) in enumerate(calls):
        kernel[(1,)](x, x, n if n == 1 else n + 16 * step, **extra)
    functions = [launch.function for launch in launches]
    assert len(set(functions)) == len(calls) and functions == functions[: len(calls)] * 3
    assert launches[-1].values[2] == 16 * len(calls)


@triton.jit
def square(x, BLOCK: tl.constexpr):
    a = tl.load(x + tl.arange(0, 64)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :])
    tl.store(x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.dot(a, tl.trans(a)))


def test_a_config_that_does_not_fit_is_no_warning_and_reaches_the_hook():
    large, x, errors = Config({"BLOCK": 2048}, num_warps=8), torch.zeros(8, dtype=torch.float16), []
    with warnings.catch_warnings(action="error"):
        autotune([large, BLOCKS[1]], [], post_hook=lambda args, exception: errors.append(exception))(square)[(1,)](x)
        autotune([Config({"BLOCK": 128}), *BLOCKS], [])(accumulate)[(1,)](x, x, 8)
    assert isinstance(errors[0], OutOfResources) and not any(errors[1:])
    with pytest.raises(OutOfResources, match="shared memory") as caught:
        autotune([large, Config(large.kwargs, num_warps=8, num_stages=2)], ["BLOCK"])(square)[(1,)](x)
    assert caught.value.required > caught.value.limit


@triton.jit
def negate(value):
    return -value


@triton.jit
def odd_arguments(out, bits, pair, low, DTYPE: tl.constexpr, HELPER: tl.constexpr):
    tl.store(out, HELPER(tl.load(bits) + tl.load(pair[0]) + pair[1] + low).to(DTYPE))


@pytest.fixture(autouse=True)
def cpu_tensors_reach_the_kernels(monkeypatch):
    monkeypatch.setattr("kgen.serving.warming.goes_to_torch", lambda device: False)


def library():
    def prune(configs, named, **_):
        return [config for config in configs if named["x"].device.type == "cpu"]

    even = heuristics({"EXTRA": lambda args: args["n"] % 2})
    return [
        even(autotune(BLOCKS, [], {"early_config_prune": prune})(accumulate)),
        autotune(BLOCKS[:1], ["n"])(even(accumulate)),
        heuristics({"BLOCK": lambda args: 16})(accumulate),
        autotune(SHAPING, ["n"])(add_one),
        libentry()(odd_arguments),
    ]


def serve(kernels):
    *alike, on_descriptors, odd = kernels
    x = torch.zeros(100, 16)
    for kernel in alike:
        for tensor, n in (x, 16), (x, 17), (x, 18), (x.flatten()[1:], 16):
            kernel[by_blocks](tensor, x, n=n)
    on_descriptors[by_blocks](*(TensorDescriptor.from_tensor(x, [1, 16]) for _ in range(2)), 100)
    odd[(1,)](x, triton.reinterpret(x, tl.int32), (x, 3), -torch.inf, tl.float16, negate)


def new_process(monkeypatch, folder):
    """As on another machine that has the database."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    call_module._launchers.clear()
    for kernel in accumulate, add_one, odd_arguments:
        kernel.device_caches.clear()
    return library()


def test_strict_mode_serves_a_library_after_a_warm_up(launches, monkeypatch, tmp_path, store):
    serve(library())
    noted = store.specialisations(Filter())
    kernels = new_process(monkeypatch, tmp_path / "triton")
    kgen.configure(mode="strict")
    with pytest.raises(kgen.NotTunedError, match="--import"):
        kernels[2][by_blocks](torch.zeros(16), torch.zeros(16), n=16)
    launches.clear()
    with warnings.catch_warnings(action="error"):
        assert kgen.warmup() == len(noted) == 13 and not launches
    serve(kernels)
    assert len(launches) == 14 and store.specialisations(Filter()) == noted


class Extra(enum.IntEnum):
    TWO = 2


def test_a_warm_up_covers_a_buckets_other_lengths_a_forced_config_and_each_dtype(monkeypatch, tmp_path):
    def make():
        tuner = autotune(BLOCKS, ["n"], bucket={"n": triton.next_power_of_2})(accumulate)
        return heuristics({"EXTRA": lambda args: args["n"] % 64 == 0})(tuner), heuristics({})(accumulate)

    def calls(tuned, plain, n):
        tuned[by_blocks](x, x, n)
        tuned.fn.cache[1024, "torch.float32", "torch.float32"] = Config({"BLOCK": 512})
        tuned[by_blocks](x, x, 1000)
        for dtype in tl.int32, tl.uint32:
            plain[(1,)](triton.reinterpret(x, dtype), x, 9, 32, EXTRA=Extra.TWO)

    x = torch.zeros(1000)
    calls(*make(), 100)
    new_process(monkeypatch, tmp_path / "triton")
    kernels = make()
    kgen.configure(mode="strict")
    assert kgen.warmup() == 4
    calls(*kernels, 128)


def test_a_subclass_of_the_jit_function_sees_every_launch(launches):
    class Tripling(triton.JITFunction):
        def run(self, *, n, **kwargs):
            return super().run(n=3 * n, **kwargs)

    kernel, x = autotune(BLOCKS[:1], [])(Tripling(accumulate.fn)), torch.zeros(15)
    for entry in kernel, kernel, (outer := libentry()(kernel)), outer:
        entry[(1,)](x, x, 5)
    assert [launch.values[2] for launch in launches] == [15] * 4


def test_a_stored_call_imports_nothing(launches, store):
    serve(kernels := library())
    call = store.specialisations(Filter(operator="odd_arguments"))[0]
    with sqlite3.connect(store.path) as db:
        arguments = call.arguments.replace(json.dumps(__name__), '"this"')  # which prints when it is imported
        db.execute("UPDATE specialisations SET arguments = ? WHERE digest = ?", [arguments, call.digest])
    with pytest.warns(RuntimeWarning, match="this.negate is no @triton.jit function that has been imported"):
        kgen.warmup()
    assert kernels
