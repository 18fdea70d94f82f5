"""Stores new keys and values in a paged cache."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from triton import Config
from triton.language import constexpr

from kgen.autotune import Buffer, Problem, Variant, Workload, autotune, wrapper
from kgen.ops.arguments import check_float, check_shape, dense, flag
from kgen.ops.attention.layout import column_kind, column_of
from kgen.ops.built_in import BuiltIn
from kgen.ops.caches import FLOAT8, cache_scale, check_cache_dtype, resized, scale_argument, scale_words, strided
from kgen.primitives.attention.heads import Sizes, padded
from kgen.primitives.tiles import tag, untag
from kgen.strides import ceil_div, memory_of
from kgen.templates.kernels import kernel_of

TILE, TUNED_SLOTS = 2048, 256


@wrapper()
def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Stores [tokens, heads, size] keys and values in caches of [pages, page size, heads, size].

    Args:
        slot_mapping: For each token, its page times the page size plus its place in the page. -1 skips the token.
        k_scale: The cache gets key / k_scale: a number, or a tensor with one for each head. Float8 saturates.
    """
    tensors = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}
    for name, tensor in (tensors | {"slot_mapping": slot_mapping}).items():
        dense(name, tensor, key)
    scales = cache_scale("k_scale", k_scale, key), cache_scale("v_scale", v_scale, key)
    WriteCache(key, value, key_cache, value_cache, slot_mapping, *scales).run()


@dataclass(frozen=True, kw_only=True)
class Writing(Problem):
    arguments: dict[str, Any]


