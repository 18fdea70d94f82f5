import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner
from helpers import ON_GPU, ROOT, python
from sample_records import MISS, RECORD, TRIALS, with_key

from kgen.cli import main
from kgen.cli.options import parse_dtype, parse_option, parse_shape
from kgen.templates import render


def kgen(*args, code=0):
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(*args):
    return json.loads(kgen(*args, "--json").stdout)


@pytest.mark.slow
def test_tune_list_explain_and_resume():
    def run(*args):
        return python("-m", "kgen", *args, env={"TRITON_INTERPRET": None}).stdout

    workload = "--shape", "3,50", "--dtype", "torch.bfloat16"
    first = run("tune", "softmax", *workload)
    assert "2 tuned, 0 already" in first and "inner_one_tile" in first
    assert ("not GPU timings" in first) != ON_GPU
    assert "2 tuned, 2 already" in run("tune", "softmax", *workload, "--dtype", "half")
    assert [(record["operator"], record["dtype"]) for record in as_json("cache", "list", "--dtype", "bf16")] == [
        ("softmax", "bf16"),
        ("softmax.backward", "bf16"),
    ]
    assert "kgen cache show 1" in run("explain", "softmax", *workload)
    assert "1 tuned, 0 already" in run("tune", "softmax.backward", *workload, "--force")
    assert [record["id"] for record in as_json("cache", "list")] == [1, 3, 4, 5]


def test_bench_reports_kgen_its_peers_and_the_limit(tmp_path):
    plot = tmp_path / "plot.png"
    report = as_json("bench", "logsumexp.backward", "--shape", "2x24", "--dtype", "fp32", "--plot", str(plot))
    (case,), (summary,) = report["cases"], report["summaries"]
    assert (case["limit_name"], case["variant"]) == ("copy", "inner_one_tile")
    assert summary["over_peers"]["torch"] == pytest.approx(case["peers"]["torch"] / case["kgen"])
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_bench_shows_absent_and_wrong_peers(monkeypatch):
    from kgen.bench.benchmark import Peer
    from kgen.bench.run import BENCHMARKS

    peers = {
        "torch": Peer(lambda x, dim, keepdim: lambda: x.logsumexp(dim)),
        "sloppy": Peer(lambda x, dim, keepdim: lambda: x.amax(dim)),
        "missing": Peer(None, "no_such_package"),
    }
    monkeypatch.setitem(BENCHMARKS, "logsumexp", replace(BENCHMARKS["logsumexp"], peers=peers))
    monkeypatch.setitem(BENCHMARKS, "logsumexp.backward", replace(BENCHMARKS["logsumexp.backward"], peers={}))
    lines = kgen("bench", "logsumexp", "--shape", "2x24", "--dtype", "fp32").stdout.splitlines()
    row = next(line for line in lines if line.startswith("fp32 2x24"))
    assert row.split()[-4:-2] == ["wrong", "absent"]


@pytest.mark.skipif(ON_GPU, reason="on a GPU its peers take a minute to compile")
def test_bench_measures_a_paged_batch_which_has_no_backward_pass():
    options = "--with", "page_size=16", "--with", "chunk=9"
    (case,) = as_json("bench", "varlen_attention", "--shape", "2x2x1x40x16", *options)["cases"]
    assert case["topic"] == "mixed" and "apart" in case["peers"] and 0 < case["errors"]["kgen"]["mean out"] < 2**-7


@pytest.mark.skipif(ON_GPU, reason="on a GPU its peers take a minute to compile")
def test_bench_compares_attentions_errors_with_sdpas():
    report = as_json("bench", "attention", "--shape", "1x2x1x9x20x8", "--dtype", "fp16", "--with", "window=3,0")
    forward, backward = report["cases"]
    assert forward["workload"] == "fp16 1x2x1x9x20x8 window=(3,0)" and forward["notes"]["cuDNN"] == "unsupported"
    assert all(0 < backward["errors"][name]["mean dk"] < 2**-9 for name in ("kgen", "SDPA"))


@pytest.mark.skipif(ON_GPU, reason="on a GPU the cases are large, and their peers take minutes to compile")
def test_bench_draws_cases_and_records_the_seed():
    report = as_json("bench", "softmax", "logsumexp.backward", "--random", "2", "--seed", "7", "--dtype", "fp32")
    assert [case["operator"] for case in report["cases"]] == ["softmax", "softmax.backward", "logsumexp.backward"]
    assert report["seed"] == 7 and all(case["workload"].startswith("fp32") for case in report["cases"])


