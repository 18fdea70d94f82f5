"""Gives a model `attn_implementation="kgen"`, where its layers then compute what they did."""

import ast
import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kgen.integrations.huggingface import arguments
from kgen.integrations.huggingface.attention import attend
from kgen.integrations.huggingface.lazy_mask import additive, lower_triangle
from kgen.integrations.patching import vocabulary
from kgen.integrations.patching.methods import Left, methods_of, names_in, tree_of
from kgen.integrations.patching.probing import agree, drawn, probing, twin_of

_INTERFACE, _FORMER = "ALL_ATTENTION_FUNCTIONS", "_kgen_former_attention"
# They compute what "eager" does, and not on the CPU.
_LIKE_EAGER = "eager", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention"
_KNOWN = frozenset(inspect.signature(attend).parameters)


def switch(root: torch.nn.Module) -> dict[Any, str | None]:
    """Gives each attention layer with the reason why it was left, if it was.

    A model makes the masks for all the layers in it, so it changes only if all of those do. So does whatever shares its
    config.
    """
    models = [one for one in root.modules() if isinstance(one, PreTrainedModel)]
    reasons = dict(_compared(root))
    reasons |= {one: "it has its own attention" for one in models if not one._can_set_attn_implementation()}
    culprits = {id(getattr(one, "config", one)): one for one, reason in reasons.items() if reason}

    def culprits_in(model: torch.nn.Module) -> list[Any]:
        return [culprits[key] for one in model.modules() if (key := id(getattr(one, "config", one))) in culprits]

    while model := next((one for one in models if id(one.config) not in culprits and culprits_in(one)), None):
        culprits[id(model.config)] = culprits_in(model)[0]
    switched = {one: None for model in models if id(model.config) not in culprits for one in model.modules()}
    for layer in [layer for layer, reason in reasons.items() if not reason and layer not in switched]:
        culprit = culprits.get(id(layer.config))
        reasons[layer] = f"it shares its masks with {type(culprit).__name__}" if culprit else "it is in no model"
    if not all(reasons.values()):
        _choose_kgen(root, [one for one in switched if isinstance(vars(one).get("config"), PreTrainedConfig)])
    return reasons


def _choose_kgen(root: torch.nn.Module, modules: list[Any]) -> None:
    """Another model may have been built from the same config, so this one first gets its own."""
    if not (modules := [one for one in modules if one.config._attn_implementation != "kgen"]):
        return
    copies: dict[int, Any] = {}
    for own in map(vars, root.modules()):
        own.update({name: copy.deepcopy(one, copies) for name, one in own.items() if isinstance(one, PreTrainedConfig)})
    for module in modules:
        setattr(module, _FORMER, module.config._attn_implementation)
    for module in modules:
        module.config._attn_implementation_internal = "kgen"
        if isinstance(module, PreTrainedModel):
            module.get_correct_attn_implementation("kgen")  # at which kgen starts to watch its forward


def restore(root: torch.nn.Module) -> None:
    module: Any
    for module in root.modules():
        if _FORMER in vars(module):
            former = vars(module).pop(_FORMER)
            if module.config._attn_implementation == "kgen":
                module.config._attn_implementation_internal = former


def _compared(root: torch.nn.Module) -> Iterator[tuple[Any, str | None]]:
    calls: dict[type, list[Any]] = {}
    for layer in root.modules():
        try:
            if (kind := type(layer)) not in calls:
                users = [one for one in methods_of(kind).values() if _INTERFACE in names_in(one)]
                calls[kind] = [found for method in users for found in _calls_in(method)]
            for eager, call, scope in calls[kind]:
                _compare(layer, eager, call, scope)
        except Left as left:
            yield layer, str(left)
        else:
            if calls[kind]:
                yield layer, None


def _calls_in(method: Any) -> list[tuple[Any, ast.Call, dict[str, Any]]]:
    """Each call of the function that the method takes from the interface, with its eager function and its globals."""
    nodes, scope, found = [*ast.walk(tree_of(method))], inspect.unwrap(method).__globals__, []
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            match node.value:
                case ast.Call(func=ast.Attribute(ast.Name(id=table), "get_interface"), args=[_, ast.Name(id=eager)]):
                    name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                    calls = [one for one in nodes if isinstance(one, ast.Call) and ast.unparse(one.func) == name]
                    found += [(scope.get(eager), one, scope) for one in calls if table == _INTERFACE]
    if not found:
        raise Left("kgen cannot read how it calls its attention function")
    return found


def _compare(layer: Any, eager: Any, call: ast.Call, scope: dict[str, Any]) -> None:
    """With the layer's own options, and scores that are large enough to show a softcap."""
    implementation = getattr(getattr(layer, "config", None), "_attn_implementation", None)
    if implementation == "kgen":
        return
    if implementation != "sdpa" and implementation not in _LIKE_EAGER:
        raise Left(f"kgen does not know what its attention, {implementation!r}, computes")
    if getattr(layer.config, "output_attentions", False):
        raise Left("its config has output_attentions, and kgen never holds the attention weights")
    if implementation == "eager":
        vocabulary.check(eager, vocabulary.ATTENTION, may_compare=True)
    for name in filter(None, (keyword.arg for keyword in call.keywords)):
        if name not in _KNOWN and not arguments.is_harmless(name, None):
            raise Left(f"it passes `{name}` to its attention, which kgen does not know")
    with probing():
        twin = twin_of(layer, with_children=False)
        twin.training, options = True, dict[str, Any](scaling=0.25)
        for keyword in (one for one in call.keywords if one.arg != "dropout"):  # which may ask a child for its rate
            with suppress(NameError):  # it depends on the call
                value = eval(compile(ast.Expression(keyword.value), "<option>", "eval"), scope | {"self": twin})
                options |= {keyword.arg: value} if keyword.arg and keyword.arg != "attention_mask" else {}
        options["dropout"], group = 0.0, getattr(twin, "num_key_value_groups", 1)
        heads = next((len(one) for one in options.values() if torch.is_tensor(one) and one.ndim), 2 * group)
        spread = torch.logspace(-1, 1.5, 6, dtype=torch.float32)[:, None] / (4 * (options["scaling"] or 0.25))
        tensors = drawn(1, heads, 6, 16, scale=spread), drawn(1, heads // group, 6, 16), drawn(1, heads // group, 6, 16)
        mask = additive(lower_triangle(6, 6, torch.device("cpu")), torch.float32)[None, None]

        def run(function: Any) -> torch.Tensor:
            return function(twin, *tensors, mask, **options)[0]

        theirs = ALL_ATTENTION_FUNCTIONS["sdpa"] if implementation == "sdpa" else eager
        if not agree(partial(run, theirs), partial(run, attend), tensors):
            is_eagers = agree(partial(run, eager), partial(run, attend), tensors)
            advice = ', which drops one of its options: load it with attn_implementation="eager"' * is_eagers
            raise Left(f'kgen gives other results than "{implementation}"{advice}')
