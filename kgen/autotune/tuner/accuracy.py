"""Judges a result against a float64 reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Float32 and float64 are summed in their own precision, and in another order than torch's.
ROUNDING_STEPS = {torch.float32: 32, torch.float64: 256}


class Expectation:
    """Allows twice the error of torch's own result, plus rounding in its dtype, relative to the size of the output."""

    def __init__(self, reference: Callable[..., Any], args: Sequence[Any]) -> None:
        natives = as_tuple(reference(*args))
        # What overflows in torch's own dtype is expected to overflow.
        self._exact = [
            exact.where(native.isfinite(), native)
            for native, exact in zip(natives, as_tuple(reference(*map(_widened, args))), strict=True)
        ]
        self._dtypes = [native.dtype for native in natives]
        self._torch_errors = [errors_of(native, exact) for native, exact in zip(natives, self._exact, strict=True)]

    def fault(self, outputs: Sequence[torch.Tensor], slack: float = 1) -> str | None:
        for output, exact, torch_errors, dtype in zip(
            outputs, self._exact, self._torch_errors, self._dtypes, strict=True
        ):
            if output.shape != exact.shape:
                return f"its shape is {list(output.shape)}, and the reference's {list(exact.shape)}"
            if not output.is_floating_point():
                if not torch.equal(output, exact):
                    return "its integers differ from the reference's"
                continue
            special = ~exact.isfinite()
            if not output.double().isclose(exact, rtol=0, atol=0, equal_nan=True)[special].all():
                return "it differs where the reference is infinite or NaN"
            limits = torch.finfo(dtype)
            step = exact.masked_fill(special, 0).abs().clamp(min=limits.tiny) * limits.eps
            allowed = slack * (2 * torch_errors + ROUNDING_STEPS.get(dtype, 1) * _norms(step))
            errors = errors_of(output, exact)
            if not (errors <= allowed).all():
                return f"its error is {(errors / allowed).max():.3g} times what is allowed"
        return None


def as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def errors_of(output: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return _norms((output.double() - exact).masked_fill(~exact.isfinite(), 0))


def _norms(values: torch.Tensor) -> torch.Tensor:
    """The largest, which shows one bad element, and the sum, which shows many small ones."""
    magnitudes = values.abs()
    return torch.stack([magnitudes.max() if values.numel() else magnitudes.sum(), magnitudes.sum()])
