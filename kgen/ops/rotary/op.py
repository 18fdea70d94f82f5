"""The rotary embedding of queries and keys in one launch. Its backward pass is the same operator, transposed."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from triton import Config

from kgen.autotune import Buffer, Problem, Variant, Workload, autotune
from kgen.dtypes import short_name
from kgen.ops.arguments import check_float, check_shape, count, flag
from kgen.ops.attention.layout import Strided
from kgen.ops.built_in import BuiltIn, Named
from kgen.primitives.attention.heads import padded
from kgen.primitives.tiles import tag
from kgen.strides import broadcast_strides, ceil_div, contiguous_strides
from kgen.templates.kernels import kernel_of

TILE, CHECKED_TOKENS = 2048, 64
# The kernel numbers its rows in 32 bits, since dividing 64-bit numbers would take longer than its loads.
MOST_ROWS = 2**31 - 2 * TILE


@dataclass(frozen=True, kw_only=True)
class Rotating(Problem):
    arguments: dict[str, Any]
    rows: list[int]
    """Of the queries, and of the keys."""


@lru_cache
def _tuned(dtype: torch.dtype, width: int) -> Any:
    kernel = kernel_of("rotary", "rotary_by_rows", dtype)
    return autotune([Config({"ROWS": max(1, TILE // width)})], key=[])(kernel)


def _kernels(problem: Rotating) -> list[Any]:
    """A thread takes a whole vector of each half of the pairs, unless the copied columns would then be too many."""
    return [_tuned(problem.dtype, max(2 * padded(problem.arguments["PAIRS"]), padded(problem.arguments["SIZE"]) // 2))]


def _launch(problem: Rotating, kernel: Any) -> None:
    kernel[lambda meta: (sum(ceil_div(rows, meta["ROWS"]) for rows in problem.rows),)](**problem.arguments)


def is_swapped(tensor: Any) -> bool:
    """Whether dimension 2 lies outside dimension 1 in memory."""
    return bool(tensor.shape[1] > 1 and tensor.shape[2] > 1 and 0 < tensor.stride(1) < tensor.stride(2))


class Rotary(BuiltIn, name="rotary"):
    query: Tensor
    key: Tensor | None
    cos: Tensor
    sin: Tensor
    """Both are [batch or 1, tokens, columns]."""
    heads_dim: int
    """1 or 2. The other of the two is the tokens'."""
    pairs: int
    """The columns after the first 2 * pairs are only copied."""
    adjacent: bool
    """A pair is two neighbouring columns. Otherwise they are `pairs` apart."""
    per_pair: bool
    """The tables have one column for a pair. Otherwise they have one for each of its two."""
    swapped: bool
    """The outputs have dimension 2 outside dimension 1 in memory."""
    dtype: torch.dtype
    transposed: bool = False

    variants = (Variant("by_rows", _kernels, _launch),)
    returns = "query_out", "key_out"
    nondifferentiable = "cos", "sin"
    workloads = (
        Workload((1, 2, 1, 5, 16), torch.bfloat16),  # small enough for the interpreter
        *(Workload((4, 32, 8, 2048, size), torch.bfloat16) for size in (64, 128, 256)),
    )
    edge_cases = (
        Workload((2, 3, 1, 37, 80), torch.float16, options={"pairs": 24}),
        Workload((1, 2, 2, 19, 38), torch.float32, options={"pairs": 17, "adjacent": True}),
        Workload((2, 4, 0, 9, 64), torch.bfloat16, options={"adjacent": True, "per_pair": True}),
    )

    def _ordered(self, sizes: Any) -> tuple[int, ...]:
        return (sizes[0], sizes[2], sizes[1], sizes[3]) if self.swapped else tuple(sizes)

    def outputs(self) -> list[Buffer | None]:
        def like(x: Any) -> Buffer:
            check_shape("query and key", x.shape, "batch heads tokens size", {})
            return Buffer(x.shape, self.dtype, strides=self._ordered(contiguous_strides(self._ordered(x.shape))))

        return [like(self.query), None if self.key is None else like(self.key)]

    def describe(self, query_out: Buffer, key_out: Buffer | None) -> Problem:
        self._check()

        def strided(buffer: Any) -> Strided:
            strides = [*broadcast_strides(buffer)]
            strides[self.heads_dim : self.heads_dim] = [0] * (4 - buffer.ndim)
            return Strided(buffer, self._ordered(strides))

        rotated: dict[str, Any] = {"query": self.query} | ({} if self.key is None else {"key": self.key})
        given = rotated | {"cos": self.cos, "sin": self.sin, "query_out": query_out, "key_out": key_out}
        tensors = {name: strided(one) for name, one in given.items() if one is not None}
        size, kinds = self.query.shape[3], "".join(one.kind for one in tensors.values())
        words = [f"head={size} pairs={self.pairs} strides={kinds}"]
        words += [
            f"{name}:{short_name(one.buffer.dtype)}" for name, one in tensors.items() if one.buffer.dtype != self.dtype
        ]
        return Rotating(
            dtype=self.dtype,
            sizes={},
            layout=" ".join(words + ["adjacent"] * self.adjacent + ["per_pair"] * self.per_pair),
            rows=[math.prod(one.shape[:3]) for one in rotated.values()],
            arguments={
                **dict.fromkeys(("key", "key_out", "key_shape")),
                **{name: one.operand() for name, one in tensors.items()},
                **{f"{name}_shape": tuple(map(tag, self._ordered(one.shape)[:3])) for name, one in rotated.items()},
                "transposed": int(self.transposed),
                "SIZE": size,
                "PAIRS": self.pairs,
                "ADJACENT": self.adjacent,
                "PER_PAIR": self.per_pair,
            },
        )

    def _check(self) -> None:
        if self.heads_dim not in (1, 2):
            raise ValueError(f"heads_dim must be 1 or 2, not {self.heads_dim}")
        known: dict[str, int] = {}
        letters = "batch {} tokens size" if self.heads_dim == 1 else "batch tokens {} size"
        for name in "query", "key", "cos", "sin":
            if (tensor := getattr(self, name)) is not None:
                wanted = "tables tokens columns" if name in ("cos", "sin") else letters.format(f"{name}_heads")
                check_shape(name, tensor.shape, wanted, known)
                check_float("rotary", tensor.dtype)
        check_float("rotary", self.dtype)
        if any(one is not None and math.prod(one.shape[:3]) > MOST_ROWS for one in (self.query, self.key)):
            raise ValueError(f"rotary takes at most {MOST_ROWS} pairs of a token and a head")
        if known["tables"] not in (1, known["batch"]):
            raise ValueError(f"the tables' batch must be 1 or the query's {known['batch']}, not {known['tables']}")
        if not 0 < self.pairs <= min(known["size"] // 2, known["columns"] // (2 - self.per_pair)):
            raise ValueError(f"{self.pairs} pairs do not fit heads of {known['size']} and tables of {known['columns']}")

    def reference(self) -> tuple[Tensor, Tensor | None]:
        def split(x: Tensor, per_pair: bool = False) -> tuple[Tensor, ...]:
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            if per_pair:
                return (x[..., : self.pairs],) * 2
            x = x[..., : 2 * self.pairs]
            return (x[..., ::2], x[..., 1::2]) if self.adjacent else (x[..., : self.pairs], x[..., self.pairs :])

        cos, sin = (split(table.unsqueeze(self.heads_dim), self.per_pair) for table in (self.cos, self.sin))
        sin = (-sin[1], -sin[0]) if self.transposed else sin

        def rotated(x: Tensor) -> Tensor:
            first, second = split(x)
            both = first * cos[0] - second * sin[0], second * cos[1] + first * sin[1]
            joined = torch.stack(both, -1 if self.adjacent else -2).flatten(-2)
            return torch.cat([joined, x[..., 2 * self.pairs :]], -1).to(self.dtype)

        return rotated(self.query), None if self.key is None else rotated(self.key)

    def saves(self) -> list[str]:
        return ["cos", "sin"]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        """The gradients lie in memory as the query does, so that the views before it cost no copy."""
        used = [name for name in ("query", "key") if name in needed and grads[f"{name}_out"] is not None]
        found: Named = dict.fromkeys(("query", "key"))
        if used:
            first, second, *_ = *(grads[f"{name}_out"] for name in used), None
            dtype = torch.promote_types(*(getattr(self, name).dtype for name in (used[0], used[-1])))
            changes = {"swapped": is_swapped(self.query), "dtype": dtype, "transposed": not self.transposed}
            found |= zip(used, replace(self, query=first, key=second, **changes).run().values(), strict=False)
        return found

    def sample(self, *outputs: Any) -> Any:
        """The first and the last tokens."""
        tokens = self.cos.shape[1]
        length, dim = min(tokens, CHECKED_TOKENS), 3 - self.heads_dim
        for start in {0, tokens - length}:
            given = self.query, self.key, *outputs
            query, key, *own = (one if one is None else one.narrow(dim, start, length) for one in given)
            cos, sin = (table.narrow(1, start, length) for table in (self.cos, self.sin))
            yield replace(self, query=query, key=key, cos=cos, sin=sin), own

    @classmethod
    def from_workload(
        cls, workload: Workload, *, pairs: int | None = None, adjacent: bool = False, per_pair: bool = False
    ) -> Self:
        """As a model's projections leave them: the heads of one token are together in memory."""
        if len(workload.shape) != 5 or workload.dim != -1:
            raise ValueError(f"rotary takes no dim, and batch x heads x key heads x tokens x head size, not {workload}")
        batch, heads, key_heads, tokens, size = workload.shape
        pairs = size // 2 if pairs is None else count("pairs", pairs)
        query, key = (Buffer((batch, tokens, own, size), workload.dtype) for own in (heads, key_heads))
        cos, sin = (Buffer((1, tokens, pairs * (2 - flag("per_pair", per_pair))), workload.dtype) for _ in range(2))
        form = pairs, flag("adjacent", adjacent), per_pair
        return cls(query, key if key_heads else None, cos, sin, 2, *form, swapped=False, dtype=workload.dtype)
