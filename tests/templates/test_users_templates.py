"""Users' templates: `load`, `kgen generate --templates`, and examples/templated."""

import runpy

import pytest
import torch
from click.testing import CliRunner
from helpers import ROOT, python

from kgen.autotune.operators.jobs import Job
from kgen.cli import main
from kgen.templates import load


@pytest.fixture(autouse=True)
def rendered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/kgen/rendered"


@pytest.fixture
def template(tmp_path):
    (path := tmp_path / "templates/fact.py.jinja").parent.mkdir()
    path.write_text('{% set dtypes = ["bf16", "fp64"] %}\nFACT = "{{ name }} {{ dtype.accumulator }}"\n', "utf-8-sig")
    return path


def generate(template, output, *flags):
    return CliRunner().invoke(main, ["generate", "--templates", str(template.parent), "--output", str(output), *flags])


def test_the_example_is_right_and_tunes(capsys):
    (operator,) = runpy.run_path(str(ROOT / "examples/templated/swiglu.py"), run_name="__main__")["OPERATORS"]
    assert "by_blocks" in capsys.readouterr().out
    for job in [Job(operator, workload) for workload in operator.workloads if workload.shape == (4, 600)]:
        job.tune()
        assert job.is_tuned()
    x = torch.randn(3, 64, device=job.task().device)
    torch.testing.assert_close(operator(x), operator.reference(x))


def test_load_imports_once_and_writes_only_to_the_cache(template, rendered):
    module = load(template, torch.bfloat16)
    assert module.FACT == "fact float32" and module is load(str(template), "bf16")
    assert [str(path) for path in rendered.glob("*.py")] == [module.__file__]
    assert list(template.parent.iterdir()) == [template]
    with pytest.raises(TypeError, match="for bf16, fp64, not fp16"):
        load(template, "half")


def test_load_mends_a_damaged_file_and_needs_no_torch(template, rendered, tmp_path):
    load(template, "fp64")
    next(rendered.glob("*.py")).write_text("FACT = ")
    (script := tmp_path / "script.py").write_text(
        f"import sys, kgen.templates\nprint(kgen.templates.load({str(template)!r}, 'fp64').FACT)\n"
        "print({'torch', 'triton'} & set(sys.modules))"
    )
    assert python(script).stdout == "fact float64\nset()\n"


@pytest.mark.parametrize(
    "text, cause",
    [("{{ dtype.bits }}", "bits"), ("\n{% if %}", "line 2"), ('{% set dtypes = ["half"] %}', "a list from fp16")],
)
def test_a_faulty_template_is_named(template, text, cause):
    template.write_text(text)
    with pytest.raises(ValueError, match=rf"fact\.py\.jinja.*{cause}"):
        load(template, "bf16")


def test_generate_removes_only_what_it_rendered(template, tmp_path):
    output = tmp_path / "deep/kernels"
    assert "fact_bf16.py is missing" in generate(template, output, "--check").output and not output.exists()
    assert generate(template, output).exit_code == 0
    (other := tmp_path / "more/other.py.jinja").parent.mkdir()
    other.write_text('{% set dtypes = ["fp16"] %}')
    generate(other, output)
    (output / "copy_fp64.py").write_text((output / "fact_fp64.py").read_text())
    (output / "fact_fp32.py").write_text("mine = 1")
    template.write_text('{% set dtypes = ["bf16"] %}')
    assert "fact_bf16.py is changed, fact_fp64.py is orphaned" in generate(template, output, "--check").output
    assert generate(template, output).exit_code == generate(template, output, "--check").exit_code == 0
    assert {path.stem for path in output.iterdir()} == {"copy_fp64", "fact_bf16", "fact_fp32", "other_fp16"}


def test_generate_does_not_overwrite_a_users_file(template, tmp_path):
    (mine := tmp_path / "fact_fp64.py").write_text("mine = 1")
    result = generate(template, tmp_path)
    assert result.exit_code == 1 and "in the way" in result.output
    assert mine.read_text() == "mine = 1" and not (tmp_path / "fact_bf16.py").exists()
    assert CliRunner().invoke(main, ["generate", "--output", str(tmp_path)]).exit_code == 2
