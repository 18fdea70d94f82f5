"""Tunes the example matmul under `triton.autotune` and under kgen, each in a new process with cold caches."""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TUNERS = ("triton", "kgen")
KEY = ["M", "N", "K"]


class Matmul:
    """The example's kernel and configs. Its bucket and reference are left out, since Triton has neither."""

    def __init__(self) -> None:
        import torch  # the parent process needs none of this

        example = runpy.run_path(str(ROOT / "examples/matmul.py"))
        self.jit, self.configs, self.grid = example["matmul_kernel"].fn.fn, example["CONFIGS"], example["grid"]
        self.torch, self.device = torch, torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def under(self, tuner: str) -> Any:
        import triton

        from kgen.autotune import autotune, libentry

        if tuner == "triton":
            return triton.autotune(self.configs, KEY)(self.jit)
        tuned = autotune(self.configs, KEY)(self.jit)
        return libentry()(tuned) if tuner == "kgen" else tuned

    def arguments(self, size: int) -> tuple[Any, ...]:
        a, b, c = (self.torch.randn(size, size, device=self.device).half() for _ in range(3))
        return a, b, c, size, size, size, *a.stride(), *b.stride(), *c.stride()

    def wait(self) -> None:
        if self.device.type == "cuda":
            self.torch.cuda.synchronize()


def tune(tuner: str, size: int) -> dict[str, Any]:
    matmul = Matmul()
    kernel, args = matmul.under(tuner), matmul.arguments(size)
    matmul.wait()
    start = time.perf_counter()
    kernel[matmul.grid](*args)
    matmul.wait()
    seconds = time.perf_counter() - start
    if matmul.device.type == "cuda":
        a, b, c = args[:3]
        matmul.torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=1e-2, atol=1e-1)
    return {"seconds": seconds, "winner": matmul.configs.index(kernel.best_config), "text": str(kernel.best_config)}


def compare(winners: dict[str, int], size: int) -> dict[str, Any]:
    from kgen.autotune.tuner.timing import Stopwatch

    matmul = Matmul()
    args, launch = matmul.arguments(size), matmul.jit[matmul.grid]
    runs = {tuner: partial(launch, *args, **matmul.configs[index].all_kwargs()) for tuner, index in winners.items()}
    stopwatch = Stopwatch(matmul.device)
    stopwatch.sample(runs, 1)  # loads them, and the next few let the clocks settle
    stopwatch.sample(runs, 20)
    device = {tuner: median(samples) for tuner, samples in stopwatch.sample(runs, 300).items()}

    tiny = matmul.arguments(64)
    kernels = {tuner: matmul.under(tuner) for tuner in (*TUNERS, "kgen without libentry")}
    host: dict[str, list[float]] = {tuner: [] for tuner in kernels}
    for _ in range(41):
        for tuner, kernel in kernels.items():
            host[tuner].append(host_microseconds(kernel, matmul.grid, tiny))
            matmul.wait()
    name = matmul.torch.cuda.get_device_name() if matmul.device.type == "cuda" else "no GPU"
    return {
        "device": device,
        "host": {tuner: median(samples[1:]) for tuner, samples in host.items()},  # the first round tunes
        "title": f"{name}, {len(os.sched_getaffinity(0))} cores, {len(matmul.configs)} configs, {size}^3 fp16",
    }


def host_microseconds(kernel: Any, grid: Callable[..., Any], args: tuple[Any, ...], launches: int = 200) -> float:
    """Few enough launches that the GPU's queue never fills."""
    start = time.perf_counter()
    for _ in range(launches):
        kernel[grid](*args)
    return (time.perf_counter() - start) / launches * 1e6


def in_new_process(caches: Path, step: str, *args: Any) -> dict[str, Any]:
    env = os.environ | {
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "KGEN_CACHE": str(caches / "records.db"),
        "KGEN_MODE": "tune",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    caches.mkdir(exist_ok=True)
    command = [sys.executable, __file__, "--step", json.dumps([step, *args])]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="of M, N and K")
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step, *args = options.step
        print(json.dumps(tune(*args) if step == "tune" else compare(*args)))
        return

    with tempfile.TemporaryDirectory() as folder:
        tuned = {}
        for tuner in TUNERS:
            tuned[tuner] = result = in_new_process(Path(folder, tuner), "tune", tuner, options.size)
            print(f"{tuner} took {result['seconds']:.1f} s to choose {result['text']}", flush=True)
        winners = {tuner: result["winner"] for tuner, result in tuned.items()}
        compared = in_new_process(Path(folder, "triton"), "compare", winners, options.size)

    host = compared["host"]
    print(f"\n{compared['title']}\n{'':40}{'triton':>10}{'kgen':>10}{'kgen/triton':>14}{'target':>10}")
    for label, theirs, ours, target in [
        ("seconds to the first result", tuned["triton"]["seconds"], tuned["kgen"]["seconds"], 1 / 3),
        ("the winner, us", compared["device"]["triton"], compared["device"]["kgen"], 1.02),
        ("host us per launch", host["triton"], host["kgen"], 0.5),
        ("host us per launch, without libentry", host["triton"], host["kgen without libentry"], 0.5),
    ]:
        verdict = "met" if ours / theirs <= target else "MISSED"
        print(f"{label:40}{theirs:10.2f}{ours:10.2f}{ours / theirs:14.3f}{target:10.2f}  {verdict}")


if __name__ == "__main__":
    main()
