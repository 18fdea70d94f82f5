"""Runs a model's rotary function as kgen's operator, once a comparison has shown which rotation it is."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen.integrations.patching import vocabulary
from kgen.integrations.patching.fusing import is_left_to_torch
from kgen.integrations.patching.methods import Left
from kgen.integrations.patching.probing import agree, drawn, of_all_magnitudes, probing
from kgen.ops.rotary.op import Rotary, is_swapped

NAME = re.compile(r"rotary|(^|_)rope(_|$)")
_PLAIN = type(None), bool, int, float, str

Inputs = tuple[tuple[torch.dtype, int, int], ...]
"""The dtype, the rank and the last size of the query, of the key if there is one, and of the two tables."""


class Form(NamedTuple):
    """The operator's arguments after its tensors."""

    heads_dim: int
    pairs: int
    adjacent: bool
    per_pair: bool
    swapped: bool = False
    dtype: torch.dtype = torch.float32


def function_called(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[_, _, _, *_]) if NAME.search(name):
            return name
    return None


def rotate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands for `function(query, [key,] cos, sin, ...)`."""
    if is_left_to_torch():
        return function(*args, **kwargs)
    count = 4 if len(args) > 3 and type(args[3]) is Tensor else 3
    tensors, options = args[:count], args[count:]
    if _suit_the_operator(tensors, (*options, *kwargs.values())):
        inputs = tuple([(one.dtype, one.ndim, one.shape[-1]) for one in tensors])
        if form := form_of(function, inputs, is_swapped(args[0]), *options, **kwargs):
            try:
                return Rotary.operator(args[0], args[1] if count == 4 else None, *tensors[-2:], *form)
            except (TypeError, ValueError):  # such as tables that broadcast over the tokens
                pass
    return function(*args, **kwargs)


def _suit_the_operator(tensors: Sequence[Any], options: Sequence[Any]) -> bool:
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.ndim < 3:
            return False
    for option in options:
        if type(option) not in _PLAIN:
            return False
    return tensors[0].ndim == 4 and not (tensors[-2].requires_grad or tensors[-1].requires_grad)


@lru_cache(256)
def form_of(function: Any, inputs: Inputs, swapped: bool, /, *options: Any, **named: Any) -> Form | None:
    """None unless one choice of the heads' dimension makes the operator do what the function does."""
    forms = []
    for heads_dim in 1, 2:
        with suppress(Left), probing():
            vocabulary.check(function, vocabulary.ROTATION, may_compare=False)
            tensors = _probes(inputs, swapped, heads_dim)
            forms += _matching(lambda *given: function(*given, *options, **named), tensors, inputs, heads_dim)[:1]
    return forms[0] if len(forms) == 1 else None


def _probes(inputs: Inputs, swapped: bool, heads_dim: int) -> list[Tensor]:
    def heads(count: int, size: int) -> Tensor:
        x = of_all_magnitudes(2, count, 7, size).transpose(1, heads_dim)
        return x.transpose(1, 2).contiguous().transpose(1, 2) if swapped else x.contiguous()

    if [ndim for _, ndim, _ in inputs] != [4] * (len(inputs) - 2) + [3, 3]:
        raise Left("its tensors have other ranks")
    rotated = [heads(count, size) for count, (_, _, size) in zip((10, 5), inputs[:-2], strict=False)]
    return rotated + [drawn(2, 7, columns).detach() for _, _, columns in inputs[-2:]]


def _matching(function: Callable[..., Any], tensors: list[Tensor], inputs: Inputs, heads_dim: int) -> list[Form]:
    *rotated, cos, sin = tensors
    outs = function(*(tensor.to(dtype) for tensor, (dtype, _, _) in zip(tensors, inputs, strict=True)))
    layouts = {(is_swapped(one), one.dtype) for one in tree_leaves(outs)}
    if (
        type(outs) is not (tuple if len(rotated) == 2 else Tensor)
        or len(layouts) > 1
        or any(one._version for one in tensors)
    ):
        return []

    def agrees(form: Form) -> bool:
        ours = Rotary(rotated[0], rotated[1] if rotated[1:] else None, cos, sin, *form)
        return 0 < 2 * form.pairs <= rotated[0].shape[-1] and agree(
            partial(function, *tensors), ours.reference, rotated
        )

    both, columns, (swapped, dtype) = (False, True), cos.shape[-1], layouts.pop()
    forms = (Form(heads_dim, *one) for one in (*product([columns // 2], both, both), *product([columns], both, [True])))
    return [form._replace(swapped=swapped, dtype=dtype) for form in forms if agrees(form)]


def compare(function: Callable[..., Any], call: ast.Call) -> None:
    """On guessed sizes, for the report. A real call is compared again, on its own."""
    vocabulary.check(function, vocabulary.ROTATION, may_compare=False)
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    count = min(4, sum(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters))
    named = {one.arg: one.value.value for one in call.keywords if one.arg and isinstance(one.value, ast.Constant)}
    guesses = (((torch.float32, 4, 16),) * (count - 2) + ((torch.float32, 3, columns),) * 2 for columns in (16, 8))
    if count < 3 or not any(form_of(function, inputs, False, **named) for inputs in guesses):
        raise Left("it is none of the rotations that kgen has")
