"""Sampling tokens with temperature, top-k and top-p."""

import math
from operator import index
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Problem, Workload, wrapper
from kgen.dtypes import short_name
from kgen.ops.arguments import FLOATS, check_float, dense, flag, number
from kgen.ops.built_in import BuiltIn
from kgen.ops.sample.references import kept_weights, variates
from kgen.ops.sample.variants import BY_REJECTION, FEWEST_LANES, LEAST_DEPTH, Sampling
from kgen.primitives.tiles import UNIT_STRIDE, VECTOR, tag
from kgen.rows.corners import corners_of
from kgen.strides import broadcast_strides, memory_of

LARGEST_VOCABULARY, MOST_TUNED_ROWS = 1 << 26, 512
# Beyond any vocabulary, and still an int32.
LARGEST_K = 1 << 30
# A kernel's float32 sums may put the edge of top-p this much further out.
P_ROUNDING = 1e-5
SPREAD = 3.0
"""The standard deviation of typical logits."""

NUCLEUS = {"temperature": 0.8, "top_p": 0.9}
SETTINGS = [NUCLEUS, NUCLEUS | {"spread": 0.1}, NUCLEUS | {"spread": 20}, NUCLEUS | {"top_k": 50}]
WORKLOADS = [
    Workload((2, 100), torch.bfloat16, options=NUCLEUS),  # small enough for the interpreter
    *(Workload((rows, 128256), torch.bfloat16, options=setting) for setting in SETTINGS for rows in (1, 64, 256)),
]
EDGE_CASES = [Workload(shape, torch.bfloat16, options={"per_row": True}) for shape in [(3, 5027), (2, 1000), (5,)]]
EDGE_CASES += [Workload((3, 777), torch.float16, options=NUCLEUS | {"min_p": 0.05, "seeded": True})]


