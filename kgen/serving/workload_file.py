"""Reads a TOML file of operators, shapes and dtypes into jobs."""

import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgen.autotune import Operator, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named, operators_named
from kgen.dtypes import DTYPES
from kgen.serving.reading import blaming, parse_toml, read_limited
from kgen.spelling import TOO_LARGE, check_shape_length, parse_dtype, parse_shape, parse_value

MOST_BYTES, MOST_CALLS, MOST_JOBS = 1 << 20, 50_000, 5_000
MOST_NAMES, MOST_DIMENSIONS = 256, 64
FILE_KEYS = ("workload", "sizes")
ENTRY_KEYS = ("operator", "backward", "shape", "shapes", "sizes", "dtype", "dtypes", "dim", "options")
NUMBER = r"[0-9]+(?:_[0-9]+)*"
RANGE = rf"({NUMBER})\s*\.\.\s*({NUMBER})"

Sizes = Mapping[str, Sequence[int]]


class Pattern(NamedTuple):
    """A shape with variables. Places that have the same variable vary together."""

    places: Sequence[Hashable]
    values: Mapping[Hashable, Sequence[int]]

    def count_shapes(self) -> int:
        return math.prod(map(len, self.values.values()))

    def shapes(self) -> Iterator[tuple[int, ...]]:
        for values in itertools.product(*self.values.values()):
            chosen = dict(zip(self.values, values, strict=True))
            yield tuple(chosen[place] for place in self.places)


class Entry(NamedTuple):
    targets: Sequence[tuple[Operator, torch.dtype]]
    patterns: Sequence[Pattern]
    dim: int
    options: Mapping[str, Any]

    def calls(self) -> int:
        return len(self.targets) * sum(pattern.count_shapes() for pattern in self.patterns)

    def jobs(self) -> Iterator[Job]:
        for (operator, dtype), pattern in itertools.product(self.targets, self.patterns):
            for shape in pattern.shapes():
                yield Job(operator, Workload(shape, dtype, self.dim, options=self.options))


def read_workloads(path: Path) -> list[Job]:
    """One job for each bucket that the file's `[[workload]]` tables reach. A fault in the file is a ValueError."""
    with blaming(path):
        document = parse_toml(read_limited(path, MOST_BYTES).decode("utf-8-sig"))
        _check_keys(document, FILE_KEYS)
        tables = document.get("workload")
        if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise ValueError("it needs one or more tables headed [[workload]], in double brackets")
        sizes, entries, calls = _named_sizes(document), [], 0
        for number, table in enumerate(tables, 1):
            with blaming(f"workload {number}"):
                entries.append(_entry(table, sizes))
                _check_calls(calls := calls + entries[-1].calls())
        found: dict[Hashable, Job] = {}
        for number, entry in enumerate(entries, 1):
            with blaming(f"workload {number}"):
                add_new_buckets(found, entry.jobs())
        if not found:
            raise ValueError("every shape is empty, so no kernel runs")
        return list(found.values())


def _check_calls(calls: int) -> None:
    if calls > MOST_CALLS:
        raise ValueError(
            f"it brings the file to {calls:,} calls or more, and the limit is {MOST_CALLS:,}; "
            "narrow a range, or name the sizes that vary together"
        )


def add_new_buckets(found: dict[Hashable, Job], jobs: Iterable[Job]) -> None:
    for job in jobs:
        if not (task := job.task()).is_empty:
            found.setdefault(task.bucket, job)
        if len(found) > MOST_JOBS:
            raise ValueError(f"there are more buckets than the limit of {MOST_JOBS:,} jobs")


def sizes_between(first: int, last: int) -> list[int]:
    """Enough sizes to reach every bucket and layout from `first` to `last`.

    Each power of two gives both ends of each alignment, since a multiple of the size, such as batch times heads, may
    change bucket on the way. Its largest size comes first, and so is the one that is tuned.
    """
    sizes: list[int] = []
    while first <= last:
        top = min(last, 1 << (first - 1).bit_length()) if first else 0
        kinds = [range(first + (rest - first) % step, top + 1, step) for step, rest in ((2, 1), (8, 0), (16, 0))]
        sizes += sorted({first, top, *(kind[end] for kind in kinds if kind for end in (0, -1))}, reverse=True)
        first = top + 1
    return sizes


