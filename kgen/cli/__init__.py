"""The `kgen` command: arguments and printing only. A command imports torch and Triton when it runs, if at all."""

from typing import Any

import click

from kgen.cache.records import CacheError
from kgen.cli.bench import bench
from kgen.cli.cache import cache
from kgen.cli.doctor import doctor
from kgen.cli.explain import explain
from kgen.cli.generate import generate
from kgen.cli.tune import tune
from kgen.cli.warmup import warmup


class OneLineErrors(click.Group):
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        try:
            return super().make_context(*args, **kwargs)
        except click.UsageError as error:
            raise _without_usage(error) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise _without_usage(error) from None
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (CacheError, OSError, ValueError, TypeError, IndexError, RuntimeError) as error:
            raise click.ClickException(" ".join(str(error).split())) from error


def _without_usage(error: click.UsageError) -> click.UsageError:
    is_help = isinstance(error, click.exceptions.NoArgsIsHelpError)
    return error if is_help else click.UsageError(" ".join(error.format_message().split()))


@click.group(cls=OneLineErrors, commands=[tune, warmup, explain, bench, cache, generate, doctor])
@click.version_option(package_name="triton-kgen")
def main() -> None:
    """Tune Triton kernels for this GPU, and see what won."""
