"""Writes the manual's tables and plots from runs of `kgen bench`.

    kgen bench --json > results.json && python -m tools.benchmark_tables results.json

It replaces what a page has between `<!-- KIND OPERATOR ... -->` and `<!-- end -->`. The kinds are `machine` and
those of `KINDS`. Given several files, it takes each operator, and each benchmark of models, from the last that has it.
"""

import json
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kgen.bench import tables
from kgen.bench.results import Case, ModelCase, Results, SetupsCase, Summary, loss_gap
from kgen.bench.tables import Table, ratio

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", ROOT / "docs/benchmarks.md"
REGION = re.compile(r"^(<!-- (\w+)(.*?) -->\n).*?^<!-- end -->$", re.DOTALL | re.MULTILINE)
PLOTS = {
    "attention.png": ["attention", "attention.backward"],
    "pair-attention.png": ["pair_attention", "pair_attention.backward"],
    "llm-step.png": ["cross_entropy", "cross_entropy.backward", "rms_norm", "rms_norm.backward", "quantize_float8"],
    "softmax.png": ["softmax", "softmax.backward"],
}
SUITES = {"models": ("models", "losses"), "training": ("training", "patched_losses"), "generate": ("generate",)}
"""The fields of `Results` that each fills."""

PROJECTS = {
    "triton": "Triton",
    "cuequivariance_ops_torch": "cuEquivariance",
    "flag_gems": "FlagGems",
    "flash-attn-4": "FlashAttention-4",
    "flashinfer": "FlashInfer",
    "liger_kernel": "Liger",
    "quack-kernels": "Quack",
}


def read_results(text: str) -> Results:
    def read(kind: Any, fields: dict[str, Any]) -> Any:
        return kind(**fields | ({"opt_in": read(kind, inner)} if (inner := fields.get("opt_in")) else {}))

    fields = json.loads(text)
    lists = {"cases": Case, "summaries": Summary, "models": ModelCase, "training": SetupsCase, "generate": SetupsCase}
    return Results(**fields | {name: [read(kind, one) for one in fields.get(name, ())] for name, kind in lists.items()})


def narrowed(results: Results, operators: Sequence[str]) -> Results:
    """To these operators, in their order. None keeps all."""
    if missing := [name for name in operators if not any(case.operator == name for case in results.cases)]:
        raise click.ClickException(f"the run did not measure {', '.join(missing)}")
    cases = [case for name in operators for case in results.cases if case.operator == name]
    summaries = [summary for name in operators for summary in results.summaries if summary.operator == name]
    return replace(results, cases=cases, summaries=summaries) if operators else results


def parts_of(runs: Sequence[Results]) -> dict[str, Results]:
    """For each operator and suite, the last run that measured it."""
    return {
        part: run
        for run in runs
        for part in (*(case.operator for case in run.cases), *(suite for suite in SUITES if getattr(run, suite)))
    }


def merged(runs: Sequence[Results]) -> Results:
    parts = parts_of(runs)
    operators = [narrowed(run, [name]) for name, run in parts.items() if name not in SUITES]
    return replace(
        runs[-1],
        cases=[case for one in operators for case in one.cases],
        summaries=[summary for one in operators for summary in one.summaries],
        **{field: getattr(run, field) for name, run in parts.items() for field in SUITES.get(name, ())},
    )


def markdown(table: Table) -> str:
    rule = ["--:" if header in table.numeric else "---" for header in table.headers]
    lines = [f"| {' | '.join(row)} |" for row in (table.headers, *table.rows)]
    return "\n".join([lines[0], f"|{'|'.join(rule)}|", *lines[1:]]).replace(" unsupported |", " |")


def machine(*runs: Results) -> str:
    def listed(versions: Mapping[str, str]) -> str:
        return ", ".join(f"{PROJECTS.get(package, package)} {version}" for package, version in versions.items())

    parts = parts_of(runs)
    # A run names only the packages that it used, so runs on one machine may name different ones.
    versions = {package: version for run in parts.values() for package, version in run.versions.items()}
    if all(run.gpu == runs[-1].gpu and run.versions.items() <= versions.items() for run in parts.values()):
        return textwrap.fill(f"Measured on an {runs[-1].gpu}, with {listed(versions)}.", 120, break_on_hyphens=False)
    setups: dict[tuple[str, str], dict[str, None]] = {}
    for part, run in parts.items():
        setups.setdefault((run.gpu, listed(run.versions)), {})[part.removesuffix(".backward")] = None
    rows = [(", ".join(names), *setup) for setup, names in setups.items()]
    return markdown(Table(["figures", "GPU", "versions"], rows, []))


def means(results: Results) -> str:
    def count(summary: Summary) -> int:
        return sum(not summary.setting or case.opt_in is not None for case in results.cases_of(summary))

    numeric = ["cases", "vs best peer", "worst case"]
    rows = [
        (one.title, str(count(one)), ratio(one.over_best_peer), ratio(one.worst_case))
        for summary in results.summaries
        for one in filter(None, (summary, summary.opt_in))
    ]
    return markdown(Table(["operator", *numeric], rows, numeric))


def losses(results: Results) -> str:
    behind = [(case, case.speedup) for case in results.cases if case.speedup and case.speedup < 0.975]
    rows = [
        (case.operator, case.workload, ratio(speedup), min(case.peers, key=case.peers.__getitem__))
        for case, speedup in behind
    ]
    return markdown(Table(["operator", "case", "vs best", "best peer"], rows, ["vs best"]))


def curves(losses: Mapping[str, Sequence[float]], setup: str) -> str:
    theirs, ours = losses.values()
    return (
        f"In {len(ours)} training steps of the Llama, the loss fell from {theirs[0]:.3f} to {theirs[-1]:.3f} on torch, "
        f"and to {ours[-1]:.3f} {setup}.\nThe two curves were never more than {loss_gap(losses):.2%} apart."
    )


def measured(figures: Any, suite: str) -> Any:
    if not figures:
        raise click.ClickException(f"the run did not measure {suite}")
    return figures


KINDS: dict[str, Callable[[Results], str]] = {
    "means": means,
    "losses": losses,
    "times": lambda results: markdown(tables.times(results.cases)),
    "peaks": lambda results: markdown(tables.peaks(results.cases)),
    "models": lambda results: markdown(tables.models(measured(results.models, "models"))),
    "training": lambda results: curves(measured(results.losses, "models"), "with kgen forced"),
    "steps": lambda results: markdown(tables.training(measured(results.training, "training"))),
    "patched": lambda results: curves(measured(results.patched_losses, "training"), "after `kgen.patch`"),
    "generate": lambda results: markdown(tables.generate(measured(results.generate, "generate"))),
}


def filled(page: str, *runs: Results) -> str:
    results = merged(runs)

    def region(found: re.Match[str]) -> str:
        text = machine(*runs) if found[2] == "machine" else KINDS[found[2]](narrowed(results, found[3].split()))
        return f"{found[1]}{text}\n<!-- end -->"

    return REGION.sub(region, page)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(files: Sequence[Path]) -> None:
    from kgen.bench.plot import draw

    runs = [read_results(file.read_text("utf-8")) for file in files]
    for page, text in [(page, filled(page.read_text("utf-8"), *runs)) for page in PAGES]:
        page.write_text(text, "utf-8")
    results, parts = merged(runs), parts_of(runs)
    for name, operators in PLOTS.items():
        gpus = " and ".join(dict.fromkeys(parts[operator].gpu for operator in operators))
        draw(replace(narrowed(results, operators), gpu=gpus), ROOT / "docs" / name)


if __name__ == "__main__":
    main()
