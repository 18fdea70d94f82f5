import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from kgen import modes
from kgen.autotune.tuner.contest import load_error
from kgen.runtime import compat
from kgen.runtime.miscompiles import Miscompiled

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# With their dims. Between them they reach every variant, and no size fills its tiles.
RAGGED = [((2, 2051), 1), ((3, 16411), 1), ((2, 150, 24), 1), ((2100, 24), 0)]
RAGGED_ON_GPU = [((37, 197), 1), ((35, 17000), 1), ((3, 2500, 37), 1), ((41, 15, 3), 1)]

HAS_CLUSTERS = ON_GPU and torch.cuda.get_device_capability() >= (9, 0)

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def python(*args, env=None, check=True, **options):
    """Runs a new Python on this checkout. A None in `env` removes the variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {name: value for name, value in (os.environ | {"PYTHONPATH": path} | (env or {})).items() if value}
    result = subprocess.run([sys.executable, *map(str, args)], env=variables, text=True, capture_output=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def assert_accurate(actual, function, *args, dim=None, rounding_of=None):
    """Against float64, allows each row twice torch's own error plus rounding, relative to the size of that row.

    `rounding_of` gives that size where the result is a difference of larger terms.
    """

    def widened(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.double() if is_float else torch.float64 if isinstance(value, torch.dtype) else value

    native, exact = function(*args), function(*map(widened, args))
    assert (actual.shape, actual.dtype) == (native.shape, native.dtype)
    special = ~exact.isfinite()
    torch.testing.assert_close(actual[special].double(), exact[special], rtol=0, atol=0, equal_nan=True)
    if not actual.numel():
        return
    limits = torch.finfo(actual.dtype)
    steps = {torch.float32: 16, torch.float64: 64}.get(actual.dtype, 1)
    size = exact if rounding_of is None else rounding_of.double()
    magnitudes = [
        value.masked_fill(special, 0).abs()
        for value in (actual.double() - exact, native.double() - exact, size.abs().clamp(min=limits.tiny))
    ]
    for norm in (torch.amax, torch.sum):
        error, torch_error, row = (value if dim is None else norm(value, dim) for value in magnitudes)
        allowed = 2 * torch_error + steps * limits.eps * row
        assert (error <= allowed).all(), f"{(error / allowed).nan_to_num(torch.inf).max():.3g} times the allowed error"


@contextmanager
def only_variant(operator, name):
    """Calls run the variant's first config, untuned."""
    variants = [variant for variant in operator.variants if variant.name == name]
    assert variants, f"{operator.name} has no variant {name}"
    modes.forget_guesses()
    try:
        with (
            mock.patch.object(operator, "variants", variants),
            mock.patch.object(compat, "deterministic", lambda: True),
        ):
            yield
    finally:
        modes.forget_guesses()


def forced(operator, *args):
    """Each candidate with its result. The interpreter is slow, and takes only the first of each variant."""
    args = operator.completed(args)
    task, seen = operator.task(args), set()
    for candidate in task.candidates:
        if (ON_GPU or candidate.variant not in seen) and not isinstance(load_error(candidate), Miscompiled):
            seen.add(candidate.variant)
            yield candidate, task.plan(candidate)(args)


def variants_here(operator):
    return {variant.name for variant in operator.variants if HAS_CLUSTERS or "cluster" not in variant.name}
