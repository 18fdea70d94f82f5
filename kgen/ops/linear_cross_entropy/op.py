"""The cross-entropy of a linear layer's logits, and its backward pass. The template explains the method."""

from collections.abc import Collection
from dataclasses import replace
from operator import index
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Definition, Problem, Workload, wrapper
from kgen.dtypes import short_name
from kgen.ops.arguments import autocast_dtype, check_float, check_shape, choice, dense, flag, number, wants_gradient
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.cross_entropy.op import IGNORED_EVERY, REDUCTIONS, check_settings
from kgen.ops.linear_cross_entropy import references
from kgen.ops.linear_cross_entropy.variants import CHUNKED, CLASS_ALIGNMENT, RESCALE, HeadProblem, padded
from kgen.primitives.rounding import INTERPRETING
from kgen.strides import contiguous_strides, memory_of

LEAVES = "input", "linear_weight", "linear_bias"
SUMS = "input_sums", "weight_sums", "bias_sums"
# More tokens only repeat the same chunks, and a wider layer lengthens all candidates' products alike.
MOST_TUNED_TOKENS, MOST_TUNED_HIDDEN = 8192, 2048
# Of the logits that candidates are checked on. With less, the labels' gradients would hide the softmax's.
CHECKED_DEVIATION = 3.0

WORKLOADS = [
    Workload(shape, torch.bfloat16)  # tokens, hidden, classes
    for shape in [(6, 16, 40), (8192, 2048, 128256), (6000, 896, 151936), (8192, 768, 50257)]
]
_EVERY_OPTION = {"bias": True, "weight": True, "label_smoothing": 0.1, "softcap": 5.0, "logit_scale": 0.7}
EDGE_CASES = [
    Workload((5, 24, 24001), torch.bfloat16),
    Workload((9, 17, 197), torch.bfloat16, options={**_EVERY_OPTION, "z_loss": 0.01}),
    Workload((3, 8, 17000), torch.float16, options={**_EVERY_OPTION, "reduction": "none", "autocast": True}),
]