@pytest.mark.skipif(ON_GPU, reason="on a GPU its peers take a minute to compile")
def test_bench_times_the_unordered_backward_pass_beside_the_same_peers():
    arguments = "bench", "attention.backward", "--shape", "1x2x9x8", "--dtype", "fp16", "--with", "layout=transposed"
    report = as_json(*arguments)
    (case,), (summary,) = report["cases"], report["summaries"]
    unordered = case["opt_in"]
    assert unordered["peers"] == case["peers"] and set(case["peers"]) == {"SDPA"}
    assert unordered["workload"].endswith("deterministic=False") and unordered["errors"]["kgen"]["mean dq"] > 0
    assert summary["opt_in"]["worst_over_peers"] == {"SDPA": case["peers"]["SDPA"] / unordered["kgen"]}
    layouts = {record["layout"] for record in as_json("cache", "list", "--op", "attention.backward")}
    assert layouts == {"head=8", "head=8 unordered"}
    assert kgen(*arguments).stdout.count("deterministic=False") == 2, "a column, and the means"


def test_an_operator_with_only_small_workloads_is_benchmarked_on_them():
    from user_operators import GOOD, operator

    from kgen.cli.bench import _cases

    assert [work.shape for work in _cases(operator("small", GOOD, sizes=[9]))] == [(9,)]
    assert [work.shape for work in _cases(operator("both", GOOD, sizes=[9, 10**6]))] == [(10**6,)]


@pytest.mark.slow
def test_with_no_operator_a_shape_is_for_those_that_take_it():
    kgen("tune", "--shape", "1x1x4x8", "--dtype", "fp16", "--with", "is-causal")
    assert [(record["operator"], record["layout"]) for record in as_json("cache", "list")] == [
        ("attention", "head=8 causal"),
        ("attention.backward", "head=8 causal"),
    ]


def test_a_built_in_shape_that_the_dtype_rules_out_is_left_out_by_name(capsys):
    from kgen.cli.bench import _cases
    from kgen.cli.jobs import make_jobs

    def head_sizes(dtype, shapes=()):
        return {job.workload.shape[-1] for job in make_jobs(["attention"], shapes, None, [dtype], {}, False, _cases)}

    assert head_sizes("bf16") == {64, 128, 256, 512} and not capsys.readouterr().err
    assert head_sizes("fp32") == {64, 128, 256}
    assert "leaving out attention fp32 2x8x4x4096x4096x512" in capsys.readouterr().err
    with pytest.raises(ValueError, match="up to 256 in fp32"):
        head_sizes("fp32", [(1, 1, 4, 8), (1, 1, 4, 512)])
    with pytest.raises(TypeError, match="float64"):
        head_sizes("fp64")


@pytest.mark.parametrize(
    "text, value",
    [
        ("x", True),
        ("x=false", False),
        ("x = 50", 50),
        ("x=1023,0", (1023, 0)),
        ("x=(none, 0)", (None, 0)),
        ("x=bottom_right", "bottom_right"),
        ("x='additive'", "additive"),
    ],
)
def test_options_as_people_type_them(text, value):
    assert parse_option(text) == ("x", value)


