from contextlib import contextmanager
from unittest import mock

import torch
from helpers import ON_GPU

from kgen import modes
from kgen.autotune.tuner.accuracy import as_tuple
from kgen.autotune.tuner.selection import Choice, Selector


def every_schedule(call, every_config=False):
    """Makes the call until each operator in it has run each of its variants. Yields their names and the result."""
    turn, most = 0, 1

    def choose(selector, task, **options):
        nonlocal most
        firsts = {one.variant: one for one in reversed(task.candidates)}
        offered = task.candidates if every_config and ON_GPU else [*firsts.values()]
        most = max(most, len(offered))
        ran.append((candidate := offered[turn % len(offered)]).variant)
        return Choice(candidate, settled=False)

    while turn < most:
        modes.forget_guesses()
        with mock.patch.object(Selector, "choose", choose):
            ran = []
            result = call()
        yield ran, result
        turn += 1


@contextmanager
def traces():
    """The functions that get traced in the block."""
    from kgen.fusion import fused

    with mock.patch.object(fused, "trace", wraps=fused.trace) as trace:
        yield trace.call_args_list


def with_gradients(function, *args):
    """The results, and then the gradient of each floating tensor for fixed, random gradients of those."""
    args = [arg.detach().requires_grad_() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    results = as_tuple(function(*args))
    generator, ends = torch.Generator().manual_seed(1), [result for result in results if result.requires_grad]
    seeds = [torch.randn(end.shape, generator=generator).bfloat16().to(end) for end in ends]
    gradients = torch.autograd.grad(ends, leaves, seeds, materialize_grads=True) if ends else ()
    return [result.detach() for result in (*results, *gradients)]


def assert_same(fused, *args, function=None):
    """Values, dtypes and gradients are torch's. In float32, each is within 100 steps of its tensor's mean size."""
    ours, theirs = with_gradients(fused, *args), with_gradients(function or fused.__wrapped__, *args)
    for own, wanted in zip(ours, theirs, strict=True):
        if not wanted.is_floating_point():
            torch.testing.assert_close(own, wanted)
        else:
            step = 100 * 2**-23 if wanted.dtype == torch.float32 else 4 * torch.finfo(wanted.dtype).eps
            size = wanted.nan_to_num(0, 0, 0).abs().float().mean().nan_to_num().item()
            torch.testing.assert_close(own, wanted, rtol=step, atol=step * size, equal_nan=True)
