"""How long a first attention call takes after an install: with a shipped hint, and nothing cached.

Run it on a GPU. Each call gets a new process, and its own database and Triton cache.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import kgen

# Batch, heads, key heads, length, head size and whether it is causal.
CASES = [(4, 32, 8, 4096, 128, True), (4, 32, 32, 4096, 64, False)]


def first_call(batch: int, heads: int, kv_heads: int, length: int, size: int, is_causal: bool) -> None:
    q, k, v = (
        torch.randn(batch, count, length, size, device="cuda", dtype=torch.bfloat16)
        for count in (heads, kv_heads, kv_heads)
    )
    torch.cuda.synchronize()
    start = time.perf_counter()
    kgen.attention(q, k, v, is_causal=is_causal, enable_gqa=True)
    torch.cuda.synchronize()
    print(f"{list(q.shape)}{', causal' * is_causal}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        first_call(*CASES[int(sys.argv[1])])
    else:
        for index in range(len(CASES)):
            with tempfile.TemporaryDirectory() as folder:
                caches = {"KGEN_CACHE": folder, "TRITON_CACHE_DIR": folder}
                subprocess.run([sys.executable, __file__, str(index)], env=os.environ | caches, check=True)
