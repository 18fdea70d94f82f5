"""The functions that `kgen bench fuse` measures: a sample of what users fuse."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kgen
from kgen.autotune import Buffer, Workload


def _on(*shape: int) -> list[Workload]:
    """The first is for host time, and for the interpreter."""
    return [Workload((8, 128), torch.bfloat16), Workload(shape, torch.bfloat16)]


def _with_frozen_teacher(workload: Workload) -> Sequence[Any]:
    return Buffer(workload.shape, workload.dtype), torch.empty(workload.shape, dtype=workload.dtype, device="meta"), 2.0


@kgen.fuse(workloads=_on(4096, 14336))
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return F.silu(a) * b


@kgen.fuse(workloads=_on(2048, 128256))
def entropy(logits: Tensor) -> Tensor:
    logp = torch.log_softmax(logits.float(), -1)
    return -(logp.exp() * logp).sum(-1)


@kgen.fuse(workloads=_on(2048, 128256), arguments=_with_frozen_teacher)
def kl_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    logp = torch.log_softmax(student.float() / temperature, -1)
    logq = torch.log_softmax(teacher.float() / temperature, -1)
    return (logq.exp() * (logq - logp)).sum(-1)


@kgen.fuse(workloads=_on(4096, 50257))
def capped_softmax(x: Tensor) -> Tensor:
    return torch.softmax(30 * torch.tanh(x.float() / 30), -1).to(x.dtype)


@kgen.fuse(workloads=_on(32, 192, 128, 128))
def channel_norm(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide / wide.norm(dim=1, keepdim=True)).to(x.dtype)
