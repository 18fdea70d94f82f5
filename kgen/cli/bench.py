"""`kgen bench`."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kgen.bench import tables
from kgen.bench.results import PATCHED, Results, SetupsCase, Summary, loss_gap
from kgen.cache.files import is_database
from kgen.cache.location import cache_path
from kgen.cli.jobs import INTERPRETER_NOTICE, import_option, is_small, make_jobs, prepare, random_jobs
from kgen.cli.options import Command, json_option, workload_options
from kgen.cli.output import print_json, print_table, track, warn

if TYPE_CHECKING:
    from kgen.autotune import Operator, Workload

SUITES, FUSE = ("models", "training", "generate"), "fuse"
FUSED_FUNCTIONS = "kgen.bench.functions"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MOST_DRAWN = 10_000


@click.command(cls=Command)
@workload_options
@click.option(
    "--random",
    "count",
    type=click.IntRange(1, MOST_DRAWN),
    metavar="N",
    help="Draw N cases for each family of operators, instead of the built-in ones.",
)
@click.option("--seed", type=int, metavar="S", help="For --random.  [default: 0]")
@import_option
@json_option
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Also draw the results, to a .png, .svg or .pdf."
)
def bench(
    operators: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dim: int | None,
    dtypes: Sequence[str],
    options: dict[str, Any],
    count: int | None,
    seed: int | None,
    imports: Sequence[str],
    as_json: bool,
    plot: Path | None,
) -> None:
    """Time kgen, each installed peer and the hardware's limit.

    Every result is checked first. What is not tuned yet is tuned. The OP `models` times whole models with and
    without kgen.enable(), `training` and `generate` time kgen.patch() too, and `fuse` times a sample of fused
    functions. With no OP, all are measured.

    \b
      kgen bench softmax --plot softmax.png
      kgen bench softmax --shape 2048x128256 --dtype bf16 --json
      kgen bench attention --shape 4x16x2048x64 --with is_causal
      kgen bench softmax log_softmax logsumexp --random 60 --seed 1
    """
    if plot:
        _check_plot(plot)
    _check_random(count, seed, {"--shape": shapes, "--dim": dim is not None, "--with": options})
    with_fused = not count and (FUSE in operators or not (operators or imports or shapes))
    interpreting = prepare([*imports, *[FUSED_FUNCTIONS] * with_fused])
    if count:
        seed, suites = seed or 0, list[str]()
        jobs = random_jobs(operators, count, seed, dtypes, interpreting)
        if imports:
            warn("--random draws only for built-in operators, so --import adds none")
    else:
        names = [name for name in operators if name not in (*SUITES, FUSE)]
        names += _fused_names() if FUSE in operators else []
        suites = _suites(operators, bool(shapes or dtypes or options or dim is not None), interpreting)
        jobs = make_jobs(names, shapes, dim, dtypes, options, interpreting, _cases) if names or not operators else []
    if plot and not jobs:
        warn(f"--plot draws operators and not whole models, so {plot} will not be written")
    from kgen.bench.run import run_benchmark

    with redirect_stdout(sys.stderr):  # peers print
        report = replace(run_benchmark(jobs, track, suites=suites), seed=seed)
    if as_json:
        print_json(asdict(report))
    else:
        print_report(report)
    if interpreting:
        click.echo(INTERPRETER_NOTICE, err=as_json)
    if plot and report.cases:
        from kgen.bench.plot import draw

        draw(report, plot)
    for case in *report.training, *report.generate:
        if ours := [setup for setup in case.notes if setup in (PATCHED, "enable()")]:
            raise click.ClickException(f"{ours[0]} on {case.name}: {case.notes[ours[0]]}")


def _fused_names() -> list[str]:
    from kgen.autotune.operators.registry import operators
    from kgen.fusion.operator import FusedOperator

    return [name for name, operator in operators().items() if isinstance(operator, FusedOperator)]


def _suites(operators: Sequence[str], is_narrowed: bool, interpreting: bool) -> list[str]:
    has_transformers = importlib.util.find_spec("transformers") is not None
    named = [suite for suite in SUITES if suite in operators]
    if named and not has_transformers:
        raise click.UsageError(f"`{named[0]}` needs transformers: pip install transformers")
    if named and is_narrowed:
        raise click.UsageError(f"the models of `{named[0]}` have their own shapes and dtypes")
    return [*SUITES] if has_transformers and not (operators or is_narrowed or interpreting) else named


def _check_random(count: int | None, seed: int | None, others: Mapping[str, object]) -> None:
    if count is None and seed is not None:
        raise click.UsageError("--seed needs --random")
    if count and (given := [name for name, value in others.items() if value]):
        raise click.UsageError(f"--random draws its own shapes and options, so it takes no {given[0]}")


def _check_plot(path: Path) -> None:
    """Before minutes of measuring, not after."""
    if is_database(path) or path.resolve() == cache_path().resolve():
        raise click.UsageError(f"{path} is a database; name another file for --plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in PLOT_SUFFIXES or not path.parent.is_dir():
        raise click.UsageError(f"--plot needs a {', '.join(PLOT_SUFFIXES)} file in a folder that exists, not {path}")


def _cases(operator: "Operator") -> list["Workload"]:
    from kgen.bench.run import benchmark_of

    benchmark = benchmark_of(operator)
    cases = [*filter(benchmark.is_case, operator.workloads), *benchmark.more_cases]
    return [work for work in cases if not is_small(work)] or cases


def print_report(report: Results) -> None:
    click.echo(f"{report.gpu}; " + ", ".join(f"{name} {version}" for name, version in report.versions.items()))
    if report.seed is not None:
        click.echo(f"The cases were drawn with seed {report.seed}")
    for summary in report.summaries:
        click.echo(f"\n{summary.title}, in µs")
        _print_cases(report, summary)
        _print_summary(summary)
        if (peaks := tables.peaks(report.cases_of(summary))).rows:
            print_table(*peaks)
    if report.models:
        click.echo("\nModels: ms a step on torch, and each setup's speed beside that")
        print_table(*tables.models(report.models))
        _print_losses(report.losses)
    if report.training:
        click.echo(f"\nTraining: ms for forward and backward (peak MiB beyond the weights), and {PATCHED}'s speed")
        print_table(*tables.training(report.training))
        _print_notes(report.training)
        if report.patched_losses:
            _print_losses(report.patched_losses)
    if report.generate:
        click.echo("\nEager generate with a growing cache: ms a token (speed beside torch)")
        print_table(*tables.generate(report.generate))
        _print_notes(report.generate)
    if report.host_microseconds:
        click.echo("\nHost µs per call")
    for operator, host in report.host_microseconds.items():
        click.echo(f"{operator}: " + ", ".join(f"{name} {time:.1f}" for name, time in host.items()))


def _print_losses(curves: Mapping[str, Sequence[float]]) -> None:
    (_, theirs), (setup, ours) = curves.items()
    click.echo(
        f"In {len(ours)} training steps the loss went from {theirs[0]:.3f} to {theirs[-1]:.3f} on torch, "
        f"and from {ours[0]:.3f} to {ours[-1]:.3f} on {setup}; they were never more than {loss_gap(curves):.2%} apart"
    )


def _print_notes(cases: Sequence[SetupsCase]) -> None:
    for case in cases:
        for setup, note in case.notes.items():
            if ":" in note:
                click.echo(f"{setup} on {case.name}: {note}")


def _print_cases(report: Results, summary: Summary) -> None:
    cases = report.cases_of(summary)
    print_table(*tables.times(cases))
    for case in cases:
        for peer, note in case.notes.items():
            if ":" in note:
                click.echo(f"{peer} on {case.workload}: {note}")


def _print_summary(summary: Summary) -> None:
    def by_peer(ratios: Mapping[str, float]) -> str:
        return ", ".join(f"{tables.ratio(ratio)} {peer}" for peer, ratio in ratios.items())

    if summary.over_peers:
        click.echo(f"Geometric mean of kgen's speed: {by_peer(summary.over_peers)}")
        click.echo(f"At worst: {by_peer(summary.worst_over_peers)}")
        best, worst = tables.ratio(summary.over_best_peer), tables.ratio(summary.worst_case)
        click.echo(f"Against the best peer of each case: {best}, at worst {worst}")
    if summary.of_limit:
        click.echo(f"On 32 MiB and more: {summary.of_limit:.0%} of the limit")
    if summary.opt_in:
        click.echo(f"With {summary.opt_in.setting}:")
        _print_summary(summary.opt_in)
