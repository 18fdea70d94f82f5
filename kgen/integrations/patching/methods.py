"""Reads a method as a syntax tree, and makes a method of a changed tree."""

import ast
import copy
import inspect
import linecache
from collections.abc import Iterator, Mapping
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

_NOT_A_MODELS_OWN = {*PreTrainedModel.__mro__, GenerationMixin}


class Left(Exception):
    """Says why a part of a model stays as it was."""


def methods_of(kind: type) -> dict[str, FunctionType]:
    names = dict.fromkeys(name for base in kind.__mro__ if base not in _NOT_A_MODELS_OWN for name in vars(base))
    found = {name: inspect.getattr_static(kind, name) for name in names if not name.startswith("__")}
    return {name: one for name, one in found.items() if isinstance(one, FunctionType)}


def names_in(method: Any) -> tuple[str, ...]:
    """The globals and attributes that it mentions."""
    return getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())


def child_called(node: ast.AST) -> str | None:
    """`name`, if the node is `self.name(...)`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
            return name
    return None


def call(function: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), [*args], [*keywords])


def tree_of(method: FunctionType) -> ast.FunctionDef:
    """A copy, without the decorators. The source must compile to the very code that is running."""
    function = inspect.unwrap(method)
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    codes, trees = _compiled(source, code.co_filename)
    if code not in codes or (tree := trees.get((code.co_name, code.co_firstlineno))) is None:
        raise Left(f"the source of {code.co_qualname} is missing, or has changed since it was imported")
    names = (*code.co_names, *code.co_varnames)
    if code.co_varnames[:1] != ("self",) or any(name.startswith("_") and "__" in name[1:-2] for name in names):
        raise Left(f"{code.co_qualname} has no `self`, or has private names, which only its class can resolve")
    tree = copy.deepcopy(tree)
    tree.decorator_list = []
    return tree


@lru_cache(8)
def _compiled(source: str, file: str) -> tuple[list[CodeType], dict[tuple[str, int], ast.FunctionDef]]:
    try:
        module = ast.parse(source)
    except SyntaxError:
        return [], {}
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    trees = {(one.name, min([one.lineno, *(line.lineno for line in one.decorator_list)])): one for one in functions}
    return [*codes_in(compile(module, file, "exec", dont_inherit=True))], trees


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from codes_in(inner)


def rebuilt(method: Any, tree: ast.FunctionDef, helpers: Mapping[str, Any]) -> FunctionType:
    """The tree as a function with the method's globals, defaults and decorators. The `helpers` join its closure."""
    code, cells = method.__code__, method.__closure__ or ()
    if (inner := getattr(method, "__wrapped__", None)) is not None:
        holds = [cell == CellType(inner) for cell in cells] if isinstance(inner, FunctionType) else []
        if not any(holds):
            raise Left(f"{method.__qualname__} has a decorator that kgen cannot see through")
        inner = rebuilt(inner, tree, helpers)
        cells = tuple(CellType(inner) if is_inner else cell for cell, is_inner in zip(cells, holds, strict=True))
        code = code.replace()  # Dynamo limits the compiles of each code object
    else:
        known = dict(zip(code.co_freevars, cells, strict=True)) | {name: CellType(one) for name, one in helpers.items()}
        outer: Any = ast.parse(f"def outer({', '.join(known)}): pass")
        outer.body[0].body = [tree]
        compiled = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", dont_inherit=True)
        own = next(one for one in codes_in(compiled) if one.co_qualname == f"outer.<locals>.{tree.name}")
        code, cells = own.replace(co_qualname=code.co_qualname), tuple(known[name] for name in own.co_freevars)
    function = FunctionType(code, method.__globals__, None, method.__defaults__, cells)
    function.__kwdefaults__ = method.__kwdefaults__
    update_wrapper(function, method)
    del vars(function)["__wrapped__"]  # it would lead to the old code
    if inner:
        vars(function)["__wrapped__"] = inner
    return function


def is_intercepted(module: Any) -> bool:
    """Whether calling the module runs anything beside its class's `forward`."""
    every = torch.nn.modules.module
    return bool(
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )
