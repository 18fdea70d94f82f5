"""How a miss's lookup and `kgen cache list` grow with the database. It needs no GPU.

python benchmarks/cache_scale.py [RECORDS...]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kgen.cache.records import Bucket, Key, Record, Trial
from kgen.cache.store import Store

# Few, so that each has more records than `Store.near` returns: the worst case for a lookup.
FAMILIES = [(operator, dtype, "inner") for operator in ("softmax", "logsumexp") for dtype in ("bf16", "fp16")]
LOOKUPS, LISTINGS = 300, 3


def key(number: int, sizes: str) -> Key:
    return Key(*FAMILIES[number % len(FAMILIES)], sizes, "NVIDIA H100 80GB HBM3", "9.0", "3.6.0", "a" * 16, "b" * 16)


def entries(count: int) -> Iterator[tuple[Record, list[Trial]]]:
    configs = [json.dumps({"TILE": 256 << step, "num_warps": 4, "num_stages": 3}) for step in range(5)]
    trials = [Trial("inner_online", config, "lost" if at else "won", 5.0 + at) for at, config in enumerate(configs)]
    for number in range(count):
        winner = "inner_online", configs[0], 5.0, f"bf16[8, {number}]", "2026-01-01T00:00:00+00:00"
        yield Record(key(number, f"n={number}"), *winner), trials


def median_seconds(action: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(count: int, path: Path) -> str:
    store, chance = Store(path), random.Random(0)
    store.merge(entries(count))

    def look_up() -> None:
        number = chance.randrange(count or 1)
        absent = key(number, f"n={number} rows=1")
        assert store.find(absent) is None
        store.near(Bucket(*absent[:4]))

    def listing(*options: str) -> float:
        def run() -> None:
            command = [sys.executable, "-m", "kgen", "cache", "list", *options]
            subprocess.run(command, env=os.environ | {"KGEN_CACHE": str(path)}, stdout=subprocess.DEVNULL, check=True)

        return median_seconds(run, LISTINGS)

    lookup, size = median_seconds(look_up, LOOKUPS) * 1000, path.stat().st_size / 2**20
    return f"| {count:,} | {size:.0f} MiB | {lookup:.1f} ms | {listing():.2f} s | {listing('--json'):.2f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=int, nargs="*", default=[0, 10_000, 100_000])
    counts = parser.parse_args().records
    print("| records | file | lookup | `kgen cache list` | with `--json` |\n|--:|--:|--:|--:|--:|")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(count, Path(folder) / "records.db"), flush=True)


if __name__ == "__main__":
    main()
