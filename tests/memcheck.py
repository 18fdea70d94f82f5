"""Runs every candidate of the named operators on ragged shapes, for compute-sanitizer to watch."""

import sys

import torch
from helpers import FLOATS, RAGGED, RAGGED_ON_GPU, forced

from kgen.autotune import Workload
from kgen.autotune.ahead import Job
from kgen.ops.registry import operator_named, operators

for operator in map(operator_named, sys.argv[1:] or operators()):
    for dtype in FLOATS:
        variants = []
        for shape, dim in RAGGED + RAGGED_ON_GPU:
            args = Job(operator, Workload(shape, dtype, dim)).task().random_arguments()
            variants += [candidate.variant for candidate, _ in forced(operator, *args)]
        torch.cuda.synchronize()
        print(f"{operator.name} {dtype}: {len(variants)} candidates of {len(set(variants))} variants", flush=True)
