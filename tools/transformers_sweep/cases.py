"""The ways in which each model is called. A case takes a model and gives the tensors to compare."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tools.transformers_sweep.inputs import Inputs, padded

Case = Callable[[Any], list[Tensor]]
DOCUMENTS = [5, 7]


def cases(model: Any, inputs: Inputs) -> dict[str, Case]:
    names = inspect.signature(model.forward).parameters
    generates = model.can_generate()
    batches = {"unpadded": inputs, "padded": padded(inputs, left=generates and "decoder_input_ids" not in names)}
    found: dict[str, Case] = {}
    for label, batch in batches.items():
        if batch is None:
            continue
        found[label] = partial(forward, inputs=batch)
        if "logits_to_keep" in names:
            found[f"{label}, logits_to_keep"] = partial(forward, inputs=batch | {"logits_to_keep": 3})
        for cache in ("dynamic", "static") if generates else ():
            found[f"{label}, {cache} cache"] = partial(generate, inputs=batch, cache=cache)
    return found


def forward(model: Any, inputs: Inputs) -> list[Tensor]:
    torch.manual_seed(2)
    outputs = _tensors(model(**_copied(inputs)))
    if (mask := inputs.get("attention_mask")) is None:
        return outputs
    # What a model gives for a padding token means nothing.
    return [output[mask.bool()] if output.shape[:2] == mask.shape else output for output in outputs]


def generate(model: Any, inputs: Inputs, cache: str) -> list[Tensor]:
    options: dict[str, Any] = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True, "use_cache": True}
    options |= {"cache_implementation": cache} if cache == "static" else {}
    options |= {"decoder_start_token_id": 2} if model.config.is_encoder_decoder else {}
    torch.manual_seed(2)
    return list(model.generate(**_copied(inputs) | options).logits)


def documents(model: Any, ids: Tensor, packed: bool) -> list[Tensor]:
    """Two documents, in one row or each alone."""
    parts = ids[:1, : sum(DOCUMENTS)].split(DOCUMENTS, 1)
    rows = [(part, torch.arange(part.shape[1], device=ids.device)[None]) for part in parts]
    if packed:
        rows = [(torch.cat(parts, 1), torch.cat([positions for _, positions in rows], 1))]
    return [torch.cat([_tensors(model(input_ids=row, position_ids=positions))[0] for row, positions in rows], 1)]


def _copied(inputs: Inputs) -> Inputs:
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    if isinstance(output, Mapping):
        output = [value for name, value in output.items() if not name.endswith(("attentions", "kv_states"))]
    return [tensor for part in output for tensor in _tensors(part)] if isinstance(output, list | tuple) else []
