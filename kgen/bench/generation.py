"""Times eager `generate` with a growing cache, whose every token brings attention a longer shape."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import kgen
from kgen.bench.architectures import LLAMA, language_model, tokens_for
from kgen.bench.results import PATCHED, SetupsCase
from kgen.bench.setups import checked, noting_failure, seconds, taking_turns
from kgen.runtime.compat import INTERPRETING, cache_argument

SETUPS = "torch", "enable()", PATCHED
# All the lengths lie between 512 and 1024, so they share the buckets that the first run tunes.
PROMPT, NEW_TOKENS, ROUNDS_SEEN, ROUNDS_NEW = (4, 2, 1, 1) if INTERPRETING else (520, 32, 9, 3)
LOGITS_TOLERANCE = 0.1


class Setup:
    def __init__(self, name: str, model: Any) -> None:
        self.model, self.report = model.eval(), ""
        model.generation_config.eos_token_id = None  # so that no run ends early
        self._calling: Callable[[Callable[[], Any]], Any] = lambda function: function()
        if name == "enable()":
            self._calling = kgen.enable()(self._calling)  # one setting for all its runs, as a program has
        elif name == PATCHED:
            self.report = str(kgen.patch(model))

    def milliseconds_a_token(self, prompt: Tensor) -> float:
        return self._calling(partial(seconds, partial(self._generate, prompt))) * 1e3 / NEW_TOKENS

    def logits(self, prompt: Tensor) -> Tensor:
        """Of one decoding step."""

        @torch.no_grad()
        def decode() -> Tensor:
            with_cache = cache_argument(self.model, transformers.DynamicCache(config=self.model.config))
            self.model(prompt, **with_cache, use_cache=True, logits_to_keep=1)
            return self.model(prompt[:, -1:], **with_cache).logits

        return self._calling(decode)

    def _generate(self, prompt: Tensor) -> None:
        options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
        tokens = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        assert tokens.shape[1] == prompt.shape[1] + NEW_TOKENS


def measure() -> list[SetupsCase]:
    """On lengths that every setup has run before, and on lengths that none has."""
    seen, new = SetupsCase("lengths seen before"), SetupsCase("new lengths")
    model = language_model(LLAMA)
    # Setups share torch's plans and kgen's, so each run on new lengths starts where the one before it ended.
    prompts: Iterator[Tensor] = (tokens_for(model, 1, length) for length in count(PROMPT, NEW_TOKENS))
    setups = {"torch": Setup("torch", model)}
    wanted = setups["torch"].logits(prompt := next(prompts))
    for name in SETUPS[1:]:
        with noting_failure(seen.notes, name):
            setup = Setup(name, language_model(LLAMA) if name == PATCHED else model)
            setup.milliseconds_a_token(prompt)
            seen.errors[name] = {"logits": checked("logits", setup.logits(prompt), wanted, LOGITS_TOLERANCE)}
            setups[name] = setup
    setups["torch"].milliseconds_a_token(prompt)
    new.notes.update(seen.notes)
    for case, rounds in (seen, ROUNDS_SEEN), (new, ROUNDS_NEW):
        times: dict[str, list[float]] = {name: [] for name in setups}
        for name in taking_turns(setups, rounds):
            times[name].append(setups[name].milliseconds_a_token(prompt if case is seen else next(prompts)))
        case.milliseconds.update({name: median(own) for name, own in times.items()})
    new.reports.update({name: setup.report or str(kgen.report()) for name, setup in setups.items() if name != "torch"})
    return [seen, new]
