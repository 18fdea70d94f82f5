"""Each elementwise operation of a graph: how Triton spells it, how torch computes it, and its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kgen.fusion.ir.nodes import Node, apply, compare, constant, where

TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)


class Operation(NamedTuple):
    triton: str
    """A format for its arguments, and for its `dtype`."""
    torch: Callable[..., Any]
    derivative: Callable[..., Any] | None = None
    """From the result's gradient, the result and the arguments to each argument's gradient. None passes on none."""
    is_step: bool = False
    """The last bit of an argument can change the result by much."""

    @property
    def arity(self) -> int:
        return sum(f"{{{place}}}" in self.triton for place in range(3))


def _libdevice(name: str, derivative: Callable[..., Any]) -> Operation:
    return Operation(f"maths.libdevice.{name}({{0}})", getattr(torch, name), derivative)


def _staircase(triton: str, function: Callable[..., Any]) -> Operation:
    return Operation(triton, function, lambda g, *rest: constant(0), is_step=True)


def _comparison(sign: str, function: Callable[..., Any]) -> Operation:
    return Operation(f"{{0}} {sign} {{1}}", function, is_step=True)


def _of_quotient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return g / b, -(g * y) / b


def _of_extreme(loses: str) -> Callable[..., Any]:
    def derivative(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
        share = where(compare("eq", a, b), g * 0.5, g)
        return where(compare(loses, a, b), 0, share), where(compare(loses, b, a), 0, share)

    return derivative


def _of_clamp(kept: str, clamped: str) -> Callable[..., Any]:
    return lambda g, y, x, bound: (where(compare(kept, x, bound), g, 0), where(compare(clamped, x, bound), g, 0))


def _of_power(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    by_base = where(compare("eq", exponent, 0), 0, g * exponent * apply("pow", base, exponent - 1))
    is_flat = apply("and", compare("eq", base, 0), compare("ge", exponent, 0))
    return by_base, g * where(is_flat, 0, y * apply("log", base))


def _of_xlogy(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return where(apply("and", compare("eq", a, 0), compare("le", b, 0)), 0, apply("xlogy", g, b)), g * a / b


_MAXIMUM = "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"

OPERATIONS = {
    "add": Operation("{0} + {1}", torch.add, lambda g, y, a, b: (g, g)),
    "sub": Operation("{0} - {1}", torch.sub, lambda g, y, a, b: (constant(0), None) if a is b else (g, -g)),
    "mul": Operation("{0} * {1}", torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "mul_rn": Operation("maths.mul_rn({0}, {1})", torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": Operation("{0} / {1}", torch.div, _of_quotient),
    "div_rn": Operation("tl.div_rn({0}, {1})", torch.div, _of_quotient),
    "neg": Operation("-1 * {0}", torch.neg, lambda g, y, x: -g),  # Triton's minus loses the sign of a zero
    "abs": Operation("tl.abs({0})", torch.abs, lambda g, y, x: g * apply("sign", x)),
    "maximum": Operation(_MAXIMUM, torch.maximum, _of_extreme("lt")),
    "minimum": Operation(_MINIMUM, torch.minimum, _of_extreme("gt")),
    "clamp_min": Operation(_MAXIMUM, torch.maximum, _of_clamp("ge", "lt")),
    "clamp_max": Operation(_MINIMUM, torch.minimum, _of_clamp("le", "gt")),
    "where": Operation(
        "tl.where({0}, {1}, {2})", torch.where, lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))
    ),
    "exp": Operation("maths.exp({0})", torch.exp, lambda g, y, x: g * y),
    "exp2": Operation("tl.exp2({0})", torch.exp2, lambda g, y, x: g * y * math.log(2)),
    "log": Operation("tl.log({0})", torch.log, lambda g, y, x: g / x),
    "log2": Operation("tl.log2({0})", torch.log2, lambda g, y, x: g / (x * math.log(2))),
    "xlogy": Operation("maths.xlogy({0}, {1})", torch.xlogy, _of_xlogy),
    "pow": Operation("maths.libdevice.pow({0}, {1})", torch.pow, _of_power),
    "sqrt": Operation("tl.sqrt({0})", torch.sqrt, lambda g, y, x: g / (y * 2)),
    # The last step of a norm or a standard deviation, whose gradient at 0 is 0.
    "root": Operation("tl.sqrt({0})", torch.sqrt, lambda g, y, x: where(compare("eq", y, 0), 0, g / (y * 2))),
    "rsqrt": Operation("tl.rsqrt({0})", torch.rsqrt, lambda g, y, x: g * y * -0.5 * y * y),
    "sigmoid": Operation("maths.sigmoid({0})", torch.sigmoid, lambda g, y, x: g * (y * (1 - y))),
    "tanh": Operation("maths.tanh({0})", torch.tanh, lambda g, y, x: g * (1 - y * y)),
    "softplus": Operation(
        "maths.softplus({0})", lambda x: torch.logaddexp(x, x.new_zeros(())), lambda g, y, x: g * apply("sigmoid", x)
    ),
    "erf": Operation("tl.erf({0})", torch.erf, lambda g, y, x: g * TWO_OVER_ROOT_PI * apply("exp", -x * x)),
    "erfc": _libdevice("erfc", lambda g, y, x: g * -TWO_OVER_ROOT_PI * apply("exp", -x * x)),
    "erfinv": _libdevice("erfinv", lambda g, y, x: g / TWO_OVER_ROOT_PI * apply("exp", y * y)),
    "expm1": _libdevice("expm1", lambda g, y, x: g * (y + 1)),
    "log1p": _libdevice("log1p", lambda g, y, x: g / (x + 1)),
    "sin": _libdevice("sin", lambda g, y, x: g * apply("cos", x)),
    "cos": _libdevice("cos", lambda g, y, x: -g * apply("sin", x)),
    "tan": _libdevice("tan", lambda g, y, x: g * (y * y + 1)),
    "asin": _libdevice("asin", lambda g, y, x: g * apply("rsqrt", 1 - x * x)),
    "acos": _libdevice("acos", lambda g, y, x: -g * apply("rsqrt", 1 - x * x)),
    "atan": _libdevice("atan", lambda g, y, x: g / (x * x + 1)),
    "sinh": _libdevice("sinh", lambda g, y, x: g * apply("cosh", x)),
    "cosh": _libdevice("cosh", lambda g, y, x: g * apply("sinh", x)),
    "asinh": _libdevice("asinh", lambda g, y, x: g * apply("rsqrt", x * x + 1)),
    "acosh": _libdevice("acosh", lambda g, y, x: g * apply("rsqrt", x * x - 1)),
    "atanh": _libdevice("atanh", lambda g, y, x: g / (1 - x * x)),
    "atan2": Operation(
        "maths.libdevice.atan2({0}, {1})",
        torch.atan2,
        lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    ),
    "fmod": Operation(
        "maths.fmod({0}, {1})",
        torch.fmod,
        lambda g, y, a, b: (g, -g * apply("trunc", apply("div_rn", a, b))),
        is_step=True,
    ),
    "quotient": Operation("{0} // {1}", lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "floor": _staircase("tl.floor({0})", torch.floor),
    "ceil": _staircase("tl.ceil({0})", torch.ceil),
    "trunc": _staircase("maths.libdevice.trunc({0})", torch.trunc),
    "round": _staircase("maths.libdevice.rint({0})", torch.round),
    "sign": _staircase("maths.sign({0})", torch.sign),
    "eq": _comparison("==", torch.eq),
    "ne": _comparison("!=", torch.ne),
    "lt": _comparison("<", torch.lt),
    "le": _comparison("<=", torch.le),
    "gt": _comparison(">", torch.gt),
    "ge": _comparison(">=", torch.ge),
    "and": Operation("{0} & {1}", torch.bitwise_and),
    "or": Operation("{0} | {1}", torch.bitwise_or),
    "xor": Operation("{0} ^ {1}", torch.bitwise_xor),
    "not": Operation("~{0}", torch.bitwise_not),
    "nan_if_infinite": Operation(
        "online_softmax.nan_if_infinite({0})", lambda x: x.masked_fill(x == math.inf, math.nan), lambda g, y, x: g
    ),
    "detach": Operation("{0}", torch.detach),
    "to_float": Operation("{0}.to(tl.float32)", lambda x, floats: x.to(floats)),
    "to_int": Operation("{0}.to(tl.{dtype}).to(tl.int64)", lambda x, dtype: x.to(dtype).long(), is_step=True),
    "to_half": Operation(
        "narrowed({0}, tl.{dtype}).to(tl.float32)", lambda x, dtype: x.to(dtype).to(x.dtype), lambda g, y, x: g
    ),
}
