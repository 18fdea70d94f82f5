"""What `kgen.fuse` costs: a first call with nothing cached, and its softmax beside the one written by hand.

Run it on a GPU. It tunes into a database of its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import geometric_mean, median

import torch

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job, precompile
from kgen.autotune.operators.registry import include, operator_named, portable_finder
from kgen.autotune.tuner.timing import Stopwatch
from kgen.cli.bench import _cases

FIRST_CALLS = {"entropy": (2048, 128256), "capped_softmax": (4096, 50257)}


@kgen.fuse
def softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.softmax(x, dim)


def first_call(name: str) -> None:
    from kgen.bench import functions

    x = torch.randn(FIRST_CALLS[name], device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    start = time.perf_counter()
    getattr(functions, name)(x)
    torch.cuda.synchronize()
    print(f"first call of {name}, with its tracing, compiling and tuning: {time.perf_counter() - start:.1f} s")


def compare_softmax() -> None:
    include(__file__)
    operators = operator_named("fuse.softmax"), operator_named("softmax")
    workloads: list[Workload] = _cases(operators[1])
    list(precompile([Job(operator, workload) for workload in workloads for operator in operators], portable_finder()))
    ratios, stopwatch = {}, Stopwatch(torch.device("cuda"))
    for workload in workloads:
        for operator in operators:
            Job(operator, workload).tune()
        x = torch.randn(workload.shape, device="cuda", dtype=workload.dtype)
        runs = {function: partial(function, x, workload.dim) for function in (softmax, kgen.softmax)}
        torch.testing.assert_close(*(run() for run in runs.values()))
        fused, by_hand = map(median, stopwatch.sample(runs, 40).values())
        ratios[workload] = fused / by_hand
        print(f"{workload}: fused {fused:.1f} µs, kgen.softmax {by_hand:.1f} µs", flush=True)
    mean, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
    print(f"fused / kgen.softmax over {len(ratios)} cases: {mean:.3f}, and at worst {ratios[worst]:.3f} on {worst}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KGEN_CACHE"] = f"{folder}/records.db"
        for name in FIRST_CALLS:
            env = os.environ | {"TRITON_CACHE_DIR": f"{folder}/{name}"}
            subprocess.run([sys.executable, __file__, name], env=env, check=True)
        compare_softmax()


if __name__ == "__main__":
    first_call(sys.argv[1]) if sys.argv[1:] else main()
