"""Builds a model with random weights from the classes that come with transformers, and runs one layer of each kind."""

import copy
import re
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

# Each could name a kernel on the Hub.
_IMPLEMENTATIONS = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_LAYER_NUMBER = re.compile(r".*(layer|block)_?(idx|id|index|num|number)")


def config_of(given: Mapping[str, Any]) -> Any:
    if (kind := str(given.get("model_type"))) not in transformers.CONFIG_MAPPING:
        remote = ", and kgen runs no remote code" * ("auto_map" in given)
        raise ValueError(f"transformers {transformers.__version__} has no `model_type` {kind!r}{remote}")
    return transformers.CONFIG_MAPPING[kind].from_dict(_cleaned(given))


def _cleaned(value: Any) -> Any:
    if not isinstance(value, dict):
        return [*map(_cleaned, value)] if isinstance(value, list) else value
    if value.keys() == {"__float__"}:  # as transformers saves an infinity
        return float(value["__float__"])
    return {key: _cleaned(one) for key, one in value.items() if not _IMPLEMENTATIONS.fullmatch(key)}


def class_of(config: Any) -> Any:
    """The one that the config names, or else that which the type is usually loaded as."""
    for name in config.architectures or ():
        if type(config) is getattr(kind := getattr(transformers, str(name), None), "config_class", None):
            return kind
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"]
    if getattr(config, "is_decoder", False) or getattr(config, "causal", False):
        tasks.remove("MASKED_LM")
    for table in *(getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks), transformers.MODEL_MAPPING:
        if type(config) in table:
            return kinds[0] if isinstance(kinds := table[type(config)], tuple) else kinds
    raise ValueError(f"transformers has no model for a {type(config).__name__} by itself")


def build(kind: Any, config: Any, dtype: torch.dtype, attention: str | None) -> Any:
    config = copy.deepcopy(config)
    if "Classification" in kind.__name__ and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # without one, a decoder refuses to classify a batch
    model = kind._from_config(config, dtype=dtype, attn_implementation=attention)
    _skip_repeated_layers(model)
    return model


class _Skipped(torch.nn.Module):
    """Stands for a layer, and gives what the one before it gave."""

    def __init__(self, layer: torch.nn.Module, latest: list[Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _latest=latest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._latest[0]


def _skip_repeated_layers(module: Any, config: Any = None) -> None:
    """The config keeps all its layers, since its lists, the masks and the cache go by their numbers."""
    config = getattr(module, "config", config)
    if isinstance(module, torch.nn.ModuleList) and all(map(_is_layer, module)):
        _skip_in(module, config)
    for child in module.children():
        _skip_repeated_layers(child, config)


def _skip_in(layers: torch.nn.ModuleList, config: Any) -> None:
    by_layer = [one for one in vars(config).values() if isinstance(one, list) and len(one) == len(layers)]
    by_layer = [one for one in by_layer if one != [*range(len(layers))]]  # such as "the layers that have experts"
    kinds, latest = set[Hashable](), list[Any]([None])
    for number, layer in enumerate(list(layers)):
        if (kind := (_likeness(layer), *(repr(one[number]) for one in by_layer))) in kinds:
            layers[number] = _Skipped(layer, latest)
        else:
            kinds.add(kind)
            layer.register_forward_hook(lambda layer, args, output: latest.__setitem__(0, output))


def _is_layer(module: torch.nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer) or type(module).__name__.endswith(("Layer", "Block"))


def _likeness(layer: torch.nn.Module) -> Hashable:
    def settings(module: torch.nn.Module) -> list[Any]:
        plain = [(name, one) for name, one in vars(module).items() if isinstance(one, int | float | str | tuple | None)]
        return [pair for pair in plain if not _LAYER_NUMBER.fullmatch(pair[0])]

    return repr([[(type(one), settings(one)) for one in layer.modules()], [one.shape for one in layer.parameters()]])
