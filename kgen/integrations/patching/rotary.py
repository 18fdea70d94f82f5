"""Runs a model's rotary function as kgen's operator, once a comparison has shown which rotation it is."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen.integrations.patching.fusing import is_left_to_torch
from kgen.integrations.patching.methods import Left
from kgen.integrations.patching.probing import agree, drawn, of_all_magnitudes, probing
from kgen.ops.rotary.op import Rotary, is_swapped

NAME = re.compile(r"rotary|(^|_)rope(_|$)")
Options = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""The arguments after the tensors: by place, and by name."""


class _Input(NamedTuple):
    dtype: torch.dtype
    ndim: int
    columns: int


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
    tensors, options = args[:count], (args[count:], tuple(kwargs.items()))
    is_plain = all([type(one) is Tensor for one in tensors]) and tensors[0].ndim == 4  # noqa: C419 (a list is faster)
    if is_plain and not (args[count - 1].requires_grad or args[count - 2].requires_grad):
        for option in (*options[0], *kwargs.values()):
            if option is not None and type(option) not in (int, bool, float, str):
                return function(*args, **kwargs)
        inputs = tuple([(one.dtype, one.ndim, one.shape[-1]) for one in tensors])
        if form := _form_of(function, inputs, is_swapped(tensors[0]), options):
            try:
                return Rotary.operator(*tensors[:-2], *(None,) * (4 - count), *tensors[-2:], *form)
            except (TypeError, ValueError):  # such as tables that broadcast over the tokens
                pass
    return function(*args, **kwargs)


@lru_cache(256)
def _form_of(function: Callable[..., Any], inputs: Any, swapped: bool, options: Options) -> tuple[Any, ...] | None:
    """The operator's arguments after its tensors, or None if no one choice of them does what the function does."""
    forms = {}
    for heads_dim in 1, 2:
        with suppress(Left), probing():
            forms[heads_dim] = next(_matches(function, [_Input(*one) for one in inputs], swapped, options, heads_dim))
    return forms.popitem()[1] if len(forms) == 1 else None


def _matches(
    function: Callable[..., Any], inputs: list[_Input], swapped: bool, options: Options, heads_dim: int
) -> Iterator[tuple[Any, ...]]:
    def heads(count: int, size: int) -> Tensor:
        x = of_all_magnitudes(2, count, 7, size).transpose(1, heads_dim)
        return x.transpose(1, 2).contiguous().transpose(1, 2) if swapped else x.contiguous()

    if [one.ndim for one in inputs] != [4] * (len(inputs) - 2) + [3, 3]:
        return
    rotated = [heads(count, one.columns) for count, one in zip((6, 3), inputs[:-2], strict=False)]
    tables = [drawn(2, 7, one.columns).detach() for one in inputs[-2:]]

    def original(*tensors: Tensor) -> Any:
        return function(*(one.clone() for one in tensors), *options[0], **dict(options[1]))

    typed = [tensor.to(one.dtype, copy=True) for tensor, one in zip((*rotated, *tables), inputs, strict=True)]
    before, outs = [one._version for one in typed], function(*typed, *options[0], **dict(options[1]))
    if type(outs) is not (tuple if len(rotated) == 2 else Tensor) or before != [one._version for one in typed]:
        return
    layouts = {(is_swapped(one), one.dtype) for one in tree_leaves(outs)}
    columns, both = inputs[-1].columns, (False, True)
    for pairs, adjacent, per_pair in (*product([columns // 2], both, both), *product([columns], both, [True])):
        if len(layouts) == 1 and 0 < 2 * pairs <= inputs[0].columns:
            form = heads_dim, pairs, adjacent, per_pair
            ours = Rotary(*(*rotated, None)[:2], *tables, *form, False, torch.float32)
            if agree(partial(original, *rotated, *tables), ours.reference, rotated):
                yield *form, *next(iter(layouts))


def compare(function: Callable[..., Any], call: ast.Call) -> None:
    """On guessed sizes, for the report. A real call is compared again, on its own."""
    with probing():
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        count = min(4, sum(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters))
    constants = [(one.arg, one.value.value) for one in call.keywords if isinstance(one.value, ast.Constant)]
    for columns in 16, 8:
        inputs = ((torch.float32, 4, 16),) * (count - 2) + ((torch.float32, 3, columns),) * 2
        if count > 2 and _form_of(function, inputs, False, ((), tuple(constants))):
            return
    raise Left("it is none of the rotations that kgen has")
