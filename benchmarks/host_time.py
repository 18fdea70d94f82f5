"""How long the host spends on a warm call, beside torch's same call. Run it on a GPU.

The inputs are so small that the GPU keeps up. It tunes into a database of its own.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import triton

import kgen
from kgen.bench.benchmark import Run
from kgen.bench.measure import time_on_host
from kgen.ops.attention.hopper import HOPPER
from kgen.ops.attention.op import Attention


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def with_backward(attend: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> Run:
    leaves, dout = [tensor.detach().requires_grad_() for tensor in tensors], tensors[0].flip(-1)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, dout)


def cases() -> Iterator[tuple[str, Run, Run]]:
    def both(ours: Callable[..., object], theirs: Callable[..., object], *args: object, **options: bool) -> list[Run]:
        return [partial(function, *args, **options) for function in (ours, theirs)]

    attention = kgen.attention, F.scaled_dot_product_attention
    x, labels = randn(8, 128), torch.randint(128, (8,), device="cuda")
    one, short, long = randn(1, 4, 1, 64), [randn(1, 4, 128, 64) for _ in "qkv"], [randn(1, 4, 4096, 64) for _ in "kv"]
    yield "softmax", *both(kgen.softmax, torch.softmax, x.float(), -1)
    yield "rms_norm", *both(kgen.rms_norm, F.rms_norm, x, (128,), randn(128))
    yield "cross_entropy", *both(kgen.cross_entropy, F.cross_entropy, x, labels)
    yield "decoding, 128 keys", *both(*attention, one, *short[1:])
    yield "decoding, 4096 keys", *both(*attention, one, *long)
    yield "decoding, with its backward pass", *(with_backward(function, one, *short[1:]) for function in attention)
    if torch.cuda.get_device_capability() == (9, 0):
        with mock.patch.object(Attention.operator, "variants", [HOPPER]):
            yield "prefill, `hopper` forced", *both(*attention, *short, is_causal=True)
            yield (
                "the same, with its backward pass",
                *(with_backward(partial(function, is_causal=True), *short) for function in attention),
            )


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    print("| call | kgen, µs | torch, µs | kgen / torch |\n|---|--:|--:|--:|")
    for name, ours, theirs in cases():
        torch.testing.assert_close(ours(), theirs(), rtol=2e-2, atol=2e-2)
        own, other = time_on_host({"kgen": ours, "torch": theirs}).values()
        print(f"| {name} | {own:.1f} | {other:.1f} | {own / other:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KGEN_CACHE"] = f"{folder}/records.db"
        main()
