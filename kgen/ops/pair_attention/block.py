"""The whole gated attention block: torch's matmuls around `pair_attention`, with Paddle's names and layouts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from kgen.autotune import wrapper
from kgen.ops.arguments import autocast_dtype, check_shape, dense, flag
from kgen.ops.pair_attention.op import pair_attention
from kgen.ops.pair_attention.problems import LARGEST_HEAD

# M is the key's channels.
_MERGED = {"qkv_weight": "3 H D C"}
_SEPARATE = {"key": "B N K M", "query_weight": "C H D", "key_weight": "M H D", "value_weight": "M H D"}
_GATE = {"gate_linear_weight": "C H D", "gate_linear_bias": "H D"}
_OUT = {"out_linear_weight": "H D C", "out_linear_bias": "C"}
_TABLES = {"nonbatched_bias": "B 1 H Q K", "attn_mask": "B N 1 1 K"}


@wrapper()
def gate_attention(
    query: Tensor,
    key: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
    qkv_weight: Tensor | None = None,
    gate_linear_weight: Tensor | None = None,
    gate_linear_bias: Tensor | None = None,
    out_linear_weight: Tensor | None = None,
    out_linear_bias: Tensor | None = None,
    nonbatched_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    has_gating: bool = True,
    merge_qkv: bool = True,
    use_flash_attn: bool = False,
) -> Tensor:
    """Paddle's `fused_gate_attention`: it projects, attends, gates and projects back. The result has query's shape.

    Args:
        query: [B, N, Q, C], with any strides.
        key: [B, N, K, M]. Only without `merge_qkv`, as are the next three.
        query_weight: [C, H, D].
        key_weight: [M, H, D], applied to `key`, as is `value_weight`.
        qkv_weight: [3, H, D, C]. Only with `merge_qkv`.
        gate_linear_weight: [C, H, D], applied to `query` if `has_gating`, with `gate_linear_bias` [H, D].
        out_linear_weight: [H, D, C], with `out_linear_bias` [C].
        nonbatched_bias: [B, 1, H, Q, K].
        attn_mask: [B, N, 1, 1, K], additive or boolean.
        use_flash_attn: No effect. Scores never reach memory.
    """
    inputs = query, key, query_weight, key_weight, value_weight, qkv_weight, gate_linear_weight, gate_linear_bias
    tensors = *inputs, out_linear_weight, out_linear_bias, nonbatched_bias, attn_mask
    given = dict(zip(["query", *_SEPARATE, *_MERGED, *_GATE, *_OUT, *_TABLES], tensors, strict=True))
    return _block(given, flag("has_gating", has_gating), flag("merge_qkv", merge_qkv))


def _block(given: Mapping[str, Any], has_gating: bool, merge_qkv: bool) -> Tensor:
    sizes = _checked_sizes(given, has_gating, merge_qkv)
    query, head = given["query"], (sizes["H"], sizes["D"])

    def heads_of(source: Tensor, weight: str, bias: Tensor | None = None) -> Tensor:
        return _project(source, given[weight].flatten(1).T, bias).unflatten(-1, head).transpose(2, 3)

    if merge_qkv:
        merged = _project(query, given["qkv_weight"].flatten(0, 2)).unflatten(-1, (3, *head))
        q, k, v = (part.transpose(2, 3) for part in merged.unbind(3))
    else:
        q = heads_of(query, "query_weight")
        k, v = heads_of(given["key"], "key_weight"), heads_of(given["key"], "value_weight")
    gate = heads_of(query, "gate_linear_weight", given["gate_linear_bias"].flatten()) if has_gating else None
    attended = pair_attention(q, k, v, given["nonbatched_bias"], given["attn_mask"], gate).transpose(2, 3).flatten(3)
    return _project(attended, given["out_linear_weight"].flatten(0, 1).T, given["out_linear_bias"])


def _project(source: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the order in which the rows lie in memory. `linear` would copy a transposed view first."""
    if source.stride(1) < source.stride(2):
        return linear(source.transpose(1, 2), weight, bias).transpose(1, 2)
    return linear(source, weight, bias)


