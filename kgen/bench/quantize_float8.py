"""The benchmark of float8 scaling."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.autotune import Workload
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, Verdict, compiled, copy_of
from kgen.ops.quantize_float8.op import LEAST_AMAX, QuantizeFloat8


def _torch(x: Tensor, dtype: torch.dtype, dim: int | None, power_of_2: bool) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(dtype).max
    peak = x.abs().max() if dim is None else x.abs().amax(dim, keepdim=True)
    scale = (largest / peak.double().clamp(min=LEAST_AMAX)).float()
    scale = scale.log2().floor().exp2() if power_of_2 else scale
    return (x.float() * scale).clamp(-largest, largest).to(dtype), scale


def _compiled(x: Tensor, *options: Any) -> Run | None:
    return partial(compiled(_torch, x, *options), x, *options) if x.is_cuda else None


def _judge(x: Tensor, dtype: torch.dtype, *options: Any) -> Judge:
    """kgen must match bit for bit, and a peer only be near."""

    def judge(result: Any, slack: float) -> Verdict:
        if slack == 1:
            return Verdict(QuantizeFloat8(x, dtype, *options).verify(*result))
        is_near = (result[0].float() / result[1] - x).abs().mean() <= torch.finfo(dtype).eps * x.abs().mean()
        return Verdict(None if is_near else "q / scale is far from the input")

    return judge


BENCHMARKS = {
    "quantize_float8": Benchmark(
        ours=lambda *args: partial(kgen.quantize_float8, *args),
        limit=lambda x, *options: copy_of(x.nbytes + x.numel(), x.device),
        peers={
            "torch": Peer(lambda *args: partial(_torch, *args)),
            "torch.compile": Peer(_compiled, compiles_ahead=True),
        },
        judge=_judge,
        is_case=lambda workload: True,
        host_workload=Workload((8, 128), torch.bfloat16),
        topic=lambda workload: "tensors and rows" if workload.dim == -1 else "columns",
    )
}