@lru_cache
def _tuned(dtype: torch.dtype, width: int) -> Any:
    kernel = kernel_of("write_cache", "write_cache_by_rows", dtype)
    return autotune([Config({"ROWS": max(1, TILE // width)})], key=[])(kernel)


def _kernels(problem: Writing) -> list[Any]:
    sizes = problem.arguments["sizes"]
    return [_tuned(problem.dtype, padded(max(sizes.HEAD.value, sizes.VALUE_HEAD.value)))]


def _launch(problem: Writing, kernel: Any) -> None:
    pairs = untag(problem.arguments["sizes"].keys) * untag(problem.arguments["sizes"].kv_heads)
    kernel[lambda meta: (ceil_div(pairs, meta["ROWS"]),)](**problem.arguments, debug=True, sanitize_overflow=False)


class WriteCache(BuiltIn, name="write_cache"):
    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    k_scale: float | Tensor = 1.0
    v_scale: float | Tensor = 1.0

    variants = (Variant("by_rows", _kernels, _launch),)
    returns = ()
    writes = "key_cache", "value_cache"
    workloads = tuple(Workload(shape, torch.bfloat16) for shape in [(5, 2, 16), (2048, 8, 128)])
    edge_cases = Workload((37, 3, 19), torch.float32, options={"page_size": 48}), Workload((21, 2, 104), torch.float16)

    def is_empty(self) -> bool:
        return not self.key.numel() and not self.value.numel()

    def describe(self) -> Problem:
        self._check()
        (tokens, heads, size), (pages, page_size, _, value_size) = self.key.shape, self.value_cache.shape
        tensors = {name: strided(getattr(self, name)) for name in ("key", "value", "key_cache", "value_cache")}
        scales = {name: scale_argument(name, getattr(self, name), self.key_cache) for name in ("k_scale", "v_scale")}
        slots, kinds = column_of(self.slots), "".join(one.kind for one in tensors.values())
        words = [f"head={size},{value_size} page={page_size} strides={kinds} slots={column_kind(slots)}"]
        sizes = Sizes(
            (tag(1),), tag(heads), tag(heads), tag(tokens), tag(tokens), *map(constexpr, (1, size, value_size))
        )
        arguments = {name: one.operand() for name, one in tensors.items()} | scales
        return Writing(
            dtype=self.key.dtype,
            sizes={},
            layout=" ".join(words + ["float8"] * (self.key_cache.dtype == FLOAT8) + scale_words(**scales)),
            arguments=arguments
            | {"slots": slots, "sizes": sizes, "slot_count": tag(pages * page_size), "PAGE": page_size},
        )

    def _check(self) -> None:
        known: dict[str, int] = {}
        check_shape("key", self.key.shape, "tokens heads size", known)
        check_shape("value", self.value.shape, "tokens heads value_size", known)
        check_shape("key_cache", self.key_cache.shape, "pages page_size heads size", known)
        check_shape("value_cache", self.value_cache.shape, "pages page_size heads value_size", known)
        check_shape("slot_mapping", self.slots.shape, "tokens", known)
        check_float("write_cache", self.key.dtype)
        for name, one, other in (
            ("key and value", self.key, self.value),
            ("the caches", self.key_cache, self.value_cache),
        ):
            if one.dtype != other.dtype:
                raise TypeError(f"{name} must have one dtype, not {one.dtype} and {other.dtype}")
        check_cache_dtype(self.key_cache, self.key)
        if self.slots.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"slot_mapping must be int32 or int64, not {self.slots.dtype}")

    def reference(self) -> None:
        if self.slots.is_meta or not self.slots.numel():
            return
        pages, page_size = self.key_cache.shape[:2]
        if not -1 <= self.slots.min() <= self.slots.max() < pages * page_size:
            raise ValueError(f"slot_mapping must be from -1 to {pages * page_size - 1}")
        slots = self.slots[written := self.slots >= 0]
        for tokens, cache, scale in (
            (self.key, self.key_cache, self.k_scale),
            (self.value, self.value_cache, self.v_scale),
        ):
            # By a tensor, since torch would multiply by a number's reciprocal.
            divisor = torch.as_tensor(scale, device=cache.device, dtype=torch.float32).reshape(-1, 1)
            values = tokens.detach()[written].to(torch.promote_types(tokens.dtype, torch.float32)) / divisor
            if cache.dtype == FLOAT8:  # which torch neither saturates nor indexes
                values, cache = values.clamp(-448, 448).to(FLOAT8).view(torch.uint8), cache.view(torch.uint8)
            cache[slots // page_size, slots % page_size] = values.to(cache.dtype)

    def stand_in(self) -> Self:
        """The caches may take most of the GPU's memory, and tuning copies them."""
        pages = ceil_div(TUNED_SLOTS, self.key_cache.shape[1])
        tokens = {name: resized(getattr(self, name), TUNED_SLOTS // 2) for name in ("key", "value", "slots")}
        return replace(self, **tokens, **{name: resized(getattr(self, name), pages) for name in self.writes})

    def condition(self) -> None:
        """Each token gets a slot of its own while there are any, and every seventh is skipped."""
        token, count = torch.arange(len(self.slots), device=self.slots.device), self.key_cache.shape[:2].numel()
        self.slots.copy_((count - 1 - token).where((token < count) & (token % 7 != 6), -1))
        for scale in self.k_scale, self.v_scale:
            if isinstance(scale, Tensor):
                memory_of(scale).abs_().add_(0.5)

    def sample(self) -> Any:
        """No tolerance applies to float8: `verify` wants every bit."""
        return [] if self.key_cache.dtype == FLOAT8 else [(self, [])]

    def verify(self) -> str | None:
        found = {name: getattr(self, name) for name in self.writes}
        again = {name: cache.clone() for name, cache in found.items()}
        replace(self, **again).reference()
        is_same = (torch.equal(found[name].float(), again[name].float()) for name in self.writes)
        return None if all(is_same) else "it stores other values than the reference"

    @classmethod
    def from_workload(cls, workload: Workload, *, page_size: int = 16, float8: bool = False) -> Self:
        if len(workload.shape) != 3 or workload.dim != -1:
            raise ValueError(f"write_cache takes no dim, and a shape of tokens x heads x head size, not {workload}")
        tokens, *head = workload.shape
        cache = (
            (ceil_div(tokens, page_size) + 1, page_size, *head),
            FLOAT8 if flag("float8", float8) else workload.dtype,
        )
        new = workload.shape, workload.dtype
        return cls(Buffer(*new), Buffer(*new), Buffer(*cache), Buffer(*cache), Buffer((tokens,), torch.int64))