def _entry(table: Mapping[str, Any], sizes: Sizes) -> Entry:
    _check_keys(table, ENTRY_KEYS)
    names = list(dict.fromkeys(map(str, _listed(table.get("operator", [])))))
    if not names:
        raise ValueError("it has no `operator`")
    backward = _typed(table, "backward", True, "true or false")
    operators = operators_named(names) if backward else [operator_named(name) for name in names]
    dtypes = dict.fromkeys(
        getattr(torch, DTYPES[parse_dtype(str(name))].full_name)
        for key in ("dtype", "dtypes")
        for name in _listed(table.get(key, []))
    )
    targets = [(operator, dtype) for operator in operators for dtype in dtypes or _usual_dtypes(operator)]

    shapes = _listed(table.get("shapes", []))
    if any(isinstance(shape, int) for shape in shapes):
        raise ValueError('`shapes` is a list of shapes, as in [[8, 300]] or ["8x300"]; for one, write `shape`')
    shapes = [table["shape"], *shapes] if "shape" in table else shapes
    if not shapes:
        raise ValueError("it has no `shape` or `shapes`")
    sizes = {**sizes, **_named_sizes(table)}
    options = _typed(table, "options", {}, "a table, as in { is_causal = true }")
    patterns, calls = [], 0
    for shape in shapes:
        patterns.append(_pattern(shape, sizes))
        _check_calls(calls := calls + len(targets) * patterns[-1].count_shapes())
    return Entry(
        targets,
        patterns,
        _typed(table, "dim", -1, "a whole number"),
        {name.replace("-", "_"): _option(value) for name, value in options.items()},
    )


def _check_keys(table: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [key for key in table if key not in known]:
        raise ValueError(f"there is no key {unknown[0]!r}; choose from {', '.join(known)}")


def _typed(table: Mapping[str, Any], key: str, default: Any, kind: str) -> Any:
    if type(value := table.get(key, default)) is not type(default):
        raise ValueError(f"`{key}` must be {kind}, not {value!r}")
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _usual_dtypes(operator: Operator) -> Iterable[torch.dtype]:
    if not operator.workloads:
        raise ValueError(f"it needs a `dtype`, since {operator.name} has no workloads to take one from")
    return dict.fromkeys(workload.dtype for workload in operator.workloads)


def _option(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_option, value))
    return parse_value(value) if isinstance(value, str) else value


def _named_sizes(table: Mapping[str, Any]) -> Sizes:
    sizes = {}
    if len(named := _typed(table, "sizes", {}, 'a table, as in { length = "1..4096" }')) > MOST_NAMES:
        raise ValueError(f"`sizes` has more names than the limit of {MOST_NAMES}")
    for name, value in named.items():
        with blaming(f"sizes.{name}"):
            if not name.isidentifier() or name.lower() == "x":
                raise ValueError("a size's name is a word, and not x, which parts the sizes of a shape")
            values = (size for one in _listed(value) for size in _values(one, {}))
            sizes[name] = list(itertools.islice(values, MOST_CALLS + 1))  # a shape that uses more is refused
            if not sizes[name]:
                raise ValueError("it has no values")
    return sizes


def _values(size: Any, sizes: Sizes) -> Sequence[int]:
    text = str(size).strip()
    if text in sizes:
        return sizes[text]
    check_shape_length(text)
    if not re.fullmatch(f"{RANGE}|{NUMBER}", text):
        raise ValueError(f'{size!r} is not a size; write a whole number, a range such as "1..8192"{_or_names(sizes)}')
    ends = [int(end) for end in text.split("..")]
    if ends[0] > ends[-1]:
        raise ValueError(f"the range {text!r} runs backwards")
    if ends[-1] >= TOO_LARGE:
        raise ValueError(f"{text!r} is larger than any GPU's memory")
    return sizes_between(ends[0], ends[-1])


def _or_names(sizes: Sizes) -> str:
    return f" or a name from `sizes` ({', '.join(sizes)})" if sizes else ", or a name defined in `sizes`"


def _pattern(shape: Any, sizes: Sizes) -> Pattern:
    parts = [part.strip() if isinstance(part, str) else part for part in _parts(shape, sizes)]
    if not 1 <= len(parts) <= MOST_DIMENSIONS:
        raise ValueError(f"a shape needs from 1 to {MOST_DIMENSIONS} sizes, not {len(parts):,}")
    places = [part if isinstance(part, str) and part in sizes else index for index, part in enumerate(parts)]
    with blaming(f"shape {shape!r}"):
        return Pattern(places, {place: _values(part, sizes) for place, part in zip(places, parts, strict=True)})


def _parts(shape: Any, sizes: Sizes) -> list[Any]:
    if not isinstance(shape, str):
        return _listed(shape)
    check_shape_length(shape)
    # With a 1 for each variable, it must be a shape as on the command line.
    variable = "|".join([RANGE, *sorted((name for name in sizes if name in shape), key=len, reverse=True)])
    text = shape.strip().removeprefix("torch.Size")
    plain = re.sub(variable, "1", text)
    try:
        rank = len(parse_shape(plain))
    except ValueError as error:
        hint = f'; a size may also be a range such as "1..8192"{_or_names(sizes)}' * ("not a shape" in str(error))
        raise ValueError(str(error).replace(repr(plain), repr(shape)) + hint) from None
    parts = [found[0] for found in re.finditer(f"{variable}|{NUMBER}", text)]
    if len(parts) != rank:
        raise ValueError(f"{shape!r} has two sizes with nothing between them")
    return parts
