"""The benchmark of sampling."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.autotune import Workload
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, Verdict
from kgen.ops.sample.op import NUCLEUS, SPREAD, Sample


def by_sorting(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """With a top-k, only those are sorted. It drops ties with the last kept. `multinomial` would be slower."""
    if not temperature:
        return logits.argmax(-1)
    scaled = logits.float() / temperature
    falling, order = scaled.topk(top_k) if 0 < top_k < logits.shape[-1] else scaled.sort(descending=True)
    weights = falling.softmax(-1)
    if top_p < 1:
        weights = weights.masked_fill(weights.cumsum(-1) - weights > top_p, 0)
    return order.gather(-1, (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)).squeeze(-1)


def _torch(*args: Any) -> Run | None:
    return None if any(map(torch.is_tensor, args[1:4])) else partial(by_sorting, *args[:4])


def _judge(*args: Any) -> Judge:
    return lambda tokens, slack: Verdict(Sample(*args).verify(tokens))


def _spread(workload: Workload, logits: Tensor, *options: Any) -> None:
    logits.mul_(workload.options.get("spread", SPREAD) / SPREAD)


def _topic(workload: Workload) -> str:
    spread = workload.options.get("spread", SPREAD)
    kind = "" if math.isclose(spread, SPREAD) else ", flat" if spread < SPREAD else ", peaked"
    return ("top-k and top-p" if workload.options.get("top_k") else "top-p") + kind


BENCHMARKS = {
    "sample": Benchmark(
        ours=lambda *args: partial(kgen.sample, *args[:4]),
        limit=lambda logits, *options: ("sum", logits.sum),
        peers={"torch": Peer(_torch)},
        judge=_judge,
        is_case=lambda workload: True,
        host_workload=Workload((1, 128), torch.bfloat16, options=NUCLEUS),
        topic=_topic,
        condition=_spread,
    )
}
