"""The `kgen` command: arguments and printing only. A command imports torch and Triton when it runs, if at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from kgen.cache.records import CacheError
from kgen.cli.bench import bench
from kgen.cli.cache import cache
from kgen.cli.doctor import doctor
from kgen.cli.explain import explain
from kgen.cli.generate import generate
from kgen.cli.streams import drop_unwritable_output, replace_closed_streams
from kgen.cli.tune import tune
from kgen.cli.warmup import warmup


class OneLineErrors(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        replace_closed_streams()
        return super().main(*args, **kwargs)

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _in_one_line():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _in_one_line():
            return super().invoke(ctx)


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise _without_usage(error) from None
    except (click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except MemoryError:
        raise click.ClickException("there is not enough memory") from None
    except (CacheError, OSError, ValueError, TypeError, IndexError, OverflowError, RuntimeError, ImportError) as error:
        drop_unwritable_output()
        raise click.ClickException(" ".join(str(error).split())) from error


def _without_usage(error: click.UsageError) -> click.UsageError:
    is_help = isinstance(error, click.exceptions.NoArgsIsHelpError)
    return error if is_help else click.UsageError(" ".join(error.format_message().split()))


@click.group(cls=OneLineErrors, commands=[tune, warmup, explain, bench, cache, generate, doctor])
@click.version_option(package_name="triton-kgen")
def main() -> None:
    """Tune Triton kernels for this GPU, and see what won."""
