"""Lets a config's `pre_hook` shape the tensor descriptors that its binary is compiled for."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kgen.autotune.decorators.scratch import Copier
from kgen.runtime.call import Call
from kgen.runtime.compat import is_descriptor


def has_descriptor(call: Call) -> bool:
    return any(True for _ in _descriptors_in(call.arguments.values()))


def shaped_by_hooks(call: Call) -> Call:
    """The call with descriptors of its own, as its hooks leave them. A hook may also write, so it gets no real data."""
    try:
        rehearsal = _rehearse(call.substitute(_without_data))
    except KeyError:
        raise
    except Exception:  # it may have wanted to read a tensor
        rehearsal = _rehearse(call.substitute(Copier()))
    shaped = call.substitute(lambda value: value)
    for own, rehearsed in zip(_descriptors_in(shaped.arguments.values()), rehearsal, strict=True):
        vars(own).update(vars(rehearsed), base=own.base)
    return shaped


def _rehearse(call: Call) -> list[Any]:
    arguments = call.arguments
    descriptors = list(_descriptors_in(arguments.values()))
    for descriptor in descriptors:
        lists = {name: field.copy() for name, field in vars(descriptor).items() if isinstance(field, list)}
        vars(descriptor).update(lists)  # a hook may assign to `block_shape[0]`
    for hook in call.hooks:
        hook(arguments)
    return descriptors


def _without_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return Copier()(value)


def _descriptors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _descriptors_in(value)
        elif is_descriptor(value):
            yield value
