"""Checks a call, and describes it to the tuner and to the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer
from kgen.autotune.buffer import broadcast_strides, dense_like
from kgen.dtypes import short_name
from kgen.ops.arguments import check_float, check_shape
from kgen.ops.attention.layout import Strided
from kgen.ops.attention.options import LONGEST, Options
from kgen.ops.attention.problems import AttentionProblem
from kgen.primitives.attention.heads import Sizes
from kgen.primitives.attention.scores import Rules
from kgen.primitives.tiles import VECTOR, tag, untag

LARGEST_HEAD = 128
# Past these the winner no longer changes, and a longer input should not wait for tuning.
MOST_GROUPS, MOST_SHARERS, SHORTEST, LONGEST_TUNED = 512, 32, 32, 1024


@dataclass(frozen=True, kw_only=True)
class PairProblem(AttentionProblem):
    tables: Mapping[str, Strided]
    """The bias and the mask, if given, as kgen.primitives.attention.pairs reads them."""

    @property
    def sharers(self) -> int:
        return untag(self.shape.batch[1])

    def rules_reading(self, tables: Mapping[str, Strided], columns: int) -> Rules:
        operands = {name: table.operand() for name, table in tables.items()}
        return self.rules._replace(**operands, columns=columns)


def forward_outputs(query: Buffer, *rest: Any) -> list[Any]:
    """The result, the log-sum-exp, and `lse_rest`: the log-sum-exp's rounding error."""
    return [_like(query), Buffer(query.shape[:-1], torch.float32), Buffer(query.shape[:-1], torch.float32)]


def backward_outputs(
    query: Buffer, key: Buffer, value: Buffer, bias: Any, mask: Any, gate: Any, *rest: Any
) -> list[Any]:
    """The gradients of query, key, value and gate, and of the bias if the last argument wants it."""
    dbias = Buffer(bias.shape, bias.dtype) if rest[-1] and bias is not None else None
    return [_like(query), _like(key), _like(value), gate and _like(gate), dbias]


def forward(
    query: Buffer,
    key: Buffer,
    value: Buffer,
    bias: Buffer | None,
    mask: Buffer | None,
    gate: Buffer | None,
    options: Options,
) -> PairProblem:
    _check(query, key, value, bias, mask, gate)
    out, lse, rest = forward_outputs(query)
    buffers = {"q": query, "k": key, "v": value, "gate": gate, "out": out}
    return _problem(buffers, {"lse": lse, "lse_rest": rest}, [out, lse, rest], bias, mask, options)


def backward(
    query: Buffer,
    key: Buffer,
    value: Buffer,
    bias: Buffer | None,
    mask: Buffer | None,
    gate: Buffer | None,
    options: Options,
    dout: Buffer,
    out: Buffer,
    lse: Buffer,
    lse_rest: Buffer,
    wants_dbias: bool,
) -> PairProblem:
    _check(query, key, value, bias, mask, gate)
    dq, dk, dv, dgate, dbias = outputs = backward_outputs(query, key, value, bias, mask, gate, wants_dbias)
    buffers = {"q": query, "k": key, "v": value, "gate": gate, "out": out, "dout": dout}
    buffers |= {
        "do": dout if gate is None else Buffer(query.shape, query.dtype),
        "dq": dq,
        "dk": dk,
        "dv": dv,
        "dgate": dgate,
    }
    others = {"lse": lse, "lse_rest": lse_rest, "dbias": dbias}
    problem = _problem(buffers, others, outputs, bias, mask, options)
    return replace(problem, layout=problem.layout + " dbias" * (dbias is not None))


def _like(model: Buffer) -> Buffer:
    """If the model is a transposed view, transposing the result back is free."""
    return dense_like(model, model.dtype, dense_rows=True)


