"""Decorators that tune a Triton kernel, and the classes that define an operator."""

from kgen.autotune.decorators.autotuner import Autotuner, autotune
from kgen.autotune.decorators.heuristics import Heuristics, heuristics
from kgen.autotune.decorators.installation import install, uninstall
from kgen.autotune.decorators.libentry import LibEntry, libentry
from kgen.autotune.operators.conformance import check_operator
from kgen.autotune.operators.declaration import Problem, Variant, Workload
from kgen.autotune.operators.definition import Definition
from kgen.autotune.operators.operator import Operator
from kgen.autotune.operators.wrapper import wrapper
from kgen.runtime.buffer import Buffer
from kgen.runtime.device import current_gpu

__all__ = [
    "Autotuner",
    "Buffer",
    "Definition",
    "Heuristics",
    "LibEntry",
    "Operator",
    "Problem",
    "Variant",
    "Workload",
    "autotune",
    "check_operator",
    "current_gpu",
    "heuristics",
    "install",
    "libentry",
    "uninstall",
    "wrapper",
]
