"""Runs an operator's candidates under NVIDIA's compute-sanitizer, which sees every access outside a tensor."""

import importlib
import inspect
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch

from kgen.autotune.operators.defined import DefinedOperator
from kgen.autotune.operators.operator import declared
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.contest import load_error
from kgen.runtime.call import Call
from kgen.runtime.device import default_device

_WATCHED = "_KGEN_UNDER_MEMCHECK"


def is_watched() -> bool:
    """Whether this is the sanitizer's process, in which a user's script must not start its checks again."""
    return _WATCHED in os.environ


def faults(operator: DefinedOperator, tasks: Sequence[OperatorTask]) -> Iterator[str]:
    """The sanitizer can only watch a process that it starts, and that process imports the operator anew."""
    module, file = operator.definition.__module__, inspect.getfile(operator.definition.reference)
    if (sanitizer := shutil.which("compute-sanitizer")) is None or not os.path.isfile(file):
        cause = "its definition is in no file" if sanitizer else "compute-sanitizer is not on the PATH"
        message = f"kgen has not checked the memory accesses of {operator.name}: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return
    calls = [call for task in tasks for one in task.candidates if load_error(one) is None for call in one.calls]
    names = sorted({call.kernel.__name__ for call in calls if isinstance(call, Call)})
    filters = [word for name in names for word in ("--kernel-name", f"kne={name}")]
    # Triton 3.8 tries calls that older drivers refuse, which the sanitizer would count as faults.
    options = ["--error-exitcode=1", "--print-limit=3", "--report-api-errors=no", *filters]
    command = [sanitizer, *options, sys.executable, "-m", __name__, module, file, operator.name]
    # With torch's caching allocator, an access past one tensor would land in memory that looks valid.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path), _WATCHED: "1"}
    arguments = pickle.dumps([task.args for task in tasks])
    result = subprocess.run(command, input=arguments, env=env, capture_output=True, check=False)
    if result.returncode:
        yield (result.stdout + result.stderr).decode(errors="replace")


def _run_every_candidate(module: str, file: str, name: str) -> None:
    names = runpy.run_path(file) if module in ("__main__", "<run_path>") else vars(importlib.import_module(module))
    for args in pickle.load(sys.stdin.buffer):
        task = OperatorTask(declared[name], args, default_device())
        tensors = task.random_arguments()
        for candidate in task.candidates:
            if load_error(candidate) is None:
                task.plan(candidate)(tensors)
    torch.cuda.synchronize()
    del names  # which kept the operator alive


if __name__ == "__main__":
    _run_every_candidate(*sys.argv[1:])
