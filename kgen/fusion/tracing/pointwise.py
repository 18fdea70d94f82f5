"""torch's elementwise functions. Most are written in torch, in terms of the simpler ones."""

import math
from functools import partial
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F

from kgen.fusion.ir.nodes import apply, kind_of
from kgen.fusion.tracing.errors import Refusal
from kgen.fusion.tracing.functions import FUNCTIONS, traces
from kgen.fusion.tracing.program import Number, fixed
from kgen.fusion.tracing.symbols import (
    Symbol,
    cast,
    comparison,
    declared_as,
    default_float,
    elementwise,
    like,
    node_of,
    promoted,
    result_of,
    tracer_of,
)

FLOAT32_MAX = torch.finfo(torch.float32).max
MOST_MULTIPLICATIONS = 16


def as_float(x: Symbol) -> Symbol:
    return x if x.declared.is_floating_point else declared_as(x, default_float(x.tracer))


def _of_floats(op: str, input: Symbol) -> Symbol:
    return elementwise(op, input, floats=True)


def _rounded(op: str, input: Symbol) -> Symbol:
    return elementwise(op, input) if input.declared.is_floating_point else like(input, input.node)


def _binary(op: str, input: Any, other: Any) -> Symbol:
    return elementwise(op, input, other, floats=op in ("xlogy", "atan2"))


def _compared(op: str, input: Symbol, other: Any) -> Symbol:
    return comparison(op, input, other)


def _logical(op: str, input: Symbol, other: Symbol) -> Symbol:
    return elementwise(op, cast(input, torch.bool), cast(other, torch.bool))