@wrapper()
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The cross-entropy of `input @ linear_weight.T + linear_bias`, of whose logits it holds 512 MiB at most.

    Args:
        input: [..., hidden].
        linear_weight: [classes, hidden].
        target: [...], of class indices.
        weight: One for each class.
        ignore_index: None is -100, as in torch.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        logit_scale: Multiplies the logits, before the softcap.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to the loss of each token that is not ignored.
        dtype: The loss's: the input's or float32. By default the input's, and under autocast float32.
    """
    dense("target", target, dense("input", input))
    leaves = input, dense("linear_weight", linear_weight, input), linear_bias
    for name, tensor in ("linear_bias", linear_bias), ("weight", weight):
        if tensor is not None:
            dense(name, tensor, input)
    if wants_gradient(weight):
        raise ValueError("linear_cross_entropy has no gradient for its weight, which weighs the classes: detach it")
    if linear_weight.ndim != 2:
        raise ValueError(f"linear_weight must be [classes, hidden], not {list(linear_weight.shape)}")
    if target.dtype != torch.int64:
        raise TypeError(f"target must hold class indices as torch.int64, not {target.dtype}")
    if not input.ndim or target.shape != input.shape[:-1]:
        raise ValueError(f"input must be [..., hidden] and target [...], not {[*input.shape]} and {[*target.shape]}")
    if not hasattr(ignore_index := -100 if ignore_index is None else ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    lowered = autocast_dtype(input)
    for name, tensor in zip(LEAVES, leaves, strict=True):
        if not lowered and tensor is not None and tensor.dtype != input.dtype:
            raise TypeError(f"{name} must be {input.dtype} as the input is, unless under autocast, not {tensor.dtype}")
    if dtype is None:
        dtype = torch.float32 if lowered else input.dtype
    if dtype not in (input.dtype, torch.float32):
        raise TypeError(f"dtype must be torch.float32 or the input's {input.dtype}, not {dtype!r}")
    # With a dy for each token the gradients cannot be summed early. On the CPU, autograd does the work.
    is_early = choice("reduction", reduction, REDUCTIONS) != "none" and (input.is_cuda or bool(INTERPRETING))
    is_flat = input.ndim == 2
    loss = LinearCrossEntropy(
        input if is_flat else input.reshape(target.numel(), input.shape[-1]),
        linear_weight,
        target if is_flat else target.reshape(target.numel()),
        linear_bias,
        weight,
        reduction,
        index(ignore_index),
        number("label_smoothing", label_smoothing),
        None if softcap is None else number("softcap", softcap),
        None if logit_scale is None or (scale := number("logit_scale", logit_scale)) == 1 else scale,
        number("z_loss", z_loss),
        lowered or input.dtype,
        *[is_early and wants_gradient(leaf) for leaf in leaves],
    ).run()["loss"]
    return (loss if is_flat or reduction != "none" else loss.view(target.shape)).to(dtype)


class _Head(BuiltIn):
    """What both passes take."""

    input: Tensor
    """[tokens, hidden]."""
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None
    weight: Tensor | None
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    logit_scale: float | None
    z_loss: float
    dtype: torch.dtype
    """That of the products' operands, and of the logits."""
    wants_input: bool
    wants_weight: bool
    wants_bias: bool
    """Whether this pass makes the gradient."""

    workloads = WORKLOADS
    edge_cases = EDGE_CASES

    @property
    def leaves(self) -> tuple[Any, ...]:
        return self.input, self.linear_weight, self.linear_bias

    @property
    def wants(self) -> tuple[bool, ...]:
        return self.wants_input, self.wants_weight, self.wants_bias

    def sum_buffers(self) -> list[Buffer | None]:
        self.check()
        classes, hidden = self.linear_weight.shape
        shapes = self.input.shape, (padded(classes), hidden), (padded(classes),)
        return [Buffer(shape, torch.float32) if on else None for shape, on in zip(shapes, self.wants, strict=True)]

    def check(self) -> None:
        known: dict[str, int] = {}
        shapes = {"input": "tokens hidden", "linear_weight": "classes hidden", "linear_bias": "classes"}
        for name, letters in (shapes | {"weight": "classes", "target": "tokens"}).items():
            if (tensor := getattr(self, name)) is not None:
                check_shape(name, tensor.shape, letters, known)
                check_float("linear_cross_entropy", self.dtype if name == "target" else tensor.dtype)
        if self.target.dtype != torch.int64:
            raise TypeError(f"target must hold class indices as torch.int64, not {self.target.dtype}")
        if not 0 < known["classes"] <= 2**30:
            raise ValueError(f"linear_weight must have from 1 to 2^30 classes, not {known['classes']}")
        if self.wants_bias and self.linear_bias is None:
            raise ValueError("there is no linear_bias to find the gradient of")
        choice("reduction", self.reduction, REDUCTIONS)
        check_settings(self.ignore_index, self.label_smoothing)
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap must be positive or None, not {self.softcap}")
        if not self.z_loss >= 0:
            raise ValueError(f"z_loss must be 0 or more, not {self.z_loss}")

    def dtype_words(self) -> list[str]:
        given = {name: leaf for name, leaf in zip(LEAVES, self.leaves, strict=True) if leaf is not None}
        return [f"{name}:{short_name(leaf.dtype)}" for name, leaf in given.items() if leaf.dtype != self.dtype]

    def chunked(self, **buffers: Any) -> Problem:
        """No stride is in the bucket: only torch reads the floats, and the kernels take any stride of the target."""
        (tokens, hidden), classes = self.input.shape, self.linear_weight.shape[0]
        options = {
            "ragged": classes % CLASS_ALIGNMENT,
            "bias": self.linear_bias is not None,
            "weight": self.weight is not None,
            "smoothed": self.label_smoothing,
            "softcap": self.softcap is not None,
            "scaled": self.logit_scale is not None,
            "unreduced": self.reduction == "none",
            "gradients": any(self.wants),
        }
        sizes = {"tokens": min(tokens, MOST_TUNED_TOKENS), "hidden": min(hidden, MOST_TUNED_HIDDEN), "classes": classes}
        layout = ", ".join([*self.dtype_words(), *(word for word, is_on in options.items() if is_on)])
        return HeadProblem(dtype=self.dtype, sizes=sizes, layout=layout, call=self, **buffers)

    def is_empty(self) -> bool:
        return not self.input.numel()

    def resized(self, tokens: int, hidden: int, classes: int) -> Self:
        """On contiguous Buffers."""
        shapes = {"input": (tokens, hidden), "linear_weight": (classes, hidden), "target": (tokens,)}
        shapes |= {"linear_bias": (classes,), "weight": (classes,)}
        buffers: Named = {name: (one := getattr(self, name)) and Buffer(shapes[name], one.dtype) for name in shapes}
        return replace(self, **buffers)

    def stand_in(self) -> Self:
        (tokens, hidden), classes = self.input.shape, self.linear_weight.shape[0]
        return self.resized(min(tokens, MOST_TUNED_TOKENS), min(hidden, MOST_TUNED_HIDDEN), classes)

    def condition(self) -> None:
        """Labels all over the classes, with some ignored. Weights are positive, so that no sum cancels."""
        (classes, hidden), labels = self.linear_weight.shape, memory_of(self.target)
        labels.random_(classes, generator=torch.Generator(labels.device).manual_seed(0))
        labels[IGNORED_EVERY - 1 :: IGNORED_EVERY] = self.ignore_index
        memory_of(self.linear_weight).mul_(CHECKED_DEVIATION / max(hidden, 1) ** 0.5 / abs(self.logit_scale or 1))
        if self.weight is not None:
            memory_of(self.weight).abs_().add_(0.5)


