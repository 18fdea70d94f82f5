"""Rules of the code base."""

import ast
import graphlib
import re

import pytest
from helpers import ROOT, python

# From the bottom up. Each may import those on the lines above it.
LAYERS = [
    "dtypes modes cache primitives",
    "spelling strides templates generated",
    "runtime",
    "autotune.tuner",
    "autotune.decorators",
    "autotune.operators",
    "autotune",
    "rows",
    "fusion",
    "ops",
    "integrations flash_attn bench",
    "serving",
    "cli",
    "__main__",
]
HEIGHTS = {f"kgen.{part}": height for height, line in enumerate(LAYERS) for part in line.split()}


@pytest.fixture(scope="module")
def imports():
    """Of each module. `kgen` itself is left out: it imports a public name only when that is first used."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "kgen").rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items() if name != "kgen.__init__"}

    def imported_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for inner in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield inner if inner in paths else node.module

    return {name: set(imported_by(path)) - {"kgen"} for name, path in paths.items()}


def part_of(module):
    return max((part for part in HEIGHTS if f"{module}.".startswith(f"{part}.")), key=len)


def test_imports_go_down_the_layers(imports):
    for module, imported in imports.items():
        for other in (name for name in imported if name in imports):
            own, theirs = part_of(module), part_of(other)
            assert own == theirs or HEIGHTS[theirs] < HEIGHTS[own], f"{module} imports {other}"


def test_no_modules_import_each_other(imports):
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) >= len(imports) > 100


@pytest.mark.parametrize(
    "parts, forbidden",
    [
        (("kgen.cache", "kgen.templates", "kgen.modes", "kgen.dtypes", "kgen.spelling"), ("torch", "triton")),
        (("kgen.primitives", "kgen.generated"), ("torch",)),
        (("kgen.ops", "kgen.rows"), ("kgen.autotune.", "kgen.runtime", "kgen.cache")),
    ],
    ids=["quick to import", "kernels", "built-ins use the public names"],
)
def test_what_a_part_does_without(parts, forbidden, imports):
    pairs = [(module, other) for module, imported in imports.items() if module.startswith(parts) for other in imported]
    assert pairs and [pair for pair in pairs if pair[1].startswith(forbidden)] == []


def test_a_first_call_imports_nothing_slow():
    script = """
import sys, torch, kgen
from kgen.runtime import compat
compat.deterministic, q = lambda: True, torch.ones(1, 1, 2, 8)
kgen.attention(q, q, q), kgen.softmax(q), kgen.rms_norm(q, 8), kgen.quantize_float8(q), kgen.sample(q[0, 0])
kgen.cross_entropy(q, q.argmax(1))
print({"sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert python("-c", script, env={"TRITON_INTERPRET": "1"}).stdout == "set()\n"


def test_one_tile_kernels_have_no_loop():
    kernels = [
        node
        for path in (ROOT / "kgen/generated").glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and re.search("(inner|attention)_one_tile", node.name)
    ]
    assert kernels and not any(isinstance(node, ast.For | ast.While) for k in kernels for node in ast.walk(k))
