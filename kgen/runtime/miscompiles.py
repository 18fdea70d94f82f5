"""Finds binaries that Triton is known to have compiled wrongly. Checking one by running it may end the CUDA context."""

import re
from typing import Any

# LLVM's vectoriser pairs `x & 31` with `y << 2`. It shifts both lanes, marked as free of overflow, and drops the first.
_SHIFT = re.compile(r"(%\w+) = shl nuw (?:nsw )?<2 x i32> ")
_FIRST_LANE_DROPPED = r"shufflevector <2 x i32> %\w+, <2 x i32> {}, <2 x i32> <i32 0, i32 3>"
# Where Triton 3.6 then holds both in one 64-bit register, what overflows the first lane lands in the second.
_SECOND_LANE_READ = re.compile(r"mov\.b64\s+\{[^}]*\}, (%rd\d+);")


class Miscompiled(RuntimeError):
    pass


def refuse_if_miscompiled(binary: Any) -> None:
    if not hasattr(binary, "_kgen_leaks"):
        binary._kgen_leaks = _leaks_between_lanes(binary.asm.get("llir", ""), binary.asm.get("ptx", ""))
    if binary._kgen_leaks:
        raise Miscompiled(f"Triton's LLVM has let one integer overflow into another in this config of {binary.name}")


def _leaks_between_lanes(llir: str, ptx: str) -> bool:
    return (
        "<2 x i32> <i32 0, i32 3>" in llir
        and any(re.search(_FIRST_LANE_DROPPED.format(shift), llir) for shift in _SHIFT.findall(llir))
        and any(re.search(rf"or\.b64\s+{pair},", ptx) for pair in _SECOND_LANE_READ.findall(ptx))
    )