@wrapper()
def sample(
    logits: Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    *,
    min_p: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Draws one int64 token from [vocabulary] logits, or one for each of [rows, vocabulary].

    Each option is a number, or a tensor with a value for each row. They apply in this order.

    Args:
        temperature: Divides the logits. 0 is argmax, with the lowest index on ties.
        top_k: Keeps the k largest, and any tied with the last of them. 0 keeps all.
        top_p: Keeps those up to the first whose running sum of probability exceeds p, and any tied with it.
        min_p: Keeps those that are at least this many times as likely as the likeliest.
        seeds: An int64 for each row. With `offsets`, such as the token's position, it decides the row's draw.
    """
    dense("logits", logits)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if generator is not None and generator.device.type != logits.device.type:
        raise ValueError(f"generator is on {generator.device}, and the logits on {logits.device}")
    if (seeds is None) != (offsets is None) or (seeds is not None and generator is not None):
        raise ValueError("give both seeds and offsets, or a generator, or neither")
    options = _checked_numbers(temperature, top_k, top_p, min_p)
    if seeds is not None:
        options |= {"seed": dense("seeds", seeds), "offsets": dense("offsets", offsets)}
    for name, option in options.items():
        if isinstance(option, Tensor):
            dense("seeds" if name == "seed" else name, option, logits)
    if seeds is None:
        is_greedy = not isinstance(temperature, Tensor) and temperature == 0
        options["seed"] = None if is_greedy else Sample.draw_seed(logits.device, generator)
    return Sample(logits, **options).run()["token"]


def _checked_numbers(temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> dict[str, Any]:
    """The values in a tensor cannot be checked without waiting for the GPU."""
    if not isinstance(temperature, Tensor) and (temperature := number("temperature", temperature)) < 0:
        raise ValueError(f"temperature must be 0 or more, not {temperature}")
    if not isinstance(top_p, Tensor) and not 0 < (top_p := number("top_p", top_p)) <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    if not isinstance(min_p, Tensor) and not 0 <= (min_p := number("min_p", min_p)) <= 1:
        raise ValueError(f"min_p must be from 0 to 1, not {min_p}")
    if not isinstance(top_k, Tensor):
        if isinstance(top_k, bool) or not hasattr(top_k, "__index__"):
            raise TypeError(f"top_k must be an integer, not {top_k!r}")
        if (top_k := min(index(top_k), LARGEST_K)) < 0:
            raise ValueError(f"top_k must be positive, or 0 for no limit, not {top_k}")
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}


class Sample(BuiltIn, name="sample"):
    logits: Tensor
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    seed: Tensor | None
    """None takes the largest logit."""
    min_p: float | Tensor = 0.0
    offsets: Tensor | None = None
    """With these, `seed` has one for each row too. Otherwise a row's offset is its number."""

    variants = (BY_REJECTION,)
    returns = nondifferentiable = ("token",)
    workloads = WORKLOADS
    edge_cases = EDGE_CASES

    @property
    def options(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}

    def outputs(self) -> Buffer:
        return Buffer(self.logits.shape[:-1], torch.int64)

    def describe(self, token: Buffer) -> Problem:
        logits = self.logits
        check_float("sample", logits.dtype)
        if logits.ndim not in (1, 2) or not 1 <= (n := logits.shape[-1]) <= LARGEST_VOCABULARY:
            raise ValueError(
                f"logits must be [vocabulary] or [rows, vocabulary], with a vocabulary from 1 to {LARGEST_VOCABULARY}, "
                f"not {list(logits.shape)}"
            )
        rows, (row_stride, stride) = math.prod(token.shape), (0, *broadcast_strides(logits))[-2:]
        is_shifted = bool(logits.data_ptr() % 16)
        is_aligned = stride == 1 and not (is_shifted or n % VECTOR or row_stride % VECTOR)
        words = ["aligned" if is_aligned else "unaligned" if stride == 1 else "strided"]
        arguments: dict[str, Any] = {"logits": logits, "n": tag(n, is_aligned), "seed": self.seed, "out": token}
        arguments |= {"row_stride": tag(row_stride, is_aligned), "stride": UNIT_STRIDE if stride == 1 else tag(stride)}
        arguments |= {"seed_stride": None}
        per_row = {"offsets": None} if self.offsets is None else {"seed": self.seed, "offsets": self.offsets}
        for name, option in (self.options | per_row).items():
            arguments |= {name: option, f"{name}_stride": None}
            if isinstance(option, Buffer):
                _check_per_row(name, option, rows)
                arguments[f"{name}_stride"] = tag(sum(broadcast_strides(option)))
                words.append(f"{name}:{short_name(option.dtype)}")
        return Sampling(
            dtype=logits.dtype,
            sizes={"n": max(n, FEWEST_LANES * LEAST_DEPTH), "rows": min(rows, MOST_TUNED_ROWS)},
            layout=", ".join(words + ["shifted"] * is_shifted + ["greedy"] * (self.seed is None)),
            arguments=arguments,
        )

    def reference(self) -> Tensor:
        weights, seed = kept_weights(self.logits, **self.options), self.seed
        if seed is not None and not seed.is_meta:
            weights /= variates(weights, seed, self.offsets)
        return weights.argmax(-1)

    def condition(self) -> None:
        memory_of(self.logits).mul_(SPREAD)
        for option, value in (self.temperature, 0.8), (self.top_k, 50), (self.top_p, 0.9), (self.min_p, 0.001):
            if isinstance(option, Tensor):
                memory_of(option).fill_(value)
        if self.offsets is not None and self.offsets.numel() > 1:
            memory_of(self.offsets).copy_(torch.arange(len(memory_of(self.offsets))))

    def sample(self, token: Tensor) -> Any:
        """The kernel and the reference draw differently, so only `verify` can judge."""
        return []

    def verify(self, token: Tensor) -> str | None:
        logits = self.logits
        if not 0 <= token.min() <= token.max() < logits.shape[-1]:
            return "it gives tokens outside the vocabulary"
        for corner in corners_of(logits.shape, [logits.ndim - 1]):
            rows, drawn = corner.cut(logits), corner.cut(token)[..., None]
            heat, k, p, least = (
                corner.cut(one) if torch.is_tensor(one) and one.numel() > 1 else one for one in self.options.values()
            )
            wider = torch.as_tensor(p, dtype=torch.float64) + P_ROUNDING
            narrower = torch.as_tensor(least, dtype=torch.float64) * (1 - P_ROUNDING)
            if not kept_weights(rows, heat, k, wider, narrower).gather(-1, drawn).all():
                return "it draws tokens that are not kept"
            # Every token could be the likeliest by chance, but not by one of less than 1e-9.
            weights = kept_weights(rows, heat, k, p, least)
            if (weights.gather(-1, drawn) == 1).all() and ((weights == 1).sum(-1) / weights.sum(-1)).log10().sum() < -9:
                return "it always draws the likeliest token"
        return None

    @classmethod
    def from_workload(
        cls,
        workload: Workload,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        per_row: bool = False,
        seeded: bool = False,
        spread: float = SPREAD,
    ) -> Self:
        """`per_row` makes each option but `min_p` a tensor, and `seeded` gives each row a seed and an offset.

        `spread` is the standard deviation of the logits in `kgen bench`.
        """
        number("spread", spread)
        if workload.dim != -1:
            raise ValueError(f"sample takes no dim, not {workload}")
        logits, options = Buffer(workload.shape, workload.dtype), _checked_numbers(temperature, top_k, top_p, min_p)
        if flag("per_row", per_row):
            dtypes = {"temperature": torch.float32, "top_k": torch.int64, "top_p": torch.float32}
            options |= {name: Buffer(logits.shape[:-1], dtype) for name, dtype in dtypes.items()}
        if flag("seeded", seeded):
            return cls(
                logits, **options, **{name: Buffer(logits.shape[:-1], torch.int64) for name in ("seed", "offsets")}
            )
        return cls(logits, **options, seed=None if options["temperature"] == 0 else Buffer((), torch.int64))


def _check_per_row(name: str, option: Buffer, rows: int) -> None:
    name, is_integer = "seeds" if name == "seed" else name, name in ("top_k", "seed", "offsets")
    if option.shape not in ((), (1,), (rows,)):
        raise ValueError(f"{name} must be a number, or a tensor of shape [], [1] or [{rows}], not {list(option.shape)}")
    if option.dtype not in ((torch.int32, torch.int64) if is_integer else (*FLOATS, torch.float64)):
        raise TypeError(f"{name} must be {'int32 or int64' if is_integer else 'floating'}, not {option.dtype}")
