"""Generated kernels have no file, and must outlive Python's line cache, which any program may clear."""

import linecache

import pytest
import torch
import triton
from attention_helpers import qkv
from flex_helpers import check
from helpers import randn

import kgen


@pytest.fixture(autouse=True)
def cleared_after_each_kernel(monkeypatch):
    def jit(*args, original=triton.jit, **kwargs):
        kernel = original(*args, **kwargs)
        linecache.clearcache()
        return kernel

    monkeypatch.setattr(triton, "jit", jit)


def test_a_fused_function():
    fused, x = kgen.fuse(lambda x: x.sin() * x, name="forgotten"), randn(4, 40)
    torch.testing.assert_close(fused(x), x.sin() * x)


def test_a_score_function():
    def forgotten(score, batch, head, query, key):
        return score + (query - key) / 64

    check(*qkv(20, 30, 16), forgotten)
