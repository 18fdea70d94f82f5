"""Puts a model through each use, in each way that reaches kgen. It needs Triton's interpreter, and runs no kernel."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

import kgen
from kgen.integrations.routing import is_probing
from kgen.ops.attention.problems import MOST_KEYS
from kgen.serving.probe import building, uses
from kgen.serving.probe.noting import Noting
from kgen.serving.probe.process import Findings, Request

KGEN, PATCH, ENABLE = 'attn_implementation="kgen"', "kgen.patch", "kgen.enable"
WINDOWS = "sliding_window", "attention_chunk_size"
# RoBERTa and its kin count positions from 2, so their last two lengths do not exist.
UNUSABLE_POSITIONS = 2
LONGEST_CAUSE = 300


def probe(request: Request) -> Findings:
    findings = Findings()
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        try:
            _Probe(request, findings).run()
        except Exception as error:
            findings.warnings.append(f"kgen cannot run this model: {_cause(error)}")
    return findings


class _Probe:
    def __init__(self, request: Request, findings: Findings) -> None:
        self._request, self._findings, self._dtype = request, findings, getattr(torch, request.dtype)
        self._config = building.config_of(request.config)
        self._kind = building.class_of(self._config)
        if (named := self._config.architectures) and self._kind.__name__ not in named:
            findings.warnings.append(f"transformers has no {named[0]}, so kgen runs a {self._kind.__name__} instead")
        self._positions = _positions(self._config.get_text_config())
        self._lengths = self._all_lengths()
        self._noting = Noting(self._dtype, request.batch * (self._lengths.longest if self._lengths else 1))
        self._failures: dict[tuple[str, str], tuple[int, str]] = {}
        """The least length at which a use failed in a way, and why."""
        self._working = set[str]()

    def run(self) -> None:
        ways = [KGEN, *[PATCH] * self._request.patch, ENABLE]
        models = {way: model for way in ways if (model := self._built(way)) is not None}
        for way, model in models.items():
            self._run_all(way, self._runs(model))
        # These are most of the calls, and each is rare, so they come last. Patching changes none of them.
        for way, model in models.items():
            if way != PATCH and self._lengths and model.can_generate():
                self._run_all(way, uses.on_longer_caches(model, self._request.batch, self._lengths))
                self._findings.is_decoder = not self._config.is_encoder_decoder
        self._findings.has_run, self._findings.is_vision = bool(self._working), self._lengths is None
        self._findings.calls += self._noting.calls.values()
        self._findings.warnings += self._warnings()

    def _built(self, way: str) -> Any:
        try:
            with _noted_by(self._noting):
                model = building.build(self._kind, self._config, self._dtype, "kgen" if way == KGEN else None)
            if way == PATCH:
                _patch(model)
        except Exception as error:
            self._failures["building", way] = 0, f"it cannot be built: {_cause(error)}"
            return None
        return model

    def _run_all(self, way: str, runs: Iterator[uses.Run]) -> None:
        with _noted_by(self._noting):
            for use, length, call in runs:
                try:
                    call()
                    self._working.add(way)
                except Exception as error:
                    if not (length and 0 <= self._positions - length < UNUSABLE_POSITIONS):
                        failure = length, _cause(error)
                        self._failures[use, way] = min(failure, self._failures.get((use, way), failure))

    def _runs(self, model: Any) -> Iterator[uses.Run]:
        batch, training = self._request.batch, self._request.training
        if self._lengths is None:
            yield from uses.on_images(model, batch, training)
            return
        yield from uses.on_text(model, batch, self._lengths, training)
        if model.can_generate():
            yield from uses.generating(model, batch, self._lengths)
        yield from uses.of_other_parts(model, batch, training)

    def _all_lengths(self) -> uses.Lengths | None:
        """None for a model of images."""
        if (given := self._kind.main_input_name) == "pixel_values":
            return None
        if given != "input_ids":
            raise ValueError(f"{self._kind.__name__} takes `{given}`, and neither text nor images")
        if not (longest := self._request.max_length or min(self._positions, MOST_KEYS)):
            raise ValueError("its config has no `max_position_embeddings`, so it needs --max-length")
        windows = [getattr(self._config.get_text_config(), name, None) for name in WINDOWS]
        return uses.Lengths(longest, [one for one in windows if isinstance(one, int) and one > 1])

    def _warnings(self) -> Iterator[str]:
        """One for each cause."""
        by_cause: dict[str, dict[str, list[str]]] = {}
        for (use, way), (length, cause) in self._failures.items():
            where = f"{use} at length {length}" if length > 1 else use
            by_cause.setdefault(cause, {}).setdefault(way, []).append(where if way in self._working else "the model")
        for cause, by_way in by_cause.items():
            what = ", ".join(dict.fromkeys(chain(*by_way.values())))
            yield f"kgen cannot run {what} with {' or '.join(by_way)}, and leaves out those calls: {cause}"


def _positions(config: Any) -> int:
    """0 if the config gives none."""
    count = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", None)
    return max(count, 0) if isinstance(count, int) else 0


@contextmanager
def _noted_by(noting: Noting) -> Iterator[None]:
    token = is_probing.set(True)
    try:
        with kgen.enable(force=True), noting:
            yield
    finally:
        is_probing.reset(token)


def _patch(model: Any) -> None:
    """Its comparisons do run kernels. Under this flag they tune and store nothing."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        kgen.patch(model)
    finally:
        torch.use_deterministic_algorithms(before)


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())[:LONGEST_CAUSE]
    return text if type(error) is ValueError else f"{type(error).__name__}: {text}"
