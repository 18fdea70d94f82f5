"""Runs one architecture with "eager" and with "kgen", and gives a verdict."""

import inspect
import re
import runpy
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import kgen
from tools.transformers_sweep import cases, configs, inputs, models
from tools.transformers_sweep.exceptions import REFERENCES

# "insensitive" matched, but would have with wrong attention too. "unused" matched, and never called kgen.
# "unstable" differs when patched, but does so too when only the last bit of its weights changes.
# "no model" is a config that only describes a part of another.
VERDICTS = ["matched", "insensitive", "unused", "unstable", "refused", "unbuilt", "wrong", "no model"]
TOLERANCE = 2e-4  # of each output's largest value


class Subject:
    """A tiny model, the cases that run with "eager", and what they gave."""

    @torch.no_grad()
    def __init__(self, model_type: str) -> None:
        self.cases: dict[str, cases.Case] = {}
        self.wanted: dict[str, list[Tensor]] = {}
        self.skipped: dict[str, str] = {}
        self.reached: set[type] = set()
        errors: list[Exception] = []
        for self.kind in models.classes(model_type)[:2]:
            for make in configs.configs(model_type):
                try:
                    self.config = make()
                    models.check_size(self.kind, self.config)
                    self.reference = _reference(model_type, self.kind)
                    self.model = models.build(self.kind, self.config, self.reference)
                    self._watch_layers()
                    self.inputs = self._add_cases("")
                except Exception as error:
                    errors.append(error)
                    if re.search("its inputs are unknown|required positional|library", str(error)):
                        break
                else:
                    self._add_parts()
                    return
        raise ExceptionGroup("no config or inputs fit", errors)

    def unreached(self) -> list[str]:
        return sorted(layer.__name__ for layer in self.layers - self.reached)

    def _watch_layers(self) -> None:
        self.layers = {kind for kind in set(map(type, self.model.modules())) if _uses_the_interface(kind)}
        for module in self.model.modules():
            if type(module) in self.layers:
                module.register_forward_hook(lambda layer, *_: self.reached.add(type(layer)))

    def _add_cases(self, path: str) -> inputs.Inputs:
        part, errors = self.model.get_submodule(path), []
        for batch in inputs.guesses(part):
            try:
                _finite(cases.forward(part, batch))
            except Exception as error:
                errors.append(error)
                continue
            for label, case in cases.cases(part, batch).items():
                self._add(f"{path} {label}".strip(), partial(_on_part, case, path))
            return batch
        raise errors[0] if errors else LookupError("its inputs are unknown")

    def _add(self, label: str, case: cases.Case, reference: cases.Case | None = None) -> None:
        try:
            self.wanted[label], self.cases[label] = _finite((reference or case)(self.model)), case
        except Exception as error:
            self.skipped[label] = described(error)

    def _add_parts(self) -> None:
        """An inner model that the inputs did not reach, such as a vision tower, is called by itself."""
        for path, part in self.model.named_modules():
            is_missed = (set(map(type, part.modules())) & self.layers) - self.reached
            if path and is_missed and isinstance(part, transformers.PreTrainedModel):
                try:
                    self._add_cases(path)
                except Exception as error:
                    self.skipped[path] = described(error)


def judge(subject: Subject, baseline: str | None = None) -> dict[str, Any]:
    result: dict[str, Any] = {"class": subject.kind.__name__, "skipped": subject.skipped}
    if baseline:  # first, since a registration cannot be undone
        runpy.run_path(baseline)["register"]()
        result["baseline"] = outcomes(subject)[1]
    attention = mock.Mock(wraps=kgen.attention)
    with kgen.enable(only=["attention"]), mock.patch.object(kgen, "attention", attention):
        model, found = outcomes(subject)
        faults = {
            kind: [f"{label}: {text}" for label, text in found.items() if text.startswith(kind)] for kind in VERDICTS
        }
        if verdict := next((kind for kind in ("wrong", "refused") if faults[kind]), None):
            result["cause"] = faults[verdict][0]
        else:
            verdict = (
                "unused" if not attention.called else "matched" if _is_sensitive(subject, model) else "insensitive"
            )
        if verdict == "matched":
            result["packed"] = _packed(subject, model)
    lost = [label for label, text in result.get("baseline", {}).items() if text == "matched" != found[label]]
    return result | {"verdict": verdict, "cases": found, "unreached": subject.unreached(), "lost": lost}


def outcomes(subject: Subject) -> tuple[Any, dict[str, str]]:
    try:
        model = models.build(subject.kind, subject.config, "kgen")
    except Exception as error:
        return None, dict.fromkeys(subject.cases, _failure(error))
    return model, {label: outcome(partial(case, model), subject.wanted[label]) for label, case in subject.cases.items()}


@torch.no_grad()
def outcome(run: Callable[[], list[Tensor]], wanted: list[Tensor]) -> str:
    try:
        pairs = list(zip(run(), wanted, strict=True))
        errors = torch.stack([_error(found, one) for found, one in pairs if one.numel()])
    except Exception as error:
        return _failure(error)
    return "matched" if errors.max() <= TOLERANCE else f"wrong by {errors.max():.2g}"


def described(error: Exception) -> str:
    if isinstance(error, ExceptionGroup):
        return " | ".join(dict.fromkeys(map(described, error.exceptions)))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame.filename]
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:260]} ({place})"


def _error(found: Tensor, wanted: Tensor) -> Tensor:
    size = wanted.where(wanted.abs() < 1e30, 0).abs().max()  # a model may rule a logit out with the lowest value
    return (found - wanted).where(found != wanted, 0).abs().max() / size.clamp(min=1e-20)


def _failure(error: Exception) -> str:
    is_refusal = isinstance(error, ValueError) and 'attn_implementation="kgen"' in str(error)
    return f"refused: {error}" if is_refusal else f"wrong: {described(error)}"


def _is_sensitive(subject: Subject, model: Any) -> bool:
    """Whether the comparison notices if each query takes the values of the wrong keys."""
    attention = kgen.attention

    def shuffled(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        return attention(query, key, value.roll(1, -2), *args, **kwargs)

    with mock.patch.object(kgen, "attention", shuffled):
        return any(
            outcome(partial(case, model), subject.wanted[label]) != "matched" for label, case in subject.cases.items()
        )


@torch.no_grad()
def _packed(subject: Subject, model: Any) -> str | None:
    """Apart from the verdict: convolutions and recurrent layers carry one document into the next, whatever attends."""
    ids = subject.inputs.get("input_ids")
    if ids is None or "position_ids" not in inspect.signature(model.forward).parameters:
        return None
    ids = ids.clamp(max=99)  # no placeholders
    try:
        wanted = _finite(cases.documents(subject.model, ids, packed=False))
        if cases.documents(subject.model, ids, packed=True)[0].shape != wanted[0].shape:
            return None
    except Exception:
        return None
    return outcome(partial(cases.documents, model, ids, packed=True), wanted)


def _reference(model_type: str, kind: Any) -> Any:
    reference = REFERENCES.get(model_type, "eager")
    return "eager" if reference == "sdpa" and not kind._supports_sdpa else reference


def _on_part(case: cases.Case, path: str, model: Any) -> list[Tensor]:
    return case(model.get_submodule(path))


def _finite(outputs: list[Tensor]) -> list[Tensor]:
    if not outputs or any(output.isnan().any() for output in outputs):
        raise ArithmeticError("eager gives NaN, or nothing")
    return outputs


def _uses_the_interface(kind: Any) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names
