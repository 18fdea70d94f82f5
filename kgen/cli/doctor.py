"""`kgen doctor`."""

import click

from kgen.cli.options import json_option
from kgen.cli.output import print_json, printable

COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the versions, GPUs, C compiler and caches, and say how to mend them.

    It changes nothing, and exits with 1 if it finds a problem.
    """
    from kgen.serving.health import examine

    checks = list(examine())
    if as_json:
        print_json([{"check": name, **result._asdict()} for name, result in checks])
    else:
        for name, (status, finding, mend) in checks:
            text = printable(f"{finding}. To mend: {mend}" if mend else finding)
            click.echo(f"{click.style(f'{status:<8}', fg=COLOURS[status])} {name:<13} {text}")
    if any(result.status == "problem" for _, result in checks):
        raise click.exceptions.Exit(1)