def _checked_sizes(given: Mapping[str, Any], has_gating: bool, merge_qkv: bool) -> dict[str, int]:
    query, sizes = dense("query", given["query"]), dict[str, int]()
    check_shape("query", query.shape, "B N Q C", sizes)
    if merge_qkv:
        sizes["K"] = sizes["Q"]
    for name in _SEPARATE if merge_qkv else _MERGED:
        if given[name] is not None and not (name == "key" and given[name] is query):
            raise ValueError(f"{name} would be ignored, because merge_qkv is {merge_qkv}")
    needed = (_MERGED if merge_qkv else _SEPARATE) | (_GATE if has_gating else {}) | _OUT
    for name, letters in (needed | _TABLES).items():
        if given[name] is not None:
            check_shape(name, dense(name, given[name], query).shape, letters, sizes)
        elif name in needed:
            raise ValueError(f"{name} is missing: with {merge_qkv=} and {has_gating=} it must be a tensor")
        if name in needed and given[name].dtype != query.dtype and not autocast_dtype(query):
            raise TypeError(f"{name} must have the query's dtype, {query.dtype}, not {given[name].dtype}")
    for name in _TABLES:
        allowed = (query.dtype, torch.float32, *[torch.bool] * (name == "attn_mask"))
        if given[name] is not None and given[name].dtype not in allowed and not autocast_dtype(query):
            raise TypeError(f"{name} must be {' or '.join(map(str, dict.fromkeys(allowed)))}, not {given[name].dtype}")
    return sizes


class GateAttention(nn.Module):
    """`gate_attention` with its weights, which are named as its arguments are.

    They start as in AlphaFold: the gate is mostly open and the output is zero, so the block adds nothing at first.

    Args:
        channels: C, of the query and of the result.
        key_channels: Given, the block attends to a `key` of so many channels, with separate weights.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        head_size: int,
        *,
        key_channels: int | None = None,
        has_gating: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.has_gating, self.merge_qkv = flag("has_gating", has_gating), key_channels is None
        self._sizes: dict[str, Any] = {
            "C": channels,
            "H": heads,
            "D": head_size,
            "M": channels if self.merge_qkv else key_channels,
        }
        for name, size in zip(("channels", "heads", "head_size", "key_channels"), self._sizes.values(), strict=True):
            if type(size) is not int or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        if head_size > LARGEST_HEAD:
            raise ValueError(f"head_size must be {LARGEST_HEAD} at most, not {head_size}")
        self._names = (_MERGED if self.merge_qkv else _SEPARATE) | (_GATE if has_gating else {}) | _OUT
        self._names.pop("key", None)
        for name, letters in self._names.items():
            shape = [self._sizes.get(letter) or int(letter) for letter in letters.split()]
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self._names:
            parameter = getattr(self, name)
            if name in _GATE or name in _OUT:
                nn.init.constant_(parameter, name == "gate_linear_bias")
            else:  # Glorot's, for each of the three projections
                fans = parameter.shape[-1 if name in _MERGED else 0] + self._sizes["H"] * self._sizes["D"]
                nn.init.uniform_(parameter, -((6 / fans) ** 0.5), (6 / fans) ** 0.5)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        nonbatched_bias: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        return gate_attention(
            query,
            key,
            **{name: getattr(self, name) for name in self._names},
            nonbatched_bias=nonbatched_bias,
            attn_mask=attn_mask,
            has_gating=self.has_gating,
            merge_qkv=self.merge_qkv,
        )

    def extra_repr(self) -> str:
        channels, heads, head_size, key_channels = self._sizes.values()
        words = [f"{channels=}, {heads=}, {head_size=}", *[f"{key_channels=}"] * (not self.merge_qkv)]
        return ", ".join([*words, f"has_gating={self.has_gating}"])
