"""The public function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune import Buffer
from kgen.ops.arguments import dense
from kgen.ops.calling import in_graph, new_seed, undrawn_seed
from kgen.ops.library import TorchOp
from kgen.ops.sample import operators
from kgen.ops.sample.options import checked_numbers


def _flatten(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, seed: Tensor | None) -> list[Any]:
    """A schema has no unions, so each option is a tensor, or else the number after it."""
    pairs = [(one, 0) if isinstance(one, Tensor) else (None, one) for one in (temperature, top_k, top_p)]
    return [logits, *(value for pair in pairs for value in pair), seed]


def _unflatten(logits: Tensor, *flat: Any) -> list[Any]:
    pairs = zip(flat[:-1:2], flat[1::2], strict=True)
    return [logits, *(number if tensor is None else tensor for tensor, number in pairs), flat[-1]]


SAMPLE = TorchOp(
    operators.SAMPLE,
    "Tensor logits, Tensor? temperatures, float temperature, Tensor? top_ks, int top_k, Tensor? top_ps, float top_p, "
    "Tensor? seed",
    lambda logits, *options: [Buffer(logits.shape[:-1], torch.int64)],
    flatten=_flatten,
    unflatten=_unflatten,
)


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
        if generator is not None:  # no graph can hold one
            return torch.compiler.disable(sample)(logits, temperature, top_k, top_p, generator=generator)
        return in_graph("sample", logits, temperature, top_k, top_p)
    return SAMPLE(*_prepare(logits, temperature, top_k, top_p, generator, new_seed))


def operator_arguments(
    logits: Any, temperature: Any = 1.0, top_k: Any = 0, top_p: Any = 1.0, *, generator: Any = None
) -> tuple[Any, ...]:
    return _prepare(logits, temperature, top_k, top_p, generator, undrawn_seed)


def _prepare(
    logits: Any, temperature: Any, top_k: Any, top_p: Any, generator: Any, make_seed: Callable[..., Tensor]
) -> tuple[Any, ...]:
    logits = dense("logits", logits)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if generator is not None and generator.device.type != logits.device.type:
        raise ValueError(f"generator is on {generator.device}, and the logits on {logits.device}")
    named = zip(("temperature", "top_k", "top_p"), checked_numbers(temperature, top_k, top_p), strict=True)
    options = [dense(name, option, logits) if isinstance(option, Tensor) else option for name, option in named]
    is_greedy = type(options[0]) is float and options[0] == 0
    return logits, *options, None if is_greedy else make_seed(logits.device, generator)
