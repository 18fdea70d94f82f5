"""The two things that transformers' attention interface cannot do.

It is not asked when a model picks a class of layer by the implementation's name, and it is not always told how the
caller packed the batch. Both are mended for a class of model when one of them first asks for "kgen".
"""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from kgen.integrations.huggingface.models import refusal
from kgen.integrations.huggingface.packing import Packing

_ARGUMENTS = (*Packing._fields, "attention_mask", "encoder_hidden_states")
_lock = threading.Lock()
_wrappers: set[Callable[..., Any]] = set()
_watched_configs: set[type] = set()
_thread = threading.local()
_thread.forward_pass = None  # or Dynamo would compile again once it had been set


class ForwardPass:
    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.model = model
        self.packing = Packing(*[arguments.get(name) for name in Packing._fields])
        self.callers_mask = arguments.get("attention_mask")
        self.has_encoder = arguments.get("encoder_hidden_states") is not None
        self.has_made_a_mask = False


def install() -> None:
    with _lock:
        choose = PreTrainedModel.get_correct_attn_implementation
        if getattr(choose, "tells_kgen", False):
            return

        @wraps(choose)
        def choose_and_prepare(model: Any, *args: Any, **kwargs: Any) -> str:
            if (implementation := choose(model, *args, **kwargs)) == "kgen":
                with _lock:
                    _refuse_in_tables(model)
                    _watched_configs.add(type(model.config))
                    _watch(type(model))
            return implementation

        choose_and_prepare.tells_kgen = True  # type: ignore[attr-defined]
        PreTrainedModel.get_correct_attn_implementation = choose_and_prepare  # type: ignore[method-assign, assignment]


def running() -> ForwardPass | None:
    """That of the innermost model on this thread. Checkpointing runs a layer again outside of it."""
    return getattr(_thread, "forward_pass", None)


@torch.compiler.assume_constant_result
def is_watched(config_class: type) -> bool:
    """It is not if "kgen" was written into a built model's config, or the layer is in no PreTrainedModel."""
    return config_class in _watched_configs


def _refuse_in_tables(model: Any) -> None:
    """Turns the KeyError of `ATTENTION_CLASSES[implementation]` into a refusal. Parts that use no table still work."""
    for name in {base.__module__ for base in type(model).__mro__}:
        for table in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if type(table) is dict and isinstance(layer := table.get("eager"), type):
                table.setdefault("kgen", partial(_refuse, layer.__name__))


def _refuse(layer: str, config: Any = None, *args: Any, **kwargs: Any) -> None:
    model_type = getattr(config, "model_type", None)
    cause = "has its own attention, with a class for each implementation"
    raise refusal(f"{model_type} ({layer})" if model_type else layer, cause)


def watch_class(kind: type) -> None:
    """Ahead of its models asking for "kgen". One that comes out of a pickle never does."""
    if issubclass(kind, PreTrainedModel):
        with _lock:
            _watched_configs.update(filter(None, [kind.config_class]))
            _watch(kind)


def _watch(kind: type) -> None:
    """Wraps the class's `forward`, since a hook would miss `model.forward(...)`, which PEFT calls."""
    owner: Any = next(base for base in kind.__mro__ if "forward" in vars(base))
    forward = vars(owner)["forward"]
    if owner is torch.nn.Module or forward in _wrappers or not inspect.isfunction(forward):
        return
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    # A vision tower is handed the text's arguments too, and they say nothing of its patches.
    takes_text = not {"input_ids", "position_ids"}.isdisjoint(one.name for one in parameters)
    places = [(name, names.index(name) if name in names else sys.maxsize) for name in _ARGUMENTS if takes_text]

    @wraps(forward)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != "kgen":
            return forward(self, *args, **kwargs)
        outer = running()
        arguments = {name: args[place] if place < len(args) else kwargs.get(name) for name, place in places}
        _thread.forward_pass = ForwardPass(self, arguments)
        try:
            return forward(self, *args, **kwargs)
        finally:
            _thread.forward_pass = outer

    watched.__code__ = watched.__code__.replace()  # type: ignore[attr-defined]  # Dynamo limits the compiles of each
    _wrappers.add(watched)
    owner.forward = watched
