"""Mends Dynamo where it would go past a LazyMask's `__torch_function__`."""

from typing import Any

from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

from kgen.integrations.huggingface.lazy_mask import LazyMask


def install() -> None:
    """Torch 2.14 traces `mask[index] = value` as on a plain tensor, so attention would never see the change."""
    variable: Any = TensorWithTFOverrideVariable
    assign = getattr(variable, "mp_ass_subscript_impl", None)
    if assign is None or "mp_ass_subscript_impl" in vars(variable):
        return

    def assign_through_override(self: Any, tracer: Any, index: Any, value: Any) -> Any:
        if self.class_type is LazyMask and value is not None:
            return self.call_method(tracer, "__setitem__", [index, value], {})
        return assign(self, tracer, index, value)

    variable.mp_ass_subscript_impl = assign_through_override
