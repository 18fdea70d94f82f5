"""A tuned fp16 matmul. Run it with `python examples/matmul.py`; without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl

from kgen.autotune import autotune, libentry

# Rows, columns and warps, the best guess for an H100 first.
TILES = [
    (128, 256, 8),
    (256, 128, 8),
    (128, 128, 4),
    (128, 128, 8),
    (64, 256, 4),
    (128, 64, 4),
    (64, 128, 4),
    (64, 64, 4),
]
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP": 8}, num_warps=warps, num_stages=stages)
    for m, n, warps in TILES
    for k, stages in [(64, 3), (64, 4), (32, 4), (32, 5)]
]


@libentry()
@autotune(
    CONFIGS,
    key=["M", "N", "K"],
    bucket={"M": triton.next_power_of_2},  # the number of tokens varies, and the weights do not
    reference=lambda args: {"c": args["a"] @ args["b"]},
)
@triton.jit
def matmul_kernel(
    a, b, c, M, N, K, stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    # Programs go down GROUP tiles before they go across, so that those running together share operands in L2.
    per_group = GROUP * tl.cdiv(N, BLOCK_N)
    top, within = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
    height = min(GROUP, tl.cdiv(M, BLOCK_M) - top)
    rows = (top + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = within // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)

    # Rows and columns past the edge wrap around, and are dropped at the store.
    a += (rows % M)[:, None] * stride_am + depth[None, :] * stride_ak
    b += depth[:, None] * stride_bk + (columns % N)[None, :] * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        live = depth < K - step * BLOCK_K
        total = tl.dot(tl.load(a, live[None, :], 0.0), tl.load(b, live[:, None], 0.0), total)
        a += BLOCK_K * stride_ak
        b += BLOCK_K * stride_bk
    c += rows[:, None] * stride_cm + columns[None, :] * stride_cn
    tl.store(c, total.to(tl.float16), (rows < M)[:, None] & (columns < N)[None, :])


def grid(meta):
    # On the host, `triton.cdiv` costs far more than the division does.
    return (-(-meta["M"] // meta["BLOCK_M"]) * -(-meta["N"] // meta["BLOCK_N"]),)


def matmul(a: torch.Tensor, b: torch.Tensor, kernel=matmul_kernel) -> torch.Tensor:
    """For matrices of fewer than 2**31 elements."""
    (M, K), (rows_of_b, N) = a.shape, b.shape
    if rows_of_b != K or not a.dtype == b.dtype == torch.float16:
        raise ValueError(f"expected fp16 [M, K] and [K, N], not {a.dtype} {[M, K]} and {b.dtype} {[rows_of_b, N]}")
    c = a.new_empty(M, N)
    kernel[grid](a, b, c, M, N, K, *a.stride(), *b.stride(), *c.stride())
    return c


if __name__ == "__main__":
    device, (M, N, K) = ("cuda", (1000, 1024, 512)) if torch.cuda.is_available() else ("cpu", (50, 48, 40))
    a, b = torch.randn(M, K, device=device).half(), torch.randn(K, N, device=device).half()
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=2e-3, atol=2e-3)
    print(f"best of {len(CONFIGS)} configs: {matmul_kernel.best_config}")
