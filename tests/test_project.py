"""Rules of the code base."""

import ast
import re

import click
import pytest
from helpers import ROOT, python

import kgen
import kgen.autotune
from kgen.cli import main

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


def test_one_tile_kernels_have_no_loop():
    kernels = [
        node
        for path in (ROOT / "kgen/generated").glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and re.search("(inner|attention)_one_tile", node.name)
    ]
    assert kernels and not any(isinstance(node, ast.For | ast.While) for k in kernels for node in ast.walk(k))


def commands(command, path="kgen"):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def test_every_command_option_and_public_name_is_documented():
    docs = "\n".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    words = [f"kgen.{name}" for name in kgen.__all__] + [f"`{name}" for name in kgen.autotune.__all__]
    for path, command in commands(main):
        words += [path, *(option.opts[0] for option in command.params if isinstance(option, click.Option))]
    assert [word for word in words if word not in docs] == []


def test_the_examples_in_the_docs_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)
    assert len(examples) >= 2
    (script := tmp_path / "example.py").write_text("\n".join(examples))
    assert "scale" in python(script).stdout
