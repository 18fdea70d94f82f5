"""`kgen generate`."""

import click


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and fail if a file is changed, missing or orphaned.")
def generate(check: bool) -> None:
    """Render kgen/templates into kgen/generated."""
    from jinja2 import TemplateError

    from kgen.templates import render

    try:
        found = render.differences(render.GENERATED) if check else render.write(render.GENERATED)
    except TemplateError as error:
        place = f" ({error.name}, line {error.lineno})" if hasattr(error, "lineno") and hasattr(error, "name") else ""
        raise click.ClickException(f"a template is faulty{place}: {error}") from error
    if check and found:
        files = ", ".join(f"{name} is {state}" for name, state in found.items())
        raise click.ClickException(f"{files}; run `kgen generate`")
    for name, state in found.items():
        click.echo(f"{'removed' if state == 'orphaned' else 'wrote'} {name}")
    click.echo(f"{render.GENERATED} is up to date")
