"""Random functions, on every schedule, against float64. KGEN_TEST_FUNCTIONS=START:STOP runs other seeds."""

import math
import os
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import every_schedule, with_gradients
from helpers import DEVICE, ON_GPU

import kgen
from kgen.autotune.tuner.contest import fault_of
from kgen.autotune.tuner.selection import Choice, Selector

SEEDS = range(*map(int, os.environ.get("KGEN_TEST_FUNCTIONS", "0:10").split(":")))
# With their dims: short rows, long ones that are peeled, rows across memory, and a batch that does not merge.
SHAPES = [((5, 37), 1), ((3, 48), 1), ((2, 8219), 1), ((2, 8208), 1), ((2, 70, 5), 1), ((300, 33), 0), ((2, 3, 24), 2)]
SHAPES += [((70, 50257), 1), ((600, 4096), 1), ((3, 2500, 40), 1), ((3000, 128), 1), ((2, 131072), 1)] * ON_GPU


def rounded(x):
    """torch rounds the gradient too, which the float64 reference should not."""
    value = x.to(torch.bfloat16).to(x.dtype)
    return value.detach() + (x - x.detach()).nan_to_num() if x.dtype == torch.float64 else value


def standardised(x, dim, index):
    variance, mean = torch.var_mean(x, dim, correction=0, keepdim=True)
    return (x - mean) * (variance + 0.1).rsqrt()


UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.abs,
    torch.neg,
    torch.square,
    F.silu,
    F.gelu,
    F.relu,
    F.softplus,
    lambda x: x.clamp(-1, 1.5),
    lambda x: x.clamp(max=3).exp(),
    lambda x: (x.abs() + 0.5).log(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: 0.75 * x - 0.25,
    rounded,
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.mul,
    torch.maximum,
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: torch.where(a > 0.25, a, b),
]
REDUCTIONS = [
    lambda x, dim, index: x.sum(dim, keepdim=True) / x.shape[dim] ** 0.5,
    lambda x, dim, index: x.mean(dim, keepdim=True),
    lambda x, dim, index: x.amax(dim).unsqueeze(dim),
    lambda x, dim, index: x.amin(dim, keepdim=True),
    lambda x, dim, index: x.var(dim, keepdim=True),
    standardised,
    lambda x, dim, index: x.logsumexp(dim, keepdim=True),
    lambda x, dim, index: x.softmax(dim),
    lambda x, dim, index: x.log_softmax(dim),
    lambda x, dim, index: x.norm(dim=dim, keepdim=True) / x.shape[dim] ** 0.5,
    lambda x, dim, index: x.gather(dim, index),
    lambda x, dim, index: (x.softmax(dim) * (x / 2).log_softmax(dim)).sum(dim, keepdim=True),
]


