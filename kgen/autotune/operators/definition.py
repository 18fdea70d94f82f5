"""Definition: an operator written as one class."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from kgen.autotune.operators import recording
from kgen.autotune.operators.declaration import Problem, Variant, Workload
from kgen.autotune.operators.defined import DefinedOperator, expectation_of
from kgen.autotune.operators.parameters import Parameters
from kgen.runtime.buffer import Buffer

Named = dict[str, Any]


class Definition:
    """Subclass it with a `name` to define an operator. Its annotated attributes are the arguments, as in a dataclass.

    An instance is one call. While the call is planned, in `outputs`, `describe`, `saves` and `is_empty`, each tensor is
    a Buffer. In the other methods it is real. A subclass with no `name` only lends its arguments and methods to others.
    """

    operator: ClassVar[DefinedOperator]
    """Made from the class. Call it with the arguments, by place or by name."""

    variants: ClassVar[Sequence[Variant]] = ()
    """The best guess first: it runs when timing is not allowed."""
    returns: ClassVar[Sequence[str]] = ("out",)
    """The names of the outputs."""
    nondifferentiable: ClassVar[Collection[str]] = ()
    """Outputs that have no gradient, and arguments that `backward` gives none."""
    writes: ClassVar[Sequence[str]] = ()
    """Arguments that the kernels change in place."""
    workloads: ClassVar[Sequence[Workload]] = ()
    """The inputs that `kgen tune` prepares for and `kgen bench` measures."""
    edge_cases: ClassVar[Sequence[Workload]] = ()
    """Small, ragged inputs for `check_operator`."""
    min_capability: ClassVar[tuple[int, int]] = (0, 0)
    nvidia_only: ClassVar[bool] = False
    compile_options: ClassVar[Mapping[str, Any]] = {}
    """Triton's options for all of its kernels."""
    bucket_names_strides: ClassVar[bool] = False
    """True promises that layouts which a kernel treats differently get different buckets, so none is checked anew."""
    replays_backward: ClassVar[bool] = False
    """True promises of `backward` what `wrapper` asks of a body, so that a warm backward pass may skip it."""
    namespace: ClassVar[str] = "kgen_user"
    """The op is `torch.ops.NAMESPACE.NAME`."""

    _parameters: ClassVar[Parameters]

    if TYPE_CHECKING:  # a subclass is a dataclass, and takes a Buffer wherever it takes a tensor
        __dataclass_fields__: ClassVar[dict[str, Any]]

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(eq=False)(cls)
        cls._parameters = Parameters(cls, reserved=dir(Definition))
        if name is not None:
            cls.operator = DefinedOperator(name, cls, has_rule=cls.backward is not Definition.backward)

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name in self._parameters.names])

    def run(self) -> Named:
        """Makes the call, and gives its outputs by name. One that this call lacks is None."""
        return self.operator.run(tuple([getattr(self, name) for name in self._parameters.names]))

    # What every operator has.

    def outputs(self) -> Buffer | Sequence[Buffer | None]:
        """One for each name in `returns`, or None where this call has none. Under a compiler, sizes are symbolic."""
        raise NotImplementedError(f"{type(self).__name__} must define `outputs`")

    def describe(self, *outputs: Any) -> Problem:
        """Raises for bad arguments, or gives the Problem that the variants solve. It gets the Buffers of `outputs`."""
        raise NotImplementedError(f"{type(self).__name__} must define `describe`")

    def reference(self) -> Any:
        """The same function in torch. No candidate wins unless it agrees, and it serves CPU tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define `reference`")

    # Autograd.

    def saves(self) -> Collection[str]:
        """The arguments and outputs that `backward` reads. The others reach it as Buffers."""
        return self._parameters.names

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        """The gradient of each argument that is `needed`, by name. `grads` has None for an output that was not used."""
        raise NotImplementedError

    def backward_by_reference(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        """A `backward` that runs the reference again under autograd. It can be differentiated again."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that an argument's gradient is only that of its own use.
            inputs = {name: (tensor := getattr(self, name)).view_as(tensor) for name in needed}
            results = self.operator.in_torch(tuple(dataclasses.replace(self, **inputs)))
        present = [name for name in self.returns if outputs[name] is not None]
        pairs = zip(results if isinstance(results, tuple) else [results], map(grads.get, present), strict=True)
        used = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
        if not used:
            return dict.fromkeys(needed)
        ends, seeds = zip(*used, strict=True)
        found = torch.autograd.grad(ends, [*inputs.values()], seeds, create_graph=create_graph, allow_unused=True)
        return dict(zip(inputs, found, strict=True))

    # Tuning.

    @classmethod
    def from_workload(cls, workload: Workload, *_: Any, **options: Any) -> Self:
        """The call on Buffers. By default each required tensor is the workload's, and the options give the rest."""
        return cls(**cls._parameters.for_workload(workload, options))

    def is_empty(self) -> bool:
        """Whether the kernels have nothing to read. The reference then gives any outputs that are not empty too."""
        return bool(self.writes) and not any(
            getattr(self, name).numel() for name in self.writes if getattr(self, name) is not None
        )

    def stand_in(self) -> Self:
        """The call on Buffers to tune on. It must be of this bucket. Give one if the bucket's sizes vary too widely."""
        return self

    def condition(self) -> None:
        """Makes the random tensors of a tuning call valid, in place. Floats start normal, and integers zero."""

    def sample(self, *outputs: Any) -> Iterable[tuple["Definition", Sequence[Any]]]:
        """The parts to check: smaller calls, each with the pieces of the outputs that its reference should give."""
        return [(self, outputs)]

    def verify(self, *outputs: Any) -> str | None:
        """Names a fault, or gives None: for what a tolerance cannot judge."""
        return None

    def mismatch(self, *outputs: Tensor) -> str | None:
        """Compares the outputs with this call's reference, as the tuner does."""
        return expectation_of(self).fault(outputs)

    @staticmethod
    def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
        """An int64 on the device, so that each replay of a CUDA graph draws anew. `explain` draws nothing."""
        if recording.is_dry():
            return torch.empty((), dtype=torch.int64, device=device)
        if generator is None:
            return torch.randint(2**63 - 1, (), device=device)
        return torch.randint(2**63 - 1, (), device=device, generator=generator)
