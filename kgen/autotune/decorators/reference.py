"""The testbed of a decorated kernel that has a `reference`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kgen.autotune.decorators.scratch import Care, ScratchCopies
from kgen.autotune.tuner.accuracy import Expectation
from kgen.runtime.call import Arguments, Call
from kgen.runtime.compat import is_descriptor

Reference = Callable[[Arguments], Mapping[str, torch.Tensor]]


class CheckedCopies(ScratchCopies):
    def __init__(self, call: Call, care: Care, reference: Reference) -> None:
        super().__init__(care)
        self._call, self._reference = self._on_copies(call), reference
        arguments = self._call.arguments
        self._arguments = {name: value.base if is_descriptor(value) else value for name, value in arguments.items()}
        self.reset()
        expected = self._expected(self._arguments)
        self._outputs = {name: self._arguments[name] for name in expected}
        self._expectation = Expectation(
            lambda *values: self._expected(dict(zip(self._arguments, values, strict=True))).values(),
            list(self._arguments.values()),
        )
        self._only_written = [output for output in self._outputs.values() if self._is_only_written(output, expected)]

    def _written_by(self, call: Call) -> None:
        """An output is read from its copy, also after a config that forgets to write it."""

    def _expected(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        results = self._reference({name: _fresh(value) for name, value in arguments.items()})
        kernel = self._call.kernel.__name__
        if not isinstance(results, Mapping) or not results:
            raise TypeError(f"the reference of {kernel} must return a dict from output names to tensors")
        for name, result in results.items():
            if not (isinstance(arguments.get(name), torch.Tensor) and isinstance(result, torch.Tensor)):
                raise ValueError(f"the reference of {kernel} returns {name!r}, which must be a tensor and name one")
            if name in self._care.read_only:
                raise ValueError(f"the reference of {kernel} returns {name!r}, which read_only names")
        # Storing to the output rounds too.
        return {name: result.to(arguments[name].dtype) for name, result in results.items()}

    def _is_only_written(self, output: torch.Tensor, expected: Mapping[str, torch.Tensor]) -> bool:
        """Such an output may hold the right answer from an earlier call, so it is spoiled before each check."""
        self.reset()
        if not output.any():  # the kernel may count on zeros that the reference does not mention
            return False
        _spoil(output)
        again = self._expected(self._arguments)
        return all(torch.allclose(again[name], expected[name], rtol=0, atol=0, equal_nan=True) for name in expected)

    def fault(self, run: Callable[[], object]) -> str | None:
        self.reset()
        for output in self._only_written:
            _spoil(output)
        run()
        return self._expectation.fault(list(self._outputs.values()))


def _spoil(output: torch.Tensor) -> None:
    output.fill_(torch.nan if output.is_floating_point() else 0)  # an integer may be used as an index


def _fresh(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_fresh, value))
    return value.clone() if isinstance(value, torch.Tensor) else value