@pytest.mark.parametrize(
    "text",
    [
        "8x300",
        "8X300",
        "8,300",
        "8, 300",
        "(8, 300)",
        "[8,300]",
        "8 300",
        "8 x 300",
        "8*300",
        "torch.Size([8, 300])",
        "8\xd7300",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (8, 300)


def test_dtypes_as_people_type_them():
    assert [parse_dtype(text) for text in ("BF16", "bfloat16", "torch.bfloat16", "half", "float")] == ["bf16"] * 3 + [
        "fp16",
        "fp32",
    ]


@pytest.mark.parametrize(
    "args, words",
    [
        ("tune sofmax", "no operator 'sofmax'"),
        ("tune softmax --shape 8xx3", "'8xx3' is not a shape"),
        ("tune softmax --shape -8x3", "not a shape"),
        ("tune softmax --shape 4,096x512", "ambiguous"),
        ("tune softmax --shape 8x0", "empty"),
        ("tune softmax --shape 8x3 --dim 2", "dim 2 is out of range"),
        ("tune softmax --dim 0", "--dim needs --shape"),
        ("tune softmax --dtype int8", "'int8' is not a dtype"),
        ("tune --frce", "--frce"),
        ("explain softmax", "--shape"),
        ("bench --plot nowhere/plot.png", "--plot"),
        ("cache show 7", "no record 7"),
        ("cache show 99999999999999999999", "ID"),
        ("cache list --dtype bf61", "'bf61' is not a dtype"),
        ("cache clear --yes --dtype integer", "'integer' is not a dtype"),
        ("cache clear", "--yes"),
        ("cache clear --yes --gpu=", "empty"),
        ("--bogus", "--bogus"),
        ("tune attention --shape 8x300", "batch x heads x length x head size"),
        ("tune attention --with is_causal", "--with needs --shape"),
        ("tune softmax --shape 8x3 --with is_causal", "softmax has no option 'is_causal'"),
        ("tune softmax --shape 8x3 --with layout=nhwc", "not 'nhwc'"),
        ("tune logsumexp --shape 8 --with layout=sliced", "two dimensions"),
        ("tune attention --shape 1x2x3x8 --with layout=padded", "not 'padded'"),
        ("bench --seed 0", "--seed needs --random"),
        ("bench --random 0", "--random"),
        ("bench --random 2 --shape 8x3", "takes no --shape"),
        ("bench --random 2 --dim 0", "takes no --dim"),
        ("bench --random 2 --with is_causal", "takes no --with"),
        ("bench softmax models --random 2", "cannot draw cases for models"),
        ("bench sample --random 2", "cannot draw cases for sample"),
        ("bench attention --random 2 --dtype fp64", "float64"),
        ("explain attention --shape 1x2x3x8 --with window=5", "window must be (left, right)"),
        ("explain attention --shape 1x2x3x8 --with softcap=", "NAME=VALUE"),
        ("tune --shape 1x2x4x8 --shape 8x3 --with is_causal", "batch x heads"),
        ("generate --templates . --output -", "standard output"),
        ("explain attention --shape 1x2x3x8 --with window={[]}", "window must be"),
        *(
            pytest.param(args.replace("N", "9" * digits), words, id=f"{args} of {digits} digits")
            for args, words, digits in [
                ("explain attention --shape 1x2x3x8 --with softcap=N", "softcap must be finite", 400),
                ("explain attention --shape 1x2x3x8 --with dropout_p=-N", "dropout_p must be finite", 400),
                ("explain attention --shape 1x2x3x8 --with softcap=N", "softcap must be a number", 5000),
                ("explain sample --shape 2x8 --with temperature=N", "temperature must be finite", 400),
                ("explain softmax --shape 2xN", "larger than any GPU", 400),
                ("explain softmax --shape 2xN", "1,000 characters", 5000),
                ("explain softmax --shape 2x8 --dim N", "out of range", 400),
                ("tune --model config.json --max-length N", "--max-length", 400),
                ("tune --model config.json --batch-size N", "--batch-size", 400),
            ]
        ),
    ],
)
def test_errors_are_one_line(args, words):
    result = CliRunner().invoke(main, args.split(), catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert result.exit_code != 0 and words in line


@pytest.mark.parametrize("args", ["cache list", "cache clear --yes", "warmup", "tune softmax --shape 2x8"])
def test_a_broken_database_is_named_and_left_alone(args, cache_file):
    cache_file.write_text("my thesis " * 500)
    assert str(cache_file) in kgen(*args.split(), code=1).stderr
    assert cache_file.read_text() == "my thesis " * 500


def test_cache_commands(store):
    assert as_json("cache", "list") == []
    store.save(RECORD, TRIALS)
    store.save(with_key(operator="[bold]mine[/oops] :smile:\x1b[2J", dtype="fp32,int64"), TRIALS)
    assert r"[bold]mine[/oops] :smile:\x1b[2J" in kgen("cache", "list", "--dtype", "torch.int64").stdout
    assert [trial["status"] for trial in as_json("cache", "show", "1")["trials"]] == ["won", "failed"]
    assert "TILE=64" in kgen("cache", "show", "1").stdout
    assert "2 records and 4 trials" in kgen("cache", "stats").stdout
    assert kgen("cache", "path").stdout.strip() == str(store.path)
    assert as_json("cache", "clear", "--op", "softmax", "--yes") == {"deleted": 1}
    assert as_json("cache", "stats")["trials"] == 2


@pytest.mark.parametrize("args", [["cache", "list"], ["generate", "--check"], ["--help"]], ids=" ".join)
def test_light_commands_import_nothing_heavy(args, store):
    store.save(RECORD, TRIALS)
    script = f"""
import sys
from kgen.cli import main
main({args!r}, standalone_mode=False)
assert not {{"torch", "triton", "numpy", "pandas", "kgen.generated"}} & set(sys.modules)
"""
    assert python("-c", script).stdout


def test_generate_finds_and_mends_every_difference(tmp_path, monkeypatch):
    folder = shutil.copytree(render.GENERATED, tmp_path / "generated")
    monkeypatch.setattr(render, "GENERATED", folder)
    kgen("generate", "--check")
    (folder / "softmax_fp16.py").write_text("edited")
    (folder / "softmax_fp32.py").unlink()
    (folder / "stray.py").touch()
    message = kgen("generate", "--check", code=1).stderr
    assert "softmax_fp16.py is changed, softmax_fp32.py is missing, stray.py is orphaned" in message
    kgen("generate")
    kgen("generate", "--check")


def test_a_peer_that_is_a_closure_can_be_compiled(monkeypatch):
    import torch

    from kgen.bench.benchmark import compiled

    factor, x = 3, torch.ones(2)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert compiled(lambda x: x * factor, x)(x).tolist() == [3, 3]


def in_shell(line, **streams):
    env = os.environ | {"PYTHONUNBUFFERED": ""}
    command = ["sh", "-c", f'"$0" -m kgen {line}', sys.executable]
    return subprocess.run(command, cwd=ROOT, env=env, text=True, stderr=subprocess.PIPE, **streams)


@pytest.mark.parametrize(
    "line, code, words",
    [
        ("cache stats >&-", 0, "standard output is closed"),
        ("cache show 1 >&- <&-", 0, "standard output is closed"),
        ("cache export - >&-", 1, "needs stdout"),
        ("cache import - <&-", 1, "needs stdin"),
        ("cache clear <&-", 2, "--yes"),
        *(
            (f"{command} >/dev/full", 1, "No space")
            for command in ("cache stats", "cache list --json", "cache export -", "--help")
        ),
    ],
)
def test_closed_and_full_streams(store, line, code, words):
    store.save(RECORD, TRIALS)
    result = in_shell(line)
    (message,) = [one for one in result.stderr.splitlines() if not (code and one.startswith("Warning"))]
    assert result.returncode == code and words in message


@pytest.mark.parametrize("line", ["cache stats", "cache export -"])
def test_a_reader_that_has_gone_ends_the_command_quietly(store, line):
    store.save(RECORD, TRIALS)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        result = in_shell(line, stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.slow
def test_tune_needs_no_streams_and_takes_any_budget(store):
    line = f"tune softmax.backward --shape 2x8 --dtype fp32 --budget {'9' * 30}w <&- >&- 2>&-"
    assert in_shell(line).returncode == 0 and store.get(1).key.operator == "softmax.backward"


@pytest.mark.slow
def test_a_workload_may_come_from_standard_input():
    result = in_shell("tune --workload -", input='[[workload]]\noperator = "sofmax"')
    assert "workload 1: there is no operator 'sofmax'" in result.stderr


@pytest.fixture
def planned(monkeypatch):
    """The jobs that `tune` or `warmup` would run."""
    jobs = []
    monkeypatch.setattr(sys.modules["kgen.cli.tune"], "_run", lambda given, *rest: jobs.extend(given) or ([], 0))
    monkeypatch.setattr("kgen.serving.warming.warm", lambda given: jobs.extend(given) or len(given))
    return jobs


@pytest.mark.parametrize("command", ["tune --misses", "warmup"])
def test_dtypes_filter_misses_and_records(command, store, planned):
    from kgen.cli.jobs import make_jobs

    for job in make_jobs(["softmax.backward"], [(2, 8)], None, ["fp16", "bf16", "fp32"], {}, False):
        task = job.task()
        store.save(replace(RECORD, key=task.key, arguments=task.as_json()), [])
        store.log_miss(MISS._replace(dtype=task.bucket.dtype, arguments=task.as_json(), operator=job.operator.name))
    for dtypes in ["bf16"], ["bf16", "fp32"], []:
        planned.clear()
        kgen(*command.split(), *(f"--dtype={dtype}" for dtype in dtypes))
        assert [job.task().bucket.dtype for job in planned] == (dtypes or ["fp16", "bf16", "fp32"])


def test_a_shape_or_dtype_that_an_operator_refuses_leaves_it_the_others(planned):
    kgen("tune", "--shape", "1x2x4x8", "--shape", "8x3", "--dtype", "fp64", "--dtype", "fp16")
    assert [str(job.workload) for job in planned if job.operator.name == "attention"] == ["fp16 1x2x4x8"]


@pytest.mark.parametrize(
    "args, option",
    [
        ("cache list --op a --operator b", "--op"),
        ("tune softmax --shape 2x8 --dim 0 --shape 3x8 --dim 1", "--dim"),
        ("explain attention --shape 1x2x3x8 --with softcap=1 --with softcap=2", "--with softcap"),
    ],
)
def test_a_repeat_of_an_option_with_one_value_is_named(args, option, planned):
    assert kgen(*args.split()).stderr == f"Warning: {option} takes one value, so only the last counts\n"


def test_a_plot_never_replaces_a_database(store, tmp_path):
    store.save(RECORD, TRIALS)
    plot = shutil.copy(store.path, tmp_path / "plot.png")
    assert "is a database" in kgen("bench", "--plot", str(plot), code=2).stderr


def test_a_plot_of_models_alone_is_warned_of(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("kgen.bench.run.run_benchmark", lambda *args, **options: sys.exit(0))
    assert "will not be written" in kgen("bench", "models", "--plot", str(tmp_path / "plot.png")).stderr


def test_one_long_cell_does_not_widen_every_row(store):
    store.merge([(with_key(operator="x" * 100_000), []), *((with_key(sizes=str(n)), []) for n in range(100))])
    assert 100_000 < len(kgen("cache", "list").stdout) < 300_000
