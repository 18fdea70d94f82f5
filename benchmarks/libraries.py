"""Runs flash-linear-attention's `chunk_gla` on Triton's tuner and under `install()`. It needs a GPU and `fla-core`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TUNERS = ("triton", "kgen")
SHAPE = 2, 2048, 8, 128
POOL_GIB = 60


def serve(tuner: str, results: str) -> dict[str, Any]:
    """The clock starts before kgen's and the library's imports, with torch and CUDA ready."""
    import torch
    import triton

    torch.manual_seed(0)
    q, k, v, gate, grad = (torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(5))
    inputs = [one.requires_grad_() for one in (q, k, v, torch.nn.functional.logsigmoid(gate))]
    compiled = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: compiled.append(not cache_hit)
    torch.cuda.synchronize()

    start = time.perf_counter()
    if tuner == "kgen":
        import kgen.autotune

        kgen.autotune.install()
    from fla.ops.gla import chunk_gla

    imported = time.perf_counter()

    def step() -> list[torch.Tensor]:
        out, _ = chunk_gla(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    first = step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    torch.save(first, results)
    times = {"seconds": seconds, "imports": imported - start, "host": host_time(step), "gpu": gpu_time(step)}
    return times | {"compiled": sum(compiled)}


def host_time(step: Callable[[], object]) -> float:
    import torch

    samples = []
    for _ in range(200):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        samples.append((time.perf_counter() - start) * 1e6)
    return median(samples)


def gpu_time(step: Callable[[], object]) -> float:
    """From a CUDA graph, so that the GPU never waits for the host."""
    import torch
    import triton

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return 1e3 * triton.testing.do_bench(graph.replay, warmup=200, rep=500, return_mode="median")


def tune_on_a_pool() -> dict[str, Any]:
    import torch
    import triton
    import triton.language as tl

    from kgen.autotune import autotune

    @autotune([triton.Config({"BLOCK": block}) for block in (256, 512, 1024, 2048)], ["page_size"])
    @triton.jit
    def gather_pages(pool, table, out, page_size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
        row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + row * page_size + at, tl.load(pool + tl.load(table + row) * page_size + at))

    pool = torch.empty(POOL_GIB << 15, 1 << 14, device="cuda", dtype=torch.bfloat16).normal_()
    table = torch.randint(len(pool), (1024,), device="cuda")
    out = torch.empty_like(pool[table])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gather_pages[lambda meta: (len(table), out.shape[1] // meta["BLOCK"])](pool, table, out, out.shape[1])
    more = torch.cuda.max_memory_allocated() - before
    assert torch.equal(out, pool[table])
    return {"MiB": more >> 20, "timed": len(gather_pages.configs_timings)}


def python(caches: Path, *args: Any, database: Path | None = None, mode: str = "tune") -> str:
    env = os.environ | {
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "KGEN_CACHE": str((database or caches) / "records.db"),
        "KGEN_MODE": mode,
        "FLA_CACHE_RESULTS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    caches.mkdir(exist_ok=True)
    done = subprocess.run([sys.executable, *args], env=env, stdout=subprocess.PIPE, check=True, text=True)
    print(f"{caches.name}: {(last := done.stdout.splitlines()[-1])}", flush=True)
    return last


def served(caches: Path, tuner: str, **options: Any) -> dict[str, Any]:
    return json.loads(python(caches, __file__, "--step", json.dumps([tuner, str(caches / "results.pt")]), **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    if step := parser.parse_args().step:
        print(json.dumps(tune_on_a_pool() if step == ["pool"] else serve(*step)))
        return

    import torch

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python(folder / "imports", "-c", "import fla.ops.gla, kgen.autotune, sqlite_utils; print('read from disk')")
        cold = {tuner: served(folder / tuner, tuner) for tuner in reversed(TUNERS)}
        rounds = [{tuner: served(folder / tuner, tuner) for tuner in TUNERS} for _ in range(5)]
        python(folder / "fresh", "-m", "kgen", "warmup", "--import", "fla.ops.gla", database=folder / "kgen")
        strict = served(folder / "fresh", "kgen", database=folder / "kgen", mode="strict")
        pool = json.loads(python(folder / "pool", __file__, "--step", '["pool"]'))
        theirs, ours = (torch.load(folder / tuner / "results.pt") for tuner in TUNERS)
    error = max(
        ((one.float() - other).norm() / other.float().norm()).item() for one, other in zip(ours, theirs, strict=True)
    )

    def later(what: str) -> list[float]:
        return [median(one[tuner][what] for one in rounds) for tuner in TUNERS]

    print(f"\n{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores, {SHAPE} bf16")
    print(f"{'':44}{'triton':>10}{'kgen':>10}{'kgen/triton':>14}")
    for label, (stock, installed) in [
        ("seconds to the first result, cold", [cold[tuner]["seconds"] for tuner in TUNERS]),
        ("seconds to the first result, second process", later("seconds")),
        ("GPU us for a step", later("gpu")),
        ("host us for a step", later("host")),
    ]:
        print(f"{label:44}{stock:10.2f}{installed:10.2f}{installed / stock:14.3f}")
    print(f"The results differ by at most {error:.1e} of their norm.")
    print(f"Strict mode after `kgen warmup` compiled {strict['compiled']} kernels.")
    print(f"Timing {pool['timed']} configs on a pool of {POOL_GIB} GiB took {pool['MiB']} MiB more.")


if __name__ == "__main__":
    main()
