import json
from contextlib import nullcontext
from dataclasses import asdict

import click
import pytest
import torch
import triton.language as tl
from click.testing import CliRunner
from helpers import ON_GPU

import kgen
from kgen.bench import liger
from kgen.bench.results import PATCHED, Results, SetupsCase
from kgen.cli import main
from kgen.runtime import compat
from tools import benchmark_tables

transformers = pytest.importorskip("transformers")

from kgen.bench import architectures, generation, training  # noqa: E402

tiny = pytest.mark.skipif(ON_GPU, reason="on a GPU the models are full size")


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setattr(compat, "deterministic", lambda: True)


def bench(*args, code=0):
    result = CliRunner().invoke(main, ["bench", *args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("name, millions", [*zip(training.MODELS, [1236, 596, 1000], strict=True)])
def test_the_models_have_their_published_sizes(name, millions, monkeypatch):
    monkeypatch.setattr(architectures, "INTERPRETING", False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architectures.config_of(name))
    assert round(model.num_parameters() / 1e6) == millions


@tiny
@pytest.mark.slow
def test_training_checks_and_times_every_setup():
    report = json.loads(bench("training", "--json").stdout)
    assert [case["name"] for case in report["training"]] == [*training.MODELS] and "transformers" in report["versions"]
    for case in report["training"]:
        assert {*case["milliseconds"], *case["notes"]} == {*training.SETUPS} and {*case["notes"]} <= {"Liger"}
        assert case["errors"][PATCHED]["loss"] < 0.005 and case["reports"][PATCHED]
    torch.testing.assert_close(*report["patched_losses"].values(), rtol=0.01, atol=0)


@tiny
@pytest.mark.slow
def test_generate_repeats_one_prompt_and_then_never_repeats_a_length(monkeypatch):
    lengths, generate = [], generation.Setup._generate
    monkeypatch.setattr(generation, "ROUNDS_NEW", 2)
    monkeypatch.setattr(
        generation.Setup, "_generate", lambda *args: lengths.append(args[1].shape[1]) or generate(*args)
    )
    lines = bench("generate").stdout.splitlines()
    assert lengths == [4] * 6 + [6, 8, 10, 12, 14, 16]
    assert [line.count("x)") for line in lines if "lengths" in line] == [2, 2]


@tiny
@pytest.mark.parametrize("name", training.MODELS)
def test_liger_is_whole_in_its_own_setup_and_absent_from_the_others(name, monkeypatch):
    pytest.importorskip("liger_kernel")
    # Liger's kernels do not all run in the interpreter, and only the forward pass's graph matters here.
    monkeypatch.setattr("liger_kernel.ops.swiglu.swiglu_forward", lambda a, b, multiplier: (a, b, a * b))
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x.to(tl.float32)))
    monkeypatch.setattr("liger_kernel.ops.geglu.tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    plain, theirs = training.Setup(name, "torch"), training.Setup(name, "Liger")
    with theirs.active():
        assert liger.parts_behind(theirs._loss()) == set(liger.PARTS)
        with pytest.raises(Exception, match="it has Liger's loss, rotary embedding"):
            plain.results()
    assert torch.equal(plain.results()[0], training.Setup(name, "torch").results()[0])
    theirs.active = nullcontext
    with pytest.raises(Exception, match="it lacks Liger's loss, rotary embedding"):
        theirs.results()


@tiny
def test_one_setup_runs_alone_on_other_layers():
    plain, compiled = (training.run_alone(architectures.GEMMA, setup, layers=2) for setup in training.SETUPS[:2])
    assert compiled == pytest.approx(plain) and plain != training.run_alone(architectures.GEMMA, "torch")
    with pytest.raises(ValueError, match="the setups are torch, "):
        training.run_alone(architectures.GEMMA, "compiled")


def halve_attention(model):
    model.model.layers[0].self_attn.o_proj.weight.data.mul_(0.5)


@tiny
@pytest.mark.parametrize(
    "patch, note",
    [(halve_attention, "wrong: its gradient is"), (lambda model: 1 / 0, "failed: ")],
    ids=["wrong", "fails"],
)
def test_a_setup_that_is_wrong_or_fails_gets_a_note_and_no_time(patch, note, monkeypatch):
    monkeypatch.setattr(kgen, "patch", patch, raising=False)
    case = training.measure(architectures.LLAMA, [PATCHED])
    assert [*case.milliseconds] == ["torch"] and case.notes[PATCHED].startswith(note)


@tiny
def test_kgens_own_failure_ends_the_command_with_an_error_after_the_table(monkeypatch):
    monkeypatch.setattr(kgen, "patch", lambda model: 1 / 0, raising=False)
    result = bench("generate", code=1)
    assert "new lengths" in result.stdout and "kgen.patch on lengths seen before: failed" in result.stderr


def test_the_manuals_tables():
    times, peaks = {"torch": 170.0, PATCHED: 100.0}, {"torch": 3 << 30, PATCHED: 1 << 20}
    steps, tokens = SetupsCase("Llama", times, peaks, {"Liger": "failed: why"}), SetupsCase("new lengths", times)
    curves = {"torch": [10.0, 8.0], PATCHED: [10.0, 8.08]}
    results = Results("H100", {}, [], [], {}, training=[steps], patched_losses=curves, generate=[tokens])
    assert benchmark_tables.read_results(json.dumps(asdict(results))) == results
    assert benchmark_tables.KINDS["steps"](results).splitlines()[::2] == [
        "| model | torch | Liger | kgen.patch | vs torch | vs Liger |",
        "| Llama | 170.0 (3,072) | failed | 100.0 (1) | 1.70x |  |",
    ]
    assert benchmark_tables.KINDS["generate"](results).endswith("| new lengths | 170.0 | 100.0 (1.70x) |")
    assert "never more than 1.00% apart" in benchmark_tables.KINDS["patched"](results)
    with pytest.raises(click.ClickException, match="did not measure models"):
        benchmark_tables.KINDS["models"](results)