class Case:
    def __init__(self, seed):
        draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.shape, self.dim = shape, dim = draw.choice(SHAPES)
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])

        def tensor(kept):
            sizes = [size if at in kept else 1 for at, size in enumerate(shape)]
            return torch.randn(sizes, generator=generator).to(DEVICE, dtype)

        every = range(len(shape))
        x, y = tensor(every), tensor(every)
        if draw.random() < 0.25:
            y = y.transpose(0, -1).contiguous().transpose(0, -1)
        self.is_special = draw.random() < 0.3
        if self.is_special:  # in the first row alone, so that the others still check numbers
            row = x.movedim(dim, -1)[(0,) * (len(shape) - 1)]
            row[draw.choice([slice(0, 1), slice(-3, None), slice(1, None), slice(None)])] = -math.inf
            self.in_first_row = torch.zeros_like(x, dtype=torch.bool)
            self.in_first_row.movedim(dim, -1)[(0,) * (len(shape) - 1)] = True
            row[2] = draw.choice([0.5, 0.5, math.nan, -math.inf])
        others = [at for at in every if at != dim]
        index = torch.randint(shape[dim], tensor(others).shape, generator=generator).to(DEVICE)
        broadcast = tensor(draw.choice([[dim], [dim], others, [0, dim], [], others[-1:]]))
        self.args = x, y, broadcast, tensor(every) > -1, index, draw.uniform(0.5, 2)

        kinds = draw.choices(["unary", "binary", "reduction", "mask", "scale"], [3, 4, 4, 1, 1], k=draw.randint(2, 7))
        self.steps = [(kind, draw.randrange(1000), draw.randrange(1000)) for kind in kinds]
        self.second_result = draw.choice([None, None, draw.randrange(1000)])
        self.last_dtype = draw.choice([dtype, None])

    def function(self, floats, noise=lambda x: x):
        steps, dim, second, last_dtype, shape = self.steps, self.dim, self.second_result, self.last_dtype, self.shape

        def function(x, y, broadcast, mask, index, scale):
            values = [broadcast.to(floats), y.to(floats), x.to(floats)]
            for kind, which, other in steps:
                last, other = values[-1], values[other % len(values)]
                if kind == "unary":
                    new = UNARY[which % len(UNARY)](last)
                elif kind == "binary":
                    new = BINARY[which % len(BINARY)](last, other)
                elif kind == "reduction":
                    whole = last if last.shape[dim] == shape[dim] else last * values[1]
                    new = REDUCTIONS[which % len(REDUCTIONS)](whole, dim, index)
                else:
                    new = torch.where(mask, last, -2.0) if kind == "mask" else last / scale
                values.append(noise(new))
            result = values[-1].to(last_dtype or floats)
            return result if second is None else (result, values[second % len(values)] + 1)

        return function

    def exact(self, amount=0.0):
        """With an `amount`, each step is off by that much, which shows how far a right answer may be."""
        generator = torch.Generator().manual_seed(0)

        def noise(x):  # equal values get equal noise, so that ties remain
            signs = torch.sin(x.detach() * 1e5 + torch.rand((), generator=generator).item() * 7).nan_to_num().sign()
            return x * (1 + amount * signs)

        args = [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in self.args]
        return with_gradients(self.function(torch.float64, noise), *args)


def norms(error):
    return torch.stack([error.abs().max(), error.abs().mean()])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function(seed):
    case = Case(seed)
    fused, exact = kgen.fuse(case.function(torch.float32)), case.exact()
    natives = with_gradients(case.function(torch.float32), *case.args)
    near = [natives, case.exact(2**-20), case.exact(-(2**-20))]
    results = 1 + (case.second_result is not None)
    for ran, found in every_schedule(lambda: with_gradients(fused, *case.args), every_config=seed % 4 == 0):
        for place, (ours, native, wanted) in enumerate(zip(found, natives, exact, strict=True)):
            about = f"result {place} of {case.steps} on {case.shape}, by {ran}"
            assert (ours.shape, ours.dtype) == (native.shape, native.dtype), about
            finite = native.isfinite() & wanted.isfinite()
            if place < results:
                torch.testing.assert_close(ours[~finite], native[~finite], equal_nan=True, msg=about)
            elif case.is_special:  # in a row that is NaN or infinite in part, which parts depends on the formula
                is_excused = ~ours.isfinite()
                if ours.shape == case.shape:
                    is_excused &= case.in_first_row
                finite &= ~is_excused
            error, *others = (
                norms((one.double() - wanted).where(finite, 0).nan_to_num(math.inf))
                for one in (ours, *(run[place] for run in near))
            )
            limits = torch.finfo(ours.dtype)
            step = limits.eps * (32 if ours.dtype == torch.float32 else 1)
            allowed = 3 * torch.stack(others).amax(0) + step * norms(
                wanted.where(finite, 0).abs().clamp(min=limits.tiny)
            )
            allowed += 2**-46  # for a gradient that cancels twice over
            assert (error <= allowed).all(), f"{(error / allowed).max():.3g} times the allowed error: {about}"


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_the_tuners_check_passes_a_random_function(seed, monkeypatch):
    def choose(selector, task):
        assert fault_of(task, task.candidates[0]) is None, task.bucket
        return Choice(task.candidates[0])

    monkeypatch.setattr(Selector, "choose", choose)
    case = Case(seed)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert with_gradients(kgen.fuse(case.function(torch.float32)), *case.args)
