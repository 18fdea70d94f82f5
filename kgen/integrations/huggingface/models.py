"""What a model's classes declare about its attention, and the error for one that kgen cannot run."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

_OTHER_IMPLEMENTATIONS = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"


def refusal(model: str, cause: str) -> ValueError:
    return ValueError(f'{model} {cause}, so it cannot take attn_implementation="kgen". Use "eager".')


def name_of(layer: Any) -> str:
    model_type = getattr(getattr(layer, "config", None), "model_type", None)
    return f"{model_type} ({type(layer).__name__})" if model_type else type(layer).__name__


# Dynamo runs these three as it traces, and does not look inside.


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
        if users := [model for model in models if model.config_class is base]:
            return all(any(getattr(model, flag, False) for flag in flags) for model in users)
    return False


def _subclasses(base: type) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
