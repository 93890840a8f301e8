"""Any architecture: each sequence has transformers' own cache, and a call of its own."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fairdraw.language.interface import Cache, Extension, LanguageModel, Logits
from fairdraw.language.stock.loading import cache_argument, describe


@dataclass
class _State:
    past: Any
    tokens: list[int] = field(default_factory=list)


class SeparateModel(LanguageModel):
    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device, self._argument = module, device, cache_argument(module)
        self._trims_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self.vocabulary, self.context, self.signature = describe(module, device)
        self._run(Extension(Cache(1, probe := _State(None)), [0], 1))
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        self.rewinds = type(probe.past) is DynamicCache and all(
            type(layer) in plain for layer in probe.past.layers
        )
        if not self.rewinds:  # such models take a prompt whole, and then a token at a time
            self.pass_tokens = 2**62

    def open(self, capacity: int) -> Cache:
        # Made without a configuration, it keeps even what a sliding window has passed.
        return Cache(capacity, _State(DynamicCache() if self.rewinds else None))

    def _run_pass(self, parts: Sequence[Extension]) -> Logits:
        return np.concatenate([self._run(part) for part in parts])

    @torch.inference_mode()
    def _run(self, part: Extension) -> Logits:
        state, length = part.cache.state, part.cache.length
        if surplus := len(state.tokens) - length:
            state.past.crop(-surplus)
        state.tokens[length:] = part.tokens
        options: dict[str, Any] = {}
        if self._argument:
            options |= {self._argument: state.past, "use_cache": True}
        if self._trims_logits:
            options["logits_to_keep"] = max(1, part.outputs)
        unread = state.tokens if state.past is None else part.tokens
        output = self._module(torch.tensor([unread], device=self._device), **options)
        state.past = output.get(self._argument)
        logits = output.logits[0]
        return logits[len(logits) - part.outputs :].numpy(force=True)
