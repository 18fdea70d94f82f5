"""The inputs that `kgen tune` prepares for and `kgen bench` measures.

A shape is (batch, rows, heads, queries, keys, head size), or (rows, heads, length, head size) for short.
"""

import torch

from kgen.autotune import Workload

# Small enough for the interpreter.
SMALL = [(2, 1, 20, 8)]
EVOFORMER = [
    (1024, 8, 256, 8),  # the extra MSA stack
    (128, 8, 256, 32),  # MSA rows
    (384, 4, 384, 32),  # triangles
    (768, 4, 768, 32),
]
RAGGED = [(389, 4, 389, 32)]
LONG = [(2048, 4, 2048, 32)]

FORWARD = [Workload(shape, torch.bfloat16) for shape in SMALL + EVOFORMER + RAGGED]
BACKWARD = [*FORWARD, *(Workload(shape, torch.bfloat16) for shape in LONG)]


EDGE_CASES = [
    Workload((1, 3, 1, 67, 45, 32), torch.bfloat16, options={"gate": True}),
    Workload((1, 2, 1, 70, 72, 8), torch.float16, options={"bias": "fp32", "mask": "additive"}),
    Workload((1, 2, 2, 37, 21, 19), torch.float32, options={"gate": True}),
]


def sizes_of(workload: Workload) -> tuple[int, ...]:
    """Batch, rows, heads, queries, keys and head size."""
    shape = workload.shape
    if len(shape) not in (4, 6) or workload.dim != -1:
        raise ValueError(
            "pair_attention takes no dim, and a shape of rows x heads x length x head size, or of "
            f"batch x rows x heads x queries x keys x head size, not {workload}"
        )
    return shape if len(shape) == 6 else (1, *shape[:3], *shape[2:])
