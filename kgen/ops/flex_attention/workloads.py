"""The inputs that `kgen tune` prepares for and `kgen bench` measures. Shapes are as in kgen.ops.attention.workloads."""

from typing import Any

import torch

from kgen.autotune import Buffer, Workload
from kgen.fusion.scores.tracing import MASK_MODS, SCORE_MODS
from kgen.ops.arguments import choice, count
from kgen.ops.attention.workloads import shapes_of
from kgen.ops.flex_attention.captures import SLOTS, gathered
from kgen.ops.flex_attention.recipes import RECIPES
from kgen.strides import ceil_div

_HEAD_SIZES = {"alibi": 128, "documents": 128, "prefix": 128, "neighbourhood": 64, "table": 64, "causal": 128}

CASES = [Workload((1, 2, 1, 20, 20, 16), torch.bfloat16, options={"recipe": "alibi"})]  # for the interpreter
CASES += [Workload((2, 16, 8192, size), torch.bfloat16, options={"recipe": name}) for name, size in _HEAD_SIZES.items()]
CASES += [Workload((2, 16, 8192, 64), torch.bfloat16, options={"recipe": "table", "learned": True})]
EDGE_CASES = [
    Workload((1, 2, 1, 70, 77, 64), torch.bfloat16, options={"recipe": "alibi", "learned": True, "block_size": 48}),
    Workload((2, 1, 1, 67, 45, 104), torch.float16, options={"recipe": "table", "learned": True, "dropout_p": 0.1}),
    Workload((1, 3, 1, 3, 601, 40), torch.float32, options={"recipe": "documents"}),
]


def arguments(workload: Workload, recipe: str, block_size: int | None) -> dict[str, Any]:
    """Those that describe the tensors and the functions."""
    (query, key), cpu = shapes_of(workload), torch.device("cpu")
    size = 128 if block_size is None else max(count("block_size", block_size), 1)
    score_mod, mask_mod = choice("recipe", recipe, RECIPES)((*query[:3], key[2]), cpu)
    example = torch.empty(0, 0, 0, 0, dtype=workload.dtype, device=cpu)
    score, mask = gathered(SCORE_MODS, score_mod, example), gathered(MASK_MODS, mask_mod, example)
    tensors, floats, integers = (own + other for own, other in zip(score[1:], mask[1:], strict=True))
    indices = 1, 1, ceil_div(query[2], size), ceil_div(key[2], size)
    lists = {"counts": indices[:3], "indices": indices, "full_counts": indices[:3], "full_indices": indices}
    return {
        **dict.fromkeys(SLOTS),
        **{name: Buffer(tuple(one.shape), one.dtype) for name, one in zip(SLOTS, tensors, strict=False)},
        **{name: Buffer(shape, workload.dtype) for name, shape in (("query", query), ("key", key), ("value", key))},
        **{name: mask_mod and Buffer(shape, torch.int32) for name, shape in lists.items()},
        "score_mod": score[0],
        "mask_mod": mask[0],
        "floats": floats,
        "integers": integers,
        "block_size": (size, size) if mask_mod else (),
    }