_TRIGONOMETRY = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
_OF_FLOATS = "exp exp2 expm1 log log2 log1p sqrt rsqrt sigmoid erf erfc erfinv"
_COMPARISONS = {"eq": "eq", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
FUNCTIONS |= {op: partial(_of_floats, op) for op in (*_OF_FLOATS.split(), *_TRIGONOMETRY)}
FUNCTIONS |= {f"{arc}{op}": partial(_of_floats, f"a{op}") for op in _TRIGONOMETRY for arc in ("a", "arc")}
FUNCTIONS |= {op: partial(_rounded, op) for op in ("floor", "ceil", "trunc", "round")}
FUNCTIONS |= {op: partial(_binary, op) for op in ("mul", "maximum", "minimum", "fmod", "xlogy", "atan2")}
FUNCTIONS |= {name: partial(_compared, op) for op, long in _COMPARISONS.items() for name in (op, long)}
FUNCTIONS |= {name: partial(_binary, op) for op in ("and", "or", "xor") for name in (op, f"bitwise_{op}")}
FUNCTIONS |= {f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor")}
_ALIASES = {"multiply": "mul", "expit": "sigmoid", "fix": "trunc", "arctan2": "atan2"}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
FUNCTIONS |= {
    **dict.fromkeys(["neg", "negative"], lambda input: elementwise("neg", input)),
    **dict.fromkeys(["abs", "absolute"], lambda input: elementwise("abs", input)),
    **dict.fromkeys(["sign", "sgn"], lambda input: elementwise("sign", input)),
    **dict.fromkeys(["invert", "bitwise_not"], lambda input: elementwise("not", input)),
    **dict.fromkeys(["pos", "positive"], lambda input: input),
    "logical_not": lambda input: ~cast(input, torch.bool),
    "reciprocal": lambda input: 1 / input,
    "square": lambda input: input**2,
    "log10": lambda input: input.log2() * math.log10(2),
    "frac": lambda input: input - input.trunc(),
    "isnan": lambda input: input != input,
    "isinf": lambda input: input.abs() == math.inf,
    "isposinf": lambda input: input == math.inf,
    "isneginf": lambda input: input == -math.inf,
    "isfinite": lambda input: input.abs() < math.inf,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 / tensor2,
    "ndtr": lambda input: 0.5 * torch.erfc(input * -math.sqrt(0.5)),
    "entr": lambda input: torch.where(input < 0, -math.inf, -torch.xlogy(input, input)),
    # Activations.
    "relu": lambda input: torch.where(input <= 0, 0, input),
    "relu6": lambda input: F.hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: torch.where(input > 0, input, input * negative_slope),
    "threshold": lambda input, threshold, value: torch.where(input <= threshold, value, input),
    "silu": lambda input: input * input.sigmoid(),
    "mish": lambda input: input * F.softplus(input).tanh(),
    "log_sigmoid": lambda input: -F.softplus(-input),
    "softsign": lambda input: input / (input.abs() + 1),
    "tanhshrink": lambda input: input - input.tanh(),
    "hardshrink": lambda input, lambd=0.5: torch.where(input.abs() <= lambd, 0, input),
    "softshrink": lambda input, lambd=0.5: torch.where(input.abs() <= lambd, 0, input - input.sign() * lambd),
    "hardsigmoid": lambda input: F.relu6(input + 3) / 6,
    "hardswish": lambda input: input * F.hardsigmoid(input),
    "elu": lambda input, alpha=1.0: torch.where(input > 0, input, alpha * input.clamp(max=0).expm1()),
    "celu": lambda input, alpha=1.0: torch.where(input > 0, input, alpha * (input.clamp(max=0) / alpha).expm1()),
    "selu": lambda input: 1.0507009873554805 * F.elu(input, 1.6732632423543772),
}


def is_literally(value: Any, number: float) -> bool:
    """A number that the program reads may differ in the next call."""
    return not isinstance(value, Number | Symbol) and value == number


@traces()
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return elementwise("add", input, other if is_literally(alpha, 1) else other * alpha)


@traces("sub", "subtract")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return elementwise("sub", input, other if is_literally(alpha, 1) else other * alpha)


@traces()
def _rsub(input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return _sub(other, input, alpha=alpha)


@traces("div", "divide", "truediv", "true_divide")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return elementwise("div", input, other, floats=True)
    if rounding_mode not in ("trunc", "floor"):
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    is_float = promoted(tracer_of((input, other)), (input, other)).is_floating_point
    if rounding_mode == "trunc":
        return elementwise("trunc", _div(input, other)) if is_float else elementwise("quotient", input, other)
    multiple = elementwise("sub", input, _remainder(input, other))
    return elementwise("round", _div(multiple, other)) if is_float else elementwise("quotient", multiple, other)


@traces("floordiv", "floor_divide")
def _floor_divide(input: Any, other: Any) -> Symbol:
    return _div(input, other, rounding_mode="floor")


@traces("remainder", "mod")
def _remainder(input: Any, other: Any) -> Any:
    """It has the divisor's sign, where fmod's has the dividend's."""
    rest = elementwise("fmod", input, other)
    return torch.where(rest.sign() * other < 0, rest + other, rest)


@traces()
def _pow(input: Any, exponent: Any) -> Any:
    if isinstance(exponent, Number) and isinstance(exponent, Integral):
        exponent = int(exponent)
    if isinstance(exponent, Symbol | Number) or not isinstance(input, Symbol):
        if not promoted(tracer_of((input, exponent)), (input, exponent)).is_floating_point:
            raise Refusal("an integer's exponent must be a plain number")
        return elementwise("pow", input, exponent)
    if exponent in (0.5, -0.5):
        return input.sqrt() if exponent > 0 else input.rsqrt()
    base = input if isinstance(exponent, Integral) else as_float(input)
    if exponent == 0 and not base.declared.is_floating_point:
        return torch.ones_like(base)
    if not 0 < abs(exponent) <= MOST_MULTIPLICATIONS or exponent != int(exponent):
        return elementwise("pow", base, exponent, floats=True)
    if exponent < 0:
        return 1 / _pow(base, -exponent)
    if exponent == 1:
        return base.clone()
    root = _pow(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


@traces()
def _where(condition: Symbol, input: Any, other: Any) -> Symbol:
    if condition.declared != torch.bool:
        raise ValueError(f"the condition must be boolean, not {condition.declared}")
    dtype = promoted(tracer := condition.tracer, (input, other))
    node = apply("where", condition.node, *(node_of(tracer, one, kind_of(dtype)) for one in (input, other)))
    return result_of((condition, input, other), node, dtype)


@traces()
def _masked_fill(input: Symbol, mask: Symbol, value: Any) -> Symbol:
    value = like(input, node_of(input.tracer, value, kind_of(input.declared)))
    return _where(mask, value, input)


@traces("clamp", "clip")
def _clamp(input: Symbol, min: Any = None, max: Any = None) -> Symbol:
    if min is None and max is None:
        raise ValueError("clamp needs min or max")
    above = input if min is None else elementwise("clamp_min", input, min)
    return above if max is None else elementwise("clamp_max", above, max)


FUNCTIONS["clamp_min"] = lambda input, min: _clamp(input, min=min)
FUNCTIONS["clamp_max"] = lambda input, max: _clamp(input, max=max)


@traces()
def _hardtanh(input: Symbol, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return torch.where(input <= min_val, min_val, torch.where(input >= max_val, max_val, input))


@traces()
def _nan_to_num(input: Symbol, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not input.declared.is_floating_point:
        return input.clone()
    largest = torch.finfo(input.declared).max
    finite = torch.where(input > largest, largest if posinf is None else posinf, input)
    finite = torch.where(input < -largest, -largest if neginf is None else neginf, finite)
    return torch.where(input != input, 0.0 if nan is None else nan, finite)


@traces()
def _lerp(input: Symbol, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both ends are exact."""
    share: Any = weight if isinstance(weight, Symbol) else input.new_tensor(weight, dtype=torch.float32)
    return torch.where(share < 0.5, input + weight * (end - input), end - (1 - weight) * (end - input))


@traces()
def _logit(input: Symbol, eps: Any = None) -> Any:
    share = input if eps is None else input.clamp(eps, 1 - eps)
    return (share / (1 - share)).log()


@traces()
def _logaddexp(input: Symbol, other: Symbol) -> Any:
    shift = torch.maximum(input, other).detach().clamp(-FLOAT32_MAX, FLOAT32_MAX)
    return shift + ((input - shift).exp() + (other - shift).exp()).log()


@traces()
def _softplus(input: Symbol, beta: Any = 1, threshold: Any = 20) -> Any:
    scaled = input * beta
    curve = _of_floats("softplus", scaled) / beta
    return curve if is_literally(threshold, 20) else torch.where(scaled > threshold, input, curve)


@traces()
def _gelu(input: Symbol, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "none":
        return 0.5 * input * (1 + torch.erf(input * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return input * torch.sigmoid(math.sqrt(8 / math.pi) * input * (1 + 0.044715 * (input * input)))


@traces()
def _dropout(input: Symbol, p: Any = 0.5, training: bool = True) -> Symbol:
    if training and fixed(p):
        raise Refusal("it draws random numbers; pass a mask in instead")
    return input
