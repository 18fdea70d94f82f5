"""Finds a method's *regions*: its calls of norms and activations, together with the arithmetic around them.

    hidden = residual + self.dropout(hidden)
    residual = hidden
    hidden = self.norm(hidden)

becomes `residual, hidden = region(self.norm, residual, self.dropout(hidden))`.

Everything else is an *operand*, which the method still computes itself and in the same order.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kgen.integrations.patching.methods import call, child_called

_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div
_OWN_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda


@dataclass(frozen=True)
class Region:
    name: str
    source: str
    """Of a function `region`, which takes the children and then the operands. It has none of the method's names."""
    children: tuple[str, ...]
    operands: int


@dataclass
class _Draft:
    """A region that may still grow by the next statement."""

    fusable: Mapping[str, str]
    words: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    children: list[str] = field(default_factory=list)
    operands: list[ast.expr] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """The method's, each with the region's value that it holds."""

    def add(self, node: ast.expr) -> str:
        """Gives the region's name for the value."""
        if isinstance(node, ast.Name) and node.id in self.variables:
            return self.variables[node.id]
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return ast.unparse(node)
        if not (parts := _parts(node, self.fusable)):
            known = [ast.dump(one) for one in self.operands]
            if _is_read(node) and ast.dump(node) in known:
                return f"x{known.index(ast.dump(node))}"
            self.operands.append(node)
            return f"x{len(known)}"
        values = [*map(self.add, parts)]
        if isinstance(node, ast.BinOp):
            word, text = (
                type(node.op).__name__,
                ast.unparse(ast.BinOp(ast.Name(values[0]), node.op, ast.Name(values[1]))),
            )
        else:
            self.children.append(child := str(child_called(node)))
            word, text = self.fusable[child], f"child{len(self.children) - 1}({', '.join(values)})"
        self.words.append(word)
        self.lines.append(f"y{len(self.lines)} = {text}")
        return f"y{len(self.lines) - 1}"

    def region(self, results: list[str]) -> Region:
        parameters = [f"child{place}" for place in range(len(self.children))]
        parameters += [f"x{place}" for place in range(len(self.operands))]
        body = [*self.lines, f"return {', '.join(results)}"]
        source = "\n    ".join([f"def region({', '.join(parameters)}):", *body])
        return Region("_".join(self.words), source, tuple(self.children), len(self.operands))


def _is_read(node: ast.AST) -> bool:
    """It only reads a constant, a variable or an attribute of `self`."""
    while isinstance(node, ast.Attribute):
        if isinstance(node := node.value, ast.Name):
            return node.id == "self"
    return isinstance(node, ast.Name | ast.Constant)


def _parts(node: ast.AST, fusable: Mapping[str, str]) -> list[ast.expr]:
    """The arguments of an operation that a region can have, and nothing for an operand."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC):
        return [node.left, node.right]
    if isinstance(node, ast.Call) and child_called(node) in fusable and not node.keywords:
        return [] if any(isinstance(one, ast.Starred) for one in node.args) else node.args
    return []


def _steps(node: ast.AST, fusable: Mapping[str, str]) -> Iterator[ast.AST]:
    """The operations and the operands, in Python's order."""
    for part in _parts(node, fusable):
        yield from _steps(part, fusable)
    yield node


def _keeps_its_order(node: ast.AST, fusable: Mapping[str, str]) -> bool:
    """A region runs after all its operands. One of those might change, in place, what an earlier operation read."""
    has_read = False
    for step in _steps(node, fusable):
        parts = _parts(step, fusable)
        if has_read and not parts and not _is_read(step):
            return False
        has_read |= any(_is_read(part) and not isinstance(part, ast.Constant) for part in parts)
    return True


class Fuser(ast.NodeTransformer):
    def __init__(self, method: ast.FunctionDef, fusable: Mapping[str, str], helper: Callable[[Region], str]) -> None:
        """`fusable` has the children that regions may call, with their types. `helper` gives a region's variable."""
        self._method, self._fusable, self._helper = method, fusable, helper
        nodes = [*ast.walk(method)]
        assigned = {id(target) for node in nodes if isinstance(node, ast.Assign) for target in node.targets}
        self._reads = [node for node in nodes if isinstance(node, ast.Name) and id(node) not in assigned]
        # Their code may run after code that stands below them.
        self._repeating = [one for one in nodes[1:] if isinstance(one, (ast.For, ast.While, *_OWN_SCOPES))]
        self._outer = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}

    def visit(self, node: Any) -> Any:
        if isinstance(node, _OWN_SCOPES) and node is not self._method:
            return node
        if self._starts_region(node) and any(map(self._is_child, _steps(node, self._fusable))):
            draft = _Draft(self._fusable)
            return ast.copy_location(self._call(draft, [draft.add(node)]), node)
        for name in "body", "orelse":
            if isinstance(node, ast.stmt) and not isinstance(node, ast.Try) and hasattr(node, name):
                setattr(node, name, [*self._merged(getattr(node, name))])
        return self.generic_visit(node)

    def _is_child(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and bool(_parts(node, self._fusable))

    def _starts_region(self, node: ast.AST) -> bool:
        return bool(_parts(node, self._fusable)) and _keeps_its_order(node, self._fusable)

    def _merged(self, block: list[Any]) -> Iterator[ast.stmt]:
        """Assignments in a row become one region, while each uses the ones before and has only reads for operands."""
        while block:
            draft, count = _Draft(self._fusable), 0
            while count < len(block) and (name := _target(block[count])) and self._joins(draft, block[count].value):
                draft.variables[name] = draft.add(block[count].value)
                count += 1
            is_region = count > 1 and draft.children
            yield from self._assignments(draft, block[0], block[count - 1]) if is_region else block[:1]
            block = block[count if is_region else 1 :]

    def _joins(self, draft: _Draft, value: ast.expr) -> bool:
        if not draft.variables:
            return self._starts_region(value)
        operands = [step for step in _steps(value, self._fusable) if not _parts(step, self._fusable)]
        return all(map(_is_read, operands)) and any(getattr(one, "id", None) in draft.variables for one in operands)

    def _assignments(self, draft: _Draft, first: Any, last: Any) -> Iterator[ast.stmt]:
        """Only the variables that are read later get a value, since each costs a tensor."""
        holders: dict[str, list[str]] = {}
        for name, value in draft.variables.items():
            if name == _target(last) or self._may_read(name, first, last):
                holders.setdefault(value, []).append(name)
        statements: Any = ast.parse(f"{', '.join(names[0] for names in holders.values())} = ...").body
        statements[0].value = self._call(draft, [*holders])
        for name, *others in holders.values():
            statements += [ast.parse(f"{other} = {name}").body[0] for other in others]
        for statement in statements:
            for node in ast.walk(statement):
                ast.copy_location(node, first)
            yield statement

    def _may_read(self, name: str, first: Any, last: Any) -> bool:
        """Whether anything may want the variable after the statements from `first` to `last`."""
        repeated = {id(node) for one in self._repeating if one.lineno <= first.lineno for node in ast.walk(one)}
        end = last.end_lineno, last.end_col_offset
        reads = (one for one in self._reads if one.id == name)
        return name in self._outer or any(id(one) in repeated or (one.lineno, one.col_offset) > end for one in reads)

    def _call(self, draft: _Draft, results: list[str]) -> ast.Call:
        children = [ast.Attribute(ast.Name("self", ast.Load()), name, ast.Load()) for name in draft.children]
        return call(self._helper(draft.region(results)), *children, *map(self.visit, draft.operands))


def _target(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None