class LinearCrossEntropy(_Head, name="linear_cross_entropy"):
    variants = CHUNKED
    returns = "loss", "unit", *SUMS
    nondifferentiable = "unit", *SUMS

    def outputs(self) -> list[Buffer | None]:
        """A gradient is its sums times the unit and the loss's own gradient."""
        loss = Buffer(self.target.shape if self.reduction == "none" else (), torch.float32)
        return [loss, Buffer((), torch.float32), *self.sum_buffers()]

    def describe(self, loss: Buffer, unit: Buffer, *sums: Buffer | None) -> Problem:
        if self.reduction == "none" and any(self.wants):
            raise ValueError("the forward pass can make gradients only of a mean or a sum")
        return self.chunked(loss=loss, unit=unit, sums=sums)

    def saves(self) -> list[str]:
        return [*LEAVES, "target", "weight", "unit", *SUMS]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        wants = [name in needed for name in LEAVES]
        early = [outputs["unit"], *(outputs[name] if on else None for name, on in zip(SUMS, wants, strict=True))]
        # The sums are constants to autograd, so a second derivative must start from the inputs.
        if torch.is_grad_enabled() or any(want > made for want, made in zip(wants, self.wants, strict=True)):
            early = [None] * len(early)
        early = [None if one is None else one.contiguous() for one in early]  # a hook may have changed the layout
        found = LinearCrossEntropyBackward(*[*self][: -len(wants)], *wants, grads["loss"], *early).run()
        return dict(zip(LEAVES, found.values(), strict=True))

    def reference(self) -> list[Tensor | None]:
        return references.forward(self)

    def sample(self, loss: Tensor, unit: Tensor, *sums: Tensor | None) -> Any:
        excerpt = references.Excerpt(self, None, self.dtype)
        return [(excerpt, [loss, unit, *excerpt.pieces(sums)])]

    @classmethod
    def from_workload(
        cls,
        workload: Workload,
        *,
        bias: bool = False,
        weight: bool = False,
        reduction: str | None = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        logit_scale: float | None = None,
        z_loss: float = 0.0,
        autocast: bool = False,
        gradients: bool = True,
    ) -> Self:
        """The shape is tokens, hidden and classes. With `autocast` the leaves are float32. `none` is read as None."""
        if len(workload.shape) != 3 or workload.dim != -1:
            raise ValueError(f"a workload of linear_cross_entropy is TOKENSxHIDDENxCLASSES with no dim, not {workload}")
        tokens, hidden, classes = workload.shape
        stored = torch.float32 if flag("autocast", autocast) else workload.dtype
        reduction = choice("reduction", "none" if reduction is None else reduction, REDUCTIONS)
        is_early = flag("gradients", gradients) and reduction != "none"
        return cls(
            Buffer((tokens, hidden), stored),
            Buffer((classes, hidden), stored),
            Buffer((tokens,), torch.int64),
            Buffer((classes,), stored) if flag("bias", bias) else None,
            Buffer((classes,), torch.float32) if flag("weight", weight) else None,
            reduction,
            -100,
            number("label_smoothing", label_smoothing),
            None if softcap is None else number("softcap", softcap),
            None if logit_scale in (None, 1) else number("logit_scale", logit_scale),
            number("z_loss", z_loss),
            workload.dtype,
            *(is_early, is_early, is_early and bias),
        )


class LinearCrossEntropyBackward(_Head, name="linear_cross_entropy.backward"):
    dy: Tensor
    unit: Tensor | None
    input_sums: Tensor | None
    weight_sums: Tensor | None
    bias_sums: Tensor | None
    """The forward pass's, if it has made them. Otherwise the logits are made again."""

    variants = (RESCALE, *CHUNKED)
    returns = "dinput", "dweight", "dbias"
    backward = Definition.backward_by_reference

    @property
    def sums(self) -> tuple[Any, ...]:
        return self.input_sums, self.weight_sums, self.bias_sums

    def outputs(self) -> list[Buffer | None]:
        self.check()
        return [
            Buffer(leaf.shape, leaf.dtype) if on else None for leaf, on in zip(self.leaves, self.wants, strict=True)
        ]

    def describe(self, *gradients: Buffer | None) -> Problem:
        sums, shape = self.sum_buffers(), self.target.shape if self.reduction == "none" else ()
        if (self.dy.shape, self.dy.dtype) != (shape, torch.float32):
            raise ValueError(f"dy must be float32 and have the loss's shape {list(shape)}, not {self.dy}")
        if self.unit is None:
            return self.chunked(dy=self.dy, unit=Buffer((), torch.float32), sums=sums, gradients=gradients)
        pairs = zip((self.unit, *self.sums), (Buffer((), torch.float32), *sums), strict=True)
        if shape or not all(wanted is None or _is_laid_out_as(given, wanted) for given, wanted in pairs):
            raise ValueError("the unit and the sums must be those that the forward pass made")
        layout = ", ".join([*self.dtype_words(), "early"])
        buffers: Named = {"dy": self.dy, "unit": self.unit, "sums": self.sums, "gradients": gradients}
        return HeadProblem(dtype=self.dtype, sizes={}, layout=layout, call=self, has_sums=True, **buffers)

    def reference(self) -> list[Tensor | None]:
        return references.backward(self)

    def stand_in(self) -> Self:
        if self.unit is None:
            small = super().stand_in()
            return replace(small, dy=Buffer(small.target.shape[: self.dy.ndim], torch.float32))  # type: ignore[arg-type]
        small = self.resized(67, 65, 127)  # the last pass has one candidate, so this is only a check
        return replace(small, **dict[str, Any](zip(SUMS, small.sum_buffers(), strict=True)))

    def sample(self, *gradients: Tensor | None) -> Any:
        if self.unit is not None:
            return [(self, gradients)]
        excerpt = references.Excerpt(self, self.dy, self.dtype)
        return [(excerpt, excerpt.pieces(gradients))]

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        options["gradients"] = True
        forward = LinearCrossEntropy.from_workload(workload, **options)
        loss, *early = forward.outputs()
        wants = True, True, forward.linear_bias is not None
        return cls(*[*forward][: -len(wants)], *wants, loss, *(early if any(forward.wants) else [None] * len(early)))


def _is_laid_out_as(given: Any, wanted: Buffer) -> bool:
    if given is None or (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
        return False
    steps = zip(given.shape, given.stride(), contiguous_strides(given.shape), strict=True)
    return not given.numel() or all(size == 1 or stride == dense for size, stride, dense in steps)
