"""Finds an architecture's class, and builds it with weights on which a wrong mask shows."""

import copy
import importlib
import pkgutil
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

MOST_PARAMETERS = 70_000_000
# Those that can generate come first.
TASKS = ["IMAGE_TEXT_TO_TEXT_", "SEQ_TO_SEQ_CAUSAL_LM_", "SPEECH_SEQ_2_SEQ_", "CAUSAL_LM_", ""]


def model_types() -> list[str]:
    return sorted(CONFIG_MAPPING_NAMES)


def classes(model_type: str) -> list[Any]:
    """The models that take this type's config, the likeliest first."""
    config, found = CONFIG_MAPPING[model_type], []
    for task in TASKS:
        names = getattr(modeling_auto, f"MODEL_FOR_{task}MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES")
        name = names.get(model_type, ())
        found += [getattr(transformers, one, None) for one in ([name] if isinstance(name, str) else name)]
    package = importlib.import_module(config.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.startswith("modeling_"):
            found += vars(importlib.import_module(f"{package.__name__}.{module.name}")).values()
    found = [one for one in found if isinstance(one, type) and issubclass(one, transformers.PreTrainedModel)]
    found = [one for one in dict.fromkeys(found) if one.forward is not torch.nn.Module.forward]
    return [one for one in found if config in (one.config_class, one.__init__.__annotations__.get("config"))] or [
        one for one in found if model_type in modeling_auto.MODEL_MAPPING_NAMES
    ][:1]


def build(kind: Any, config: Any, implementation: str) -> Any:
    """The same weights each time."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.ndim > 1 and weight[0].numel() > 1:
                weight.normal_(
                    std=(weight[0].numel() if weight.ndim > 3 or "conv" in name else weight.shape[-1]) ** -0.5
                )
            elif weight.abs().max() < 0.005:  # a gate or a layer's scale, which would hide the attention behind it
                weight.normal_(std=0.3)
    return model.eval()


def check_size(kind: Any, config: Any) -> None:
    with torch.device("meta"):
        model = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
    if (count := sum(weight.numel() for weight in model.parameters())) > MOST_PARAMETERS:
        raise MemoryError(f"it has {count} parameters")
