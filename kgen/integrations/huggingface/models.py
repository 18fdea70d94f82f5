"""What a model's classes declare about its attention, and the error for one that kgen cannot run."""

from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

_OTHER_IMPLEMENTATIONS = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"
_causal_models: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()


def refusal(model: str, cause: str, advice: str = 'Use "eager".') -> ValueError:
    return ValueError(f'{model} {cause}, so it cannot take attn_implementation="kgen". {advice}')


def type_of(layer: Any) -> str | None:
    return getattr(getattr(layer, "config", None), "model_type", None)


def name_of(layer: Any) -> str:
    return f"{model_type} ({type(layer).__name__})" if (model_type := type_of(layer)) else type(layer).__name__


def is_causal_with_no_mask(layer: Any) -> bool:
    config, says = getattr(layer, "config", None), getattr(layer, "is_causal", None)
    if says is None:  # "sdpa" takes that for True, and "eager" for False
        return config is None or supports_sdpa(type(config))
    return bool(says) and not _is_eager_only(type(layer))


def has_causal_layers(model: torch.nn.Module) -> bool:
    def look() -> bool:
        return any(getattr(layer, "is_causal", False) is True for layer in model.modules())

    if torch.compiler.is_compiling():
        return look()
    if model not in _causal_models:
        _causal_models[model] = look()
    return _causal_models[model]


# Dynamo runs these as it traces, and does not look inside.


@torch.compiler.assume_constant_result
def has_own_attention(model_type: str) -> bool:
    return not _can_switch(MODEL_MAPPING_NAMES.get(model_type))


@torch.compiler.assume_constant_result
def takes_boolean_masks(config_class: type) -> bool:
    """A model written for "eager" alone may add its mask to scores itself."""
    return _declares(config_class, _OTHER_IMPLEMENTATIONS)


@torch.compiler.assume_constant_result
def supports_sdpa(config_class: type) -> bool:
    return _declares(config_class, _OTHER_IMPLEMENTATIONS[:1])


@torch.compiler.assume_constant_result
def _is_eager_only(layer_class: type) -> bool:
    """In those of transformers' own models nothing reads `is_causal`, so it may be wrong."""
    return layer_class.__module__.startswith("transformers.") and not _has_other_implementations(layer_class.__module__)


@cache
def _has_other_implementations(module: str) -> bool:
    models = [model for model in _subclasses(transformers.PreTrainedModel) if model.__module__ == module]
    return not models or any(getattr(model, flag, False) for model in models for flag in _OTHER_IMPLEMENTATIONS)


@cache
def _can_switch(class_name: Any) -> bool:
    model = getattr(transformers, str(class_name), None)
    return model is None or model._can_set_attn_implementation()


@cache
def _declares(config_class: type, flags: tuple[str, ...]) -> bool:
    """Whether every model of this config, or else of the nearest one that it derives from, has one of the flags."""
    models = list(_subclasses(transformers.PreTrainedModel))
    for base in config_class.__mro__:
        if base is transformers.PreTrainedConfig:
            break
        users = [model for model in models if model.config_class is base]
        # The config of a part of a model, such as its vision tower.
        users = users or [model for model in models if base in getattr(model.config_class, "sub_configs", {}).values()]
        if users:
            return all(any(getattr(model, flag, False) for flag in flags) for model in users)
    return False


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
