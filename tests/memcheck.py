"""Runs every candidate of the named operators on ragged shapes, for compute-sanitizer to watch."""

import sys

import torch
from helpers import FLOATS, RAGGED, RAGGED_ON_GPU, forced

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named, operators

EVERYTHING = {"window": (90, 2), "causal_align": "bottom_right", "softcap": 9.0, "dropout_p": 0.1, "kv_lengths": True}
ATTENTION = [
    Workload((2, 6, 2, 197, 333, 64), torch.bfloat16, options={"is_causal": True}),
    Workload((2, 2, 2, 131, 77, 104), torch.float16, options={"mask": "additive", **EVERYTHING}),
    Workload((3, 3, 1, 3, 1001, 40), torch.float16, options={"mask": "boolean", "kv_lengths": True}),
    Workload((1, 2, 1, 37, 45, 19), torch.float32, options={"mask": "additive"}),
]
PAIRS = [
    Workload((2, 35, 3, 131, 77, 32), torch.bfloat16, options={"gate": True}),
    Workload((1, 3, 2, 70, 136, 8), torch.float16, options={"bias": "fp32", "mask": "additive"}),
    Workload((1, 5, 2, 37, 45, 19), torch.float32, options={"gate": True}),
]
ROWS = [Workload(shape, dtype, dim) for dtype in FLOATS for shape, dim in RAGGED + RAGGED_ON_GPU]
NORMS = [Workload(shape, torch.bfloat16, options={"residual": True}) for shape in [(37, 197), (700, 1000), (3, 16411)]]
FLOAT8 = [Workload(shape, torch.bfloat16, dim) for shape, dim in RAGGED + RAGGED_ON_GPU]
FLOAT8 += [Workload((3, 16411), torch.float32, options={"tensorwise": True})]
LOGITS = [Workload(shape, torch.bfloat16, options={"per_row": True}) for shape in [(3, 50257), (2, 1000), (5,)]]
LOSSES = [
    Workload(shape, torch.bfloat16, options={"weight": "fp32", "reduction": "none"})
    for shape in [(37, 197), (5, 24001), (3, 21, 13, 7), (2, 2100, 24), (2, 37, 16411)]
]
WORKLOADS = {
    "cross_entropy": LOSSES,
    "attention": ATTENTION,
    "pair_attention": PAIRS,
    "rms_norm": NORMS,
    "quantize_float8": FLOAT8,
    "sample": LOGITS,
}

for operator in map(operator_named, sys.argv[1:] or operators()):
    variants = []
    for workload in WORKLOADS.get(operator.name.partition(".")[0], ROWS):
        args = Job(operator, workload).task().random_arguments()
        if operator.name == "attention.backward":
            args[-1] = workload.options.get("mask") == "additive"
        variants += [candidate.variant for candidate, _ in forced(operator, *args)]
        torch.cuda.synchronize()
    print(f"{operator.name}: {len(variants)} candidates of {sorted(set(variants))}", flush=True)
