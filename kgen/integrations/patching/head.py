"""Makes a model's head give LazyLogits in training, and keeps those out of what the model returns."""

import ast
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kgen.integrations.patching.fusing import is_left_to_torch
from kgen.integrations.patching.lazy_logits import LazyLogits
from kgen.integrations.patching.methods import Left, call, child_called, is_intercepted, names_in
from kgen.integrations.patching.probing import agree, drawn, probing, twin_of
from kgen.ops.arguments import FLOATS, autocast_dtype

PROBED_HIDDEN = 8


def name_in(model: Any) -> str:
    if "labels" not in inspect.signature(model.forward).parameters:
        raise Left("its forward takes no labels")
    head = model.get_output_embeddings()
    if not (names := [name for name, child in model.named_children() if child is head]):
        raise Left("no child of the model projects onto a vocabulary")
    if names[0] not in names_in(type(model).forward):
        raise Left(f"its own forward does not call {names[0]}")
    if obstacle := _obstacle(head):
        raise Left(obstacle)
    return names[0]


def _obstacle(head: Any) -> str | None:
    if type(head) is not torch.nn.Linear:
        return f"the head is a {type(head).__module__}.{type(head).__name__}, and not a plain Linear"
    if is_intercepted(head):
        return "the head has hooks, as it does if it is sharded or offloaded by itself"
    if type(head.weight) not in (torch.nn.Parameter, Tensor) and not hasattr(head.weight, "placements"):
        return f"the head's weight is a {type(head.weight).__name__}"
    return None if head.weight.dtype in FLOATS else f"the head's weight is {head.weight.dtype}"


class Deferrer(ast.NodeTransformer):
    """`self.NAME(hidden)` goes through `project`, and what is returned through `finish`."""

    def __init__(self, method: ast.FunctionDef, name: str, helper: Callable[[Any], str]) -> None:
        self._method, self._name, self._helper = method, name, helper

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return self.generic_visit(node) if node is self._method else node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if child_called(node) != self._name or len(node.args) != 1 or node.keywords:
            return node
        known = (ast.Name(name, ast.Load()) for name in ("self", "labels"))
        return ast.copy_location(call(self._helper(project), *known, node.func, *node.args), node)

    def visit_Return(self, node: ast.Return) -> Any:
        node.value = node.value and ast.copy_location(call(self._helper(finish), self.visit(node.value)), node)
        return node


def project(model: Any, labels: Any, head: Any, hidden: Tensor) -> Tensor:
    # accelerate keeps a model's bound `forward`, which so outlives `unpatch`.
    is_patched = hasattr(type(model), "_kgen_plan")
    if labels is None or not (is_patched and model.training and torch.is_grad_enabled()) or is_left_to_torch():
        return head(hidden)
    if obstacle := _obstacle(head):
        warnings.warn(f"kgen.patch has to make the logits: {obstacle}", RuntimeWarning, stacklevel=2)
        return head(hidden)
    is_plain = type(hidden) is Tensor and type(head.weight) in (torch.nn.Parameter, Tensor) and hidden.numel()
    is_valid = hidden.device == head.weight.device and (hidden.dtype == head.weight.dtype or autocast_dtype(hidden))
    return LazyLogits.of(head, hidden) if is_plain and is_valid else head(hidden)


def finish(output: Any) -> Any:
    """Logits that only the loss has used become None."""
    if is_left_to_torch():
        return output
    if isinstance(output, LazyLogits):
        if output.projection.made or not output.projection.has_loss:
            return output.made()
        output.projection.has_ended = True
        return None
    if isinstance(output, dict):  # the key stays, so that a ModelOutput's other entries keep their places
        for name in [name for name, one in output.items() if isinstance(one, LazyLogits)]:
            output[name] = finish(output[name])
    return tuple(map(finish, output)) if type(output) is tuple else output


class _Backbone(torch.nn.Module):
    """Stands for the model under a head, for any of its parts, and for what they return."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> Any:
        return self if name in ("decoder", "language_model") else None

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self


def compare(model: Any, name: str, patched: type) -> None:
    """Runs the model's `forward` on made-up hidden states, of which some give logits far beyond any softcap."""
    with probing():
        head, twin = getattr(model, name), twin_of(model, with_children=False)
        small = torch.nn.Linear(PROBED_HIDDEN, head.out_features, head.bias is not None, dtype=torch.float32)
        hidden = drawn(2, 4, PROBED_HIDDEN, scale=torch.tensor([1.0, 10.0, 100.0, 1.0])[:, None])
        backbone = model.base_model_prefix if model.base_model_prefix in model._modules else "model"
        twin._modules.update({backbone: _Backbone(hidden), name: small})
        twin.training, ids = True, torch.randint(head.out_features, (2, 4))
        given = {"input_ids": ids, "labels": ids.where(torch.arange(8).view(2, 4) != 6, -100), "return_dict": True}
        if "output_router_logits" in inspect.signature(model.forward).parameters:
            given["output_router_logits"] = False

        def loss(kind: type) -> Tensor:
            twin.__class__ = kind
            output = twin.forward(**given)
            if kind is patched and any(torch.is_tensor(one) and one.ndim > 1 for one in output.values()):
                raise Left("its loss needs the logits themselves")
            return output["loss"]

        if not agree(lambda: loss(type(model)), lambda: loss(patched), [hidden, *small.parameters()]):
            raise Left("kgen.linear_cross_entropy gives another loss")
