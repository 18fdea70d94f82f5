"""After `kgen tune`, does a new process in frozen mode serve 1,000 lengths with no timing and no compiling?

Run it on a GPU. It tunes into empty caches of its own.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
LONGEST, COUNT = 2048, 1000
WORKLOAD = f"""
[[workload]]
operator = "attention"
backward = false
dtype = "bf16"
sizes = {{ n = "1..{LONGEST}" }}
shape = [1, 32, 8, 1, "n", 128]

[[workload]]
operator = "attention"
backward = false
dtype = "bf16"
sizes = {{ n = "1..{LONGEST}" }}
shape = [1, 32, 8, "n", "n", 128]
options = {{ is_causal = true }}

[[workload]]
operator = "softmax"
backward = false
dtype = "bf16"
shape = [4096, "1..{LONGEST}"]
"""


def serve() -> None:
    import torch
    import triton
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    import kgen
    from kgen.autotune.tuner.timing import Stopwatch
    from kgen.cache.location import cache_path
    from kgen.cache.store import Store

    from_disk, timings, microseconds = [], [], []
    triton.knobs.compilation.listener = lambda cache_hit, **details: from_disk.append(cache_hit)
    Stopwatch.sample = lambda *args: timings.append(args)
    start = time.perf_counter()
    buckets = kgen.warmup()
    loaded = len(from_disk)
    print(f"warmup: {buckets} buckets and {loaded} binaries in {time.perf_counter() - start:.1f} s")

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    for n in random.Random(0).sample(range(1, LONGEST + 1), COUNT):
        one, q, k, v, x = (
            randn(1, 32, 1, 128),
            randn(1, 32, n, 128),
            randn(1, 8, n, 128),
            randn(1, 8, n, 128),
            randn(4096, n),
        )
        torch.cuda.synchronize()
        start = time.perf_counter()
        ours = kgen.attention(one, k, v, enable_gqa=True), kgen.attention(q, k, v, is_causal=True, enable_gqa=True)
        weights = kgen.softmax(x)
        microseconds.append((time.perf_counter() - start) * 1e6 / 3)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan each length anew
            theirs = [scaled_dot_product_attention(t, k, v, is_causal=t is q, enable_gqa=True) for t in (one, q)]
        for actual, wanted in zip((*ours, weights), (*theirs, x.softmax(-1)), strict=True):
            assert (actual - wanted).float().norm() <= 2**-7 * wanted.float().norm(), n
    print(f"{COUNT} lengths: {len(timings)} timings, {from_disk.count(False)} compiles, ", end="")
    print(f"{len(from_disk) - loaded} binaries loaded late, {len(Store(cache_path()).misses())} misses")
    print(f"host µs for a call with a new length: median {median(microseconds):.0f}, longest {max(microseconds):.0f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (workload := Path(folder, "lengths.toml")).write_text(WORKLOAD)
        env = os.environ | {"KGEN_CACHE": f"{folder}/records.db", "TRITON_CACHE_DIR": f"{folder}/triton"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        start = time.perf_counter()
        command = [sys.executable, "-m", "kgen", "tune", "--workload", workload]
        output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
        summary = output.splitlines()[-1].partition(",")[0]
        print(f"kgen tune: {summary} in {time.perf_counter() - start:.0f} s", flush=True)
        subprocess.run([sys.executable, __file__, "serve"], env=env | {"KGEN_MODE": "frozen"}, check=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
