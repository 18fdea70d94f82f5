"""The scripts in tools/."""

import json
from dataclasses import asdict, replace

import click
import pytest
from helpers import ROOT, python

from kgen.bench.results import Case, Results, SetupsCase, summarise
from tools import benchmark_tables

SWEEP = "-m", "tools.config_sweep", "softmax", "inner_one_tile", "--shape", "4x40", "--dtype", "fp32"


def test_the_tables_replace_only_what_is_marked():
    cases = [
        Case("softmax", "", "fp32 8x8", 256, "one_tile", 2.0, "copy", 1.0, {"torch": 8.0}, {"Liger": "unsupported"}),
        Case("softmax", "", "fp32 9x9", 324, "online", 4.0, "copy", 1.0, {"torch": 8.0, "Liger": 1.0}),
    ]
    results = benchmark_tables.read_results(json.dumps(asdict(Results("H100", {}, cases, summarise(cases), {}))))
    page = "Before\n<!-- times softmax -->\nold\n<!-- end -->\nBetween\n<!-- means -->\n<!-- end -->\n"
    assert benchmark_tables.filled(page, results).splitlines() == [
        "Before",
        "<!-- times softmax -->",
        "| case | copy | kgen | torch | Liger | vs best | variant |",
        "|---|--:|--:|--:|--:|--:|---|",
        "| fp32 8x8 | 1.0 | 2.0 | 8.0 | | 4.00x | one_tile |",
        "| fp32 9x9 | 1.0 | 4.0 | 8.0 | 1.0 | 0.25x | online |",
        "<!-- end -->",
        "Between",
        "<!-- means -->",
        "| operator | cases | vs best peer | worst case |",
        "|---|--:|--:|--:|",
        "| softmax | 2 | 1.00x | 0.25x |",
        "<!-- end -->",
    ]
    with pytest.raises(click.ClickException, match="did not measure attention"):
        benchmark_tables.filled(page.replace("softmax", "attention"), results)


def test_the_tables_show_an_opt_in_each_limit_and_the_peers_names():
    plain = Case("attention", "prefill", "a", 256, "hopper", 4.0, "matmul", 1.0, {"cuDNN": 4.0})
    opt_in = replace(plain, kgen=2.0, variant="adding", setting="deterministic=False")
    cases = [replace(plain, opt_in=opt_in), replace(plain, workload="b", kgen=8.0, limit_name="copy")]
    versions = {"torch": "2.11", "quack-kernels": "0.6", "flash-attn-4": "4.0"}
    results = Results("H100", versions, cases, summarise(cases), {})
    assert benchmark_tables.read_results(json.dumps(asdict(results))) == results
    assert results.summaries[0].worst_over_peers == {"cuDNN": 0.5}
    assert benchmark_tables.machine(results).endswith("torch 2.11, Quack 0.6, FlashAttention-4 4.0.")
    assert benchmark_tables.KINDS["times"](results).splitlines()[2:] == [
        "| a | 1.0 | 4.0 | 2.0 | 4.0 | 1.00x | hopper / adding | matmul |",
        "| b | 1.0 | 8.0 |  | 4.0 | 0.50x | hopper | copy |",
    ]
    assert "| attention: prefill, deterministic=False | 1 | 2.00x | 2.00x |" in benchmark_tables.means(results)


def test_each_table_comes_whole_from_the_last_run_that_has_it():
    def run(gpu, kgen, *operators, shapes=("a",)):
        cases = [
            Case(name, "", one, 256, "v", kgen, "copy", 1.0, {"torch": 8.0}) for name in operators for one in shapes
        ]
        return Results(gpu, {"triton": "3.6"}, cases, summarise(cases), {})

    first = run("H100", 2.0, "softmax", "softmax.backward", "sample", shapes=("a", "b"))
    first = replace(first, generate=[SetupsCase("new lengths", {"torch": 9.0, "enable()": 3.0})])
    page = "".join(f"<!-- {kind} -->\n<!-- end -->\n" for kind in ("machine", "means", "generate"))
    lines = benchmark_tables.filled(page, first, run("H200", 4.0, "sample")).splitlines()
    assert [line for line in lines if "H" in line or "00x" in line] == [
        "| softmax, generate | H100 | Triton 3.6 |",
        "| sample | H200 | Triton 3.6 |",
        "| softmax | 2 | 4.00x | 4.00x |",
        "| softmax.backward | 2 | 4.00x | 4.00x |",
        "| sample | 1 | 2.00x | 2.00x |",
        "| new lengths | 9.0 | 3.0 (3.00x) |",
    ]


def test_runs_share_one_sentence_unless_their_versions_differ():
    def run(operator, **versions):
        cases = [Case(operator, "", "a", 256, "v", 2.0, "copy", 1.0, {"torch": 8.0})]
        return Results("H100", versions, cases, summarise(cases), {})

    first = run("softmax", triton="3.6", flag_gems="5")
    same = benchmark_tables.machine(first, run("rms_norm", triton="3.6", liger_kernel="0.8"))
    assert same == "Measured on an H100, with Triton 3.6, FlagGems 5, Liger 0.8."
    assert benchmark_tables.machine(first, run("rms_norm", triton="3.8")).splitlines()[2:] == [
        "| softmax | H100 | Triton 3.6, FlagGems 5 |",
        "| rms_norm | H100 | Triton 3.8 |",
    ]


def test_the_sweep_checks_each_point_of_its_grid(cache_file):
    lines = python(*SWEEP, "TILE=32,128", "ROWS=2", cwd=ROOT).stdout.splitlines()
    (short,), (long,) = ([line for line in lines if f'"ROWS": 2, "TILE": {tile}' in line] for tile in (32, 128))
    assert "wrong" in short and "wrong" not in long and any("offered" in line for line in lines)
    assert not cache_file.exists()
    assert "the config has no SIZE" in python(*SWEEP, "SIZE=1", cwd=ROOT, check=False).stderr
