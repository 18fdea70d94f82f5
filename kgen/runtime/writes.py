"""Reads from a binary's Triton IR which tensors the kernel only reads.

Each use of a value counts as a write, unless the operation is listed here. So IR that is not understood costs a copy.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import triton

READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
# Their result points where an operand does.
DERIVES = {"tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.make_tensor_descriptor", "tt.bitcast", "arith.select"}
DERIVES |= {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.join"}

_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(?P<results>%[^=]*?) = )?"?(?P<name>[\w.]*)(?P<operands>.*)')
_CARRIED = re.compile(rf"({_VALUE.pattern}) = ({_VALUE.pattern})")
_POINTER_PARAMETER = re.compile(rf"({_VALUE.pattern}): !tt\.(?:ptr|tensordesc)<")


def written_arguments(binary: Any, values: Sequence[Any]) -> list[Any] | None:
    """The tensors and descriptors among `values` that a launch may write to. None if the IR does not say."""
    if "ttir" not in binary.asm or binary.metadata.ir_override or triton.knobs.compilation.override:
        return None
    if "_kgen_writes" not in vars(binary):
        binary._kgen_writes = writes_through(binary.asm["ttir"])
    pointers = list(_pointers(tuple(binary.src.signature.values()), values))
    if len(pointers) != len(binary._kgen_writes):
        return None
    return [pointer for pointer, writes in zip(pointers, binary._kgen_writes, strict=True) if writes]


def _pointers(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _pointers(*pair)
    elif kind.startswith(("*", "tensordesc<")):
        yield value


def writes_through(ttir: str) -> list[bool]:
    """For each pointer or descriptor that the kernel takes. Regions may reuse a name, which can only add writes."""
    parameters: list[str] = []
    sources: dict[str, list[str]] = defaultdict(list)
    written: list[str] = []
    # By indentation: for each value that a loop or branch yields, the names that it then has.
    receivers: dict[int, list[list[str]]] = {}
    for line in ttir.splitlines():
        if not (found := _OPERATION.match(text := line.lstrip())) or text.startswith(("}", "#")):
            continue
        depth, name, operands = len(line) - len(text), found["name"], _VALUE.findall(found["operands"])
        results = _results(found["results"] or "")
        receivers.pop(depth, None)
        if text.startswith("tt.func public"):
            parameters = _POINTER_PARAMETER.findall(text)
        elif name in DERIVES:
            for result in results:
                sources[result] += operands
        elif name == "scf.if":
            receivers[depth] = [[result] for result in results]
        elif name == "scf.for" and len(carried := _CARRIED.findall(text.partition("iter_args")[2])) == len(results):
            receivers[depth] = [[result, inside] for result, (inside, _) in zip(results, carried, strict=True)]
            for names, (_, initial) in zip(receivers[depth], carried, strict=True):
                for one in names:
                    sources[one].append(initial)
        elif name == "scf.yield" and len(receivers.get(depth - 2, ())) == len(operands):
            for names, operand in zip(receivers.get(depth - 2, ()), operands, strict=True):
                for one in names:
                    sources[one].append(operand)
        elif name not in READS:
            written += operands
    for value in written:  # which grows
        written += sources.pop(value, ())
    return [parameter in written for parameter in parameters]


def _results(text: str) -> list[str]:
    """`%a:2, %b` are `%a#0`, `%a#1` and `%b`."""
    groups = (group.strip().partition(":") for group in text.split(",") if group)
    return [f"{name}#{place}" if count else name for name, _, count in groups for place in range(int(count or 1))]