def _check(
    query: Buffer, key: Buffer, value: Buffer, bias: Buffer | None, mask: Buffer | None, gate: Buffer | None
) -> None:
    known: dict[str, int] = {}
    for name, buffer, letters in [
        ("query", query, "B N H Q D"),
        ("key", key, "B N H K D"),
        ("value", value, "B N H K D"),
        ("bias", bias, "B 1 H Q K"),
        ("mask", mask, "B N 1 1 K"),
        ("gate", gate, "B N H Q D"),
    ]:
        if buffer is not None:
            check_shape(name, buffer.shape, letters, known)
    check_float("pair_attention", query.dtype)
    for name, buffer in ("key", key), ("value", value), ("gate", gate):
        if buffer is not None and buffer.dtype != query.dtype:
            raise TypeError(f"{name} must have the query's dtype, {query.dtype}, not {buffer.dtype}")
    if bias is not None and bias.dtype not in (torch.float32, query.dtype):
        raise TypeError(f"bias must be float32 or the query's {query.dtype}, not {bias.dtype}")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"mask must be boolean, float32 or the query's {query.dtype}, not {mask.dtype}")
    if not 1 <= known["D"] <= LARGEST_HEAD:
        raise ValueError(f"pair_attention takes head sizes from 1 to {LARGEST_HEAD}, not {known['D']}")
    if (longest := max(known["Q"], known["K"])) > LONGEST:
        raise ValueError(f"pair_attention takes up to {LONGEST} queries or keys, not {longest}")


def _problem(
    buffers: Mapping[str, Buffer | None],
    others: Mapping[str, Buffer | None],
    outputs: list[Buffer | None],
    bias: Buffer | None,
    mask: Buffer | None,
    options: Options,
) -> PairProblem:
    tensors = {name: _strided(buffer) for name, buffer in buffers.items() if buffer}
    query, keys = tensors["q"].buffer, tensors["k"].buffer.shape[-2]
    entries, sharers, heads, queries, head_size = query.shape
    tables = {name: as_table(name, buffer) for name, buffer in [("bias", bias), ("mask", mask)] if buffer}
    groups, is_boolean = entries * sharers * heads, mask is not None and mask.dtype == torch.bool
    counts = (tag(entries), tag(sharers)), tag(heads), tag(groups), tag(queries), tag(keys, keys % VECTOR == 0)
    kinds = "".join(tensor.kind for tensor in tensors.values())
    words = {
        f"head={head_size}": True,
        f"strides={kinds}": set(kinds) != {"a"},
        "empty": not groups * queries * keys,
        "ragged": keys % VECTOR != 0,
        **{f"{name}={short_name(table.buffer.dtype)},{table.kind}": True for name, table in tables.items()},
        "gate": "gate" in tensors,
        "tf32": options.tf32,
    }
    return PairProblem(
        dtype=query.dtype,
        sizes={
            "groups": min(groups, MOST_GROUPS),
            "sharers": min(sharers, MOST_SHARERS),
            "queries": min(queries, LONGEST_TUNED),
            "keys": min(max(keys, SHORTEST), LONGEST_TUNED),
        },
        outputs=[output for output in outputs if output is not None],
        layout=" ".join(word for word, applies in words.items() if applies),
        tensors=tensors,
        others={name: None for name in buffers if name not in tensors} | dict(others),
        tables=tables,
        shape=Sizes(*counts, *map(constexpr, (1, head_size, head_size))),
        rules=Rules(options.scale_for(head_size), REPLACES=constexpr(is_boolean), TF32=constexpr(options.tf32)),
    )


def as_table(name: str, buffer: Buffer) -> Strided:
    entry, sharer, head, query, key = _strided(buffer).strides
    return Strided(buffer, (entry, 0, head, query, key) if name == "bias" else (entry, 0, 0, sharer, key))


def _strided(buffer: Buffer) -> Strided:
    """A size of 1 gets a stride that is as aligned as the others, so that it compiles as larger sizes do."""
    *outer, column = broadcast_strides(buffer)
    unused = 0 if Strided(buffer, (*outer, column)).is_aligned else 1
    return Strided(
        buffer, (*(own if size > 1 else unused for size, own in zip(buffer.shape, outer, strict=False)), column)
    )
