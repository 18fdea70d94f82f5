"""Rules of the code base."""

import ast
import re

import pytest
from helpers import ROOT, python

MAY_IMPORT = {
    "dtypes": set(),
    "modes": set(),
    "spelling": {"dtypes"},
    "cache": set(),
    "templates": {"dtypes"},
    "primitives": {"triton"},
    "generated": {"triton", "primitives"},
    "autotune": {"torch", "triton", "dtypes", "modes", "cache"},
    "ops": {"torch", "triton", "dtypes", "autotune", "primitives", "generated"},
    "integrations": {"torch", "modes", "cache", "autotune", "ops"},
    "bench": {"torch", "triton", "dtypes", "autotune", "ops"},
    "serving": {"torch", "triton", "dtypes", "modes", "spelling", "cache", "autotune", "ops"},
}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way(part):
    files = [*(ROOT / "kgen").glob(f"{part}.py"), *(ROOT / "kgen" / part).rglob("*.py")]
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names):
                    imported = name.removeprefix("kgen.").split(".")[0]
                    if imported in {*MAY_IMPORT, "cli", "torch", "triton"}:
                        assert imported in {part, *MAY_IMPORT[part]}, f"{path} imports {name}"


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
