"""Architectures with plain attention: all sequences in one call, over one static cache.

Each sequence owns a span of the cache's slots, and a mask keeps each token to its own. As no
shape or address changes from pass to pass, CUDA can replay a pass as a graph.
"""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from fairdraw.language.interface import Cache, Extension, LanguageModel, Logits, flatten
from fairdraw.language.llama import FAMILY
from fairdraw.language.stock.loading import cache_argument, describe
from fairdraw.training.replay import Replayed, spare_rows

POOLED = (*FAMILY, "gpt2", "gpt_neox")
_MOST_GRAPH_ROWS = 64
_SPARE_SLOT = 0  # takes the keys of the rows that pad a graph's input


def can_pool(config: Any) -> bool:
    """Our mask would override a sliding window, and some rotary types follow the longest text."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        config.model_type in POOLED
        and not getattr(config, "sliding_window", None)
        and getattr(config, "is_causal", True)
        and rope in ("default", "linear", "llama3", "yarn")
    )


class _Pool(DynamicCache):  # type: ignore[misc]
    """Writes new keys and values at the slots `written`, and gives back the slots `visible`."""

    written: Tensor
    visible: Tensor | slice

    def __init__(self) -> None:
        super().__init__()
        self.slots = 0
        self.stores: dict[int, list[Tensor]] = {}

    def grow(self, slots: int) -> None:
        for pair in self.stores.values():
            pair[:] = [torch.nn.functional.pad(x, (0, 0, 0, slots - self.slots)) for x in pair]
        self.slots = slots

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        if layer not in self.stores:
            self.stores[layer] = [
                new.new_zeros(1, new.shape[1], self.slots, new.shape[3]) for new in (keys, values)
            ]
        pairs = zip(self.stores[layer], (keys, values), strict=True)
        return [store.index_copy_(2, self.written, new)[:, :, self.visible] for store, new in pairs]


class PooledModel(LanguageModel):
    def __init__(self, module: Any, device: torch.device, graphs: bool) -> None:
        self._module, self._device, self._use_graphs = module, device, graphs
        self.vocabulary, self.context, self.signature = describe(module, device)
        self._pool = _Pool()
        self._options = {str(cache_argument(module)): self._pool, "use_cache": True}
        self._open: WeakSet[Cache] = WeakSet()
        self._replayed = Replayed(self._forward)
        self._turn = threading.Lock()

    def open(self, capacity: int) -> Cache:
        """The cache's state is its first slot."""
        with self._turn, torch.inference_mode():
            first = _SPARE_SLOT + 1
            for other in sorted(self._open, key=lambda cache: cache.state):
                if first + capacity > other.state:
                    first = other.state + other.capacity
            if first + capacity > self._pool.slots:
                self._replayed.forget()
                self._pool.grow(-(-(first + capacity) // 512) * 512)
            self._open.add(cache := Cache(capacity, first))
            return cache

    def _copy_state(self, old: Cache, new: Cache) -> None:
        with self._turn, torch.inference_mode():
            for store in (each for pair in self._pool.stores.values() for each in pair):
                store.narrow(2, new.state, new.length).copy_(store.narrow(2, old.state, new.length))

    def _run_pass(self, parts: Sequence[Extension]) -> Logits:
        tokens, positions, owners, wanted = flatten(parts)
        rows = torch.tensor([tokens, positions, [parts[owner].cache.state for owner in owners]])
        with self._turn, torch.inference_mode():
            if self._use_graphs and len(tokens) <= _MOST_GRAPH_ROWS:
                spare = spare_rows(len(tokens))
                padded = torch.nn.functional.pad(rows, (0, spare), value=_SPARE_SLOT)
                return self._replayed(padded.to(self._device))[wanted].numpy(force=True)
            spans = [
                slice(part.cache.state, part.cache.state + part.cache.length + len(part.tokens))
                for part in parts
            ]
            used = torch.cat([torch.arange(span.start, span.stop) for span in spans])
            visible = spans[0] if len(spans) == 1 else used.to(self._device)
            keep = torch.tensor(wanted, dtype=torch.int64, device=self._device)
            return self._forward(rows.to(self._device), visible, keep).numpy(force=True)

    def _forward(
        self, rows: Tensor, visible: Tensor | slice = slice(None), keep: Tensor | int = 0
    ) -> Tensor:
        """`rows` holds each token's id, position and first slot. `keep` is 0 for all logits."""
        tokens, positions, firsts = rows
        self._pool.written, self._pool.visible = firsts + positions, visible
        slots = torch.arange(self._pool.slots, device=self._device)[visible]
        hidden = (slots < firsts[:, None]) | (slots > self._pool.written[:, None])
        mask = hidden * torch.finfo(torch.float32).min
        return self._module(
            tokens[None],
            position_ids=positions[None],
            attention_mask=mask[None, None],
            logits_to_keep=keep,
            **self._options,
        ).logits[0]
