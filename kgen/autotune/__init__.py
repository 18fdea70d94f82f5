"""Decorators that tune a Triton kernel, and the classes that declare an operator."""

from kgen.autotune.autotuner import Autotuner, autotune
from kgen.autotune.buffer import Buffer
from kgen.autotune.declaration import Problem, Variant, Workload
from kgen.autotune.entry import LibEntry, libentry
from kgen.autotune.layers import Heuristics, heuristics
from kgen.autotune.operator import Operator

__all__ = [
    "Autotuner",
    "Buffer",
    "Heuristics",
    "LibEntry",
    "Operator",
    "Problem",
    "Variant",
    "Workload",
    "autotune",
    "heuristics",
    "libentry",
]
