"""The public function."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.ops.arguments import dense
from kgen.ops.calling import run
from kgen.ops.sample.operators import SAMPLE
from kgen.ops.sample.options import checked_numbers


def sample(
    logits: Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws one int64 token from [vocabulary] logits, or one for each of [rows, vocabulary].

    Each option is a number, or a tensor with a value for each row. They apply in this order.

    Args:
        temperature: Divides the logits. 0 is argmax, with the lowest index on ties.
        top_k: Keeps the k largest, and any tied with the last of them. 0 keeps all.
        top_p: Keeps those up to the first whose running sum of probability exceeds p, and any tied with it.
    """
    if is_dynamo_compiling():
        return torch.compiler.disable(sample)(logits, temperature, top_k, top_p, generator=generator)
    args = operator_arguments(logits, temperature, top_k, top_p, generator=generator)
    if (seed := args[-1]) is not None:
        seed.random_(generator=generator)
    return run(SAMPLE, args)


def operator_arguments(
    logits: Any, temperature: Any = 1.0, top_k: Any = 0, top_p: Any = 1.0, *, generator: Any = None
) -> tuple[Any, ...]:
    """It draws no seed."""
    logits = dense("logits", logits)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if generator is not None and generator.device.type != logits.device.type:
        raise ValueError(f"generator is on {generator.device}, and the logits on {logits.device}")
    named = zip(("temperature", "top_k", "top_p"), checked_numbers(temperature, top_k, top_p), strict=True)
    options = [dense(name, option, logits) if isinstance(option, Tensor) else option for name, option in named]
    is_greedy = type(options[0]) is float and options[0] == 0
    return logits, *options, None if is_greedy else torch.empty((), dtype=torch.int64, device=logits.device)
