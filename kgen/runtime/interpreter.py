"""Runs a kernel in Triton's interpreter, and mends what that gets wrong."""

import threading
from typing import Any

import numpy
import triton
from triton.runtime import interpreter

from kgen.runtime.compat import INTERPRETING, Arguments, Grid

# The interpreter keeps the running program in globals.
_lock = threading.RLock()


def interpret(kernel: Any, grid: Grid, arguments: Arguments) -> None:
    with _lock, numpy.errstate(all="ignore"):  # a GPU makes inf and NaN without remark
        kernel.run(grid=grid, warmup=False, **arguments)


def _mend_loops() -> None:
    """Triton 3.6's interpreter takes `int()` of a one-element array for a loop's bound, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _mend_conditions() -> None:
    """The interpreter gives a scalar comparison its operands' type. Broadcast, that is a mask which 3.9 refuses."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_bools(builder: Any, kind: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, triton.language.int1)
        return splat(builder, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_keeping_bools


if INTERPRETING:
    _mend_conditions()
    if triton.__version__.startswith(("3.6.", "3.7.")):
        _mend_loops()
