"""`kgen generate`."""

import shlex
from pathlib import Path

import click

from kgen.cli.options import Command


@click.command(cls=Command)
@click.option(
    "--templates",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A folder of your own NAME.py.jinja files. Needs --output.",
)
@click.option(
    "--output", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Where to render --templates."
)
@click.option("--check", is_flag=True, help="Write nothing, and fail if a file is changed, missing or orphaned.")
def generate(templates: Path | None, output: Path | None, check: bool) -> None:
    """Render your templates for each dtype, or else kgen/templates into kgen/generated."""
    from kgen.templates import render

    if (templates is None) != (output is None):
        raise click.UsageError("--templates and --output go together")
    if output == Path("-"):
        raise click.UsageError("--output is a folder, and cannot be standard output")
    folders = ["--templates", str(templates), "--output", str(output)] if templates else []
    templates, output = templates or render.TEMPLATES, output or render.GENERATED
    found = render.differences(output, templates) if check else render.write(output, templates)
    if check and found:
        files = ", ".join(f"{name} is {state}" for name, state in found.items())
        raise click.ClickException(f"{files}; run `{shlex.join(['kgen', 'generate', *folders])}`")
    for name, state in found.items():
        click.echo(f"{'removed' if state == 'orphaned' else 'wrote'} {name}")
    click.echo(f"{output} is up to date")
