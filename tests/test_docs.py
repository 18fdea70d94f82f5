"""The README and the manual: their examples run, their links resolve, and they leave nothing out."""

import os
import re
import runpy
import shlex
import shutil
import sys
from unittest import mock

import click
import pytest
from click.testing import CliRunner
from helpers import DEVICE, ROOT

import kgen
import kgen.autotune
import kgen.rows
import kgen.templates
from kgen import modes
from kgen.autotune.operators import operator, registry
from kgen.cli import main
from kgen.runtime import compat

PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in PATHS}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# Where a command that has checked its arguments and planned its jobs starts to compile, time or probe the machine.
SLOW_STEPS = [
    "kgen.serving.dispatch.local_pools",
    "kgen.serving.warming.warm",
    "kgen.bench.run.run_benchmark",
    "kgen.serving.health.examine",
]


class SlowStepReached(Exception):
    pass


def blocks(page, language):
    return [text for tag, text in FENCE.findall(PAGES[page]) if tag == language]


def prose(page):
    return FENCE.sub("", PAGES[page])


def commands(command=main, path="kgen"):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def command_lines():
    """Each `kgen ...` of a shell block or a help text, without the variables before it."""
    scripts = [block for page in PAGES for block in blocks(page, "sh")] + [one.help for _, one in commands()]
    text = re.sub(r"\s#.*", "", "\n".join(scripts).replace("\\\n", " "))
    parts = (
        re.fullmatch(r"(?:\w+=\S* +)*(?:python3? -m )?(kgen .*)", part.strip())
        for part in re.split(r"&&|[;|>\n]", text)
    )
    return sorted({part[1] for part in parts if part})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory with the files that the examples name. What they change in the process is undone."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "kgen/autotune/tuner/hints.jsonl", tmp_path / "fleet.jsonl")
    shutil.copy(ROOT / "kgen/autotune/tuner/hints.jsonl", tmp_path / "h100.jsonl")
    for name in ("docs", "kgen/autotune/tuner"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "square.py.jinja").write_text(blocks("docs/templates.md", "jinja")[0])
    (tmp_path / "serving.toml").write_text(blocks("docs/workloads.md", "toml")[0])
    (tmp_path / "config.json").write_text('{"n_head": 2, "n_embd": 32, "n_positions": 16, "vocab_size": 100}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")),
        mock.patch.dict(registry._included),
        mock.patch.dict(operator.declared),
    ):
        yield tmp_path
    kgen.disable()
    modes.forget_guesses()
    registry.operators.cache_clear()
    sys.modules.pop("swiglu", None)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, folder, monkeypatch):
    if page != "docs/kernels.md":  # which is about tuning, and has few configs
        monkeypatch.setattr(compat, "deterministic", lambda: True)
    (script := folder / "example.py").write_text("\n".join(blocks(page, "python")).replace('"cuda"', f'"{DEVICE}"'))
    runpy.run_path(str(script))  # from a file, where Triton reads a kernel's source


@pytest.mark.parametrize("line", command_lines())
def test_command_lines_run(line, folder, monkeypatch):
    """To the end if they are cheap, and otherwise up to their slow step."""
    for step in SLOW_STEPS:
        monkeypatch.setattr(step, mock.Mock(side_effect=SlowStepReached))
    monkeypatch.setattr("kgen.cli.jobs.MOST_INTERPRETED_ELEMENTS", sys.maxsize)
    if line.startswith("kgen cache"):
        assert CliRunner().invoke(main, ["cache", "import", "fleet.jsonl"]).exit_code == 0
    try:
        result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
    except SlowStepReached:
        return
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_text_exist(page):
    for span in re.findall(r"`kgen\s([^`]+)`", prose(page)):
        command, words = main, span.split()
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            assert words[0] in command.commands, span
            command = command.commands[words.pop(0)]
        known = {"--help", *(name for option in command.params for name in option.opts)}
        assert {word for word in words if word.startswith("--")} <= known, span


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / file if file else ROOT / page).resolve()
        return target.exists() and (not anchor or anchor in anchors(str(target.relative_to(ROOT.resolve()))))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(link)] == []


def test_every_command_option_and_public_name_is_documented():
    manual = "\n".join(text for page, text in PAGES.items() if page.startswith("docs"))
    words = [f"kgen.{name}" for name in kgen.__all__]
    words += [f"`{name}" for name in (*kgen.autotune.__all__, *kgen.rows.__all__, *kgen.templates.__all__)]
    for path, command in commands():
        words += [path, *(option.opts[0] for option in command.params if isinstance(option, click.Option))]
    assert [word for word in words if not re.search(rf"{re.escape(word)}(?![\w-])", manual)] == []
