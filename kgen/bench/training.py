"""Times a language model's forward and backward passes on torch, torch.compile, Liger and `kgen.patch`."""

import gc
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import kgen
from kgen.bench import liger
from kgen.bench.architectures import GEMMA, LLAMA, QWEN, config_of, language_model, tokens_for
from kgen.bench.models import loss_curve
from kgen.bench.results import PATCHED, SetupsCase
from kgen.bench.setups import WrongResult, checked, noting_failure, seconds, taking_turns
from kgen.runtime.compat import INTERPRETING

MODELS = LLAMA, QWEN, GEMMA
SETUPS = "torch", "torch.compile", "Liger", PATCHED
SEQUENCES, ROUNDS, STEPS_A_TURN = (1, 1, 1) if INTERPRETING else (4, 5, 2)
# Random weights give nearly the same loss whatever the layers do, so the first layer's gradient is checked too.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.005, 0.25


class Setup:
    """One model, made faster in one way, with its batch."""

    def __init__(self, model_name: str, name: str, layers: int | None = None) -> None:
        if name not in SETUPS:
            raise ValueError(f"the setups are {', '.join(SETUPS)}, not {name!r}")
        self.name, self.report = name, ""
        self.active: Callable[[], AbstractContextManager[None]] = nullcontext
        if name == "Liger":
            self.active = partial(liger.patches, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config_of(model_name))])
        with self.active():
            self.model = language_model(model_name, layers).train()
        torch.manual_seed(1)
        self.tokens = tokens_for(self.model, SEQUENCES)
        if name == "torch.compile":
            options: Any = {"dynamic": False, "backend": "eager" if INTERPRETING else "inductor"}
            for layer in self.model.model.layers:
                layer.compile(**options)
            self.model.loss_function = torch.compile(self.model.loss_function, **options)
        elif name == PATCHED:
            self.report = str(kgen.patch(self.model))

    def results(self) -> tuple[Tensor, Tensor]:
        """The loss and one weight's gradient, from a first step, which compiles and tunes."""
        try:
            with self.active():
                parts = liger.parts_behind(loss := self._loss())
                if strays := parts ^ (set(liger.PARTS) if self.name == "Liger" else set()):
                    verb = "lacks" if self.name == "Liger" else "has"
                    raise WrongResult(f"it {verb} Liger's {', '.join(sorted(strays))}")
                loss.backward()
            return loss.detach(), self.model.model.layers[0].self_attn.q_proj.weight.grad
        finally:
            self.model.zero_grad()

    def turn(self) -> tuple[float, int]:
        """The milliseconds of a step, and the most bytes that it adds, gradients included. One step is not timed."""
        with self.active():
            self._step()
            if INTERPRETING:
                return seconds(self._step, STEPS_A_TURN) * 1e3, 0
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            return seconds(self._step, STEPS_A_TURN) * 1e3, torch.cuda.max_memory_allocated() - before

    def _loss(self) -> Tensor:
        return self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss

    def _step(self) -> None:
        self._loss().backward()
        self.model.zero_grad()


def run_alone(model_name: str, setup: str, layers: int | None = None) -> float:
    """Gives the loss of one step, which fills the compile caches. Fewer `layers` do so in less memory."""
    return Setup(model_name, setup, layers).results()[0].item()


def measure(model_name: str, names: Sequence[str] = SETUPS[1:]) -> SetupsCase:
    """Of torch and these other setups."""
    _free_memory()
    case, setups = SetupsCase(model_name), {"torch": Setup(model_name, "torch")}
    loss, gradient = setups["torch"].results()
    for name in names:
        if name == "Liger" and importlib.util.find_spec("liger_kernel") is None:
            case.notes[name] = "absent"
            continue
        with noting_failure(case.notes, name):
            own_loss, own_gradient = (setup := Setup(model_name, name)).results()
            case.errors[name] = {
                "loss": checked("loss", own_loss, loss, LOSS_TOLERANCE),
                "gradient": checked("gradient", own_gradient, gradient, GRADIENT_TOLERANCE),
            }
            setups[name] = setup
    turns: dict[str, list[tuple[float, int]]] = {name: [] for name in setups}
    for name in taking_turns(setups, ROUNDS):
        if name not in case.notes:
            with nullcontext() if name == "torch" else noting_failure(case.notes, name):
                turns[name].append(setups[name].turn())
    for name in [name for name in setups if name not in case.notes]:
        times, peaks = zip(*turns[name], strict=True)
        case.milliseconds[name], case.peak_bytes[name] = median(times), max(peaks)
    case.reports.update({name: setup.report for name, setup in setups.items() if setup.report})
    return case


def loss_curves() -> dict[str, list[float]]:
    _free_memory()
    return {"torch": loss_curve(), PATCHED: loss_curve(kgen.patch)}


def _free_memory() -> None:
    """Compiled and patched models hold cycles, and the largest step needs most of the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
