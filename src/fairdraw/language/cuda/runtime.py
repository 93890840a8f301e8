"""The network on the GPU as a `LanguageModel`."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from fairdraw.files.adapters import Adapter
from fairdraw.language.cuda.forward import Network
from fairdraw.language.cuda.kernels import TILE
from fairdraw.language.interface import (
    Cache,
    Extension,
    LanguageModel,
    Logits,
    flatten,
    tile_starts,
)
from fairdraw.language.llama_weights import LlamaWeights
from fairdraw.training.replay import Replayed, spare_rows


class CudaLlama(LanguageModel):
    def __init__(self, stored: LlamaWeights, device: torch.device, adapter: Adapter | None) -> None:
        llama, self._device = stored.llama, device
        self.vocabulary, self.context = llama.vocabulary, llama.context
        self._per_token = len(llama.windows), 2 * llama.key_heads, llama.head_size
        self._network = Network(stored, device, adapter)
        self._replayed, self._turn = Replayed(self._network), threading.Lock()
        self._spare = self.open(128)
        # Compile the kernels, or load them, before any clock is started.
        self.extend([Extension(self.open(1), [0], 1)])
        size, dtype = sum(x.size for x in stored.tensors.values()), self._network.embedding.dtype
        where = device.type == "cuda" and torch.cuda.get_device_name(device)
        self.signature = f"triton {size} {dtype} {self._per_token} {where}"

    def open(self, capacity: int) -> Cache:
        return Cache(capacity, torch.empty(capacity, *self._per_token, device=self._device))

    def _copy_state(self, old: Cache, new: Cache) -> None:
        new.state[: new.length] = old.state[: new.length]

    def _run_pass(self, parts: Sequence[Extension]) -> Logits:
        count = sum(len(part.tokens) for part in parts)
        parts = [*parts, Extension(self._spare, [0] * spare_rows(count), 0)]
        tokens, positions, owners, wanted = flatten(parts)
        addresses = [part.cache.state.data_ptr() for part in parts]
        caches, tiles = [addresses[owner] for owner in owners], tile_starts(owners, TILE.value)
        # Some logits are always fetched, so that the pass is over when this returns.
        table, fetched = np.full((5, len(tokens) + 1), len(tokens)), wanted or [0]
        for row, values in zip(table, (tokens, positions, caches, tiles, fetched), strict=True):
            row[: len(values)] = values
        moved = torch.from_numpy(table).to(self._device)
        with self._turn, torch.cuda.device_of(moved):
            states = self._replayed(moved[:4])
            logits = self._network.head(states[moved[4, : len(fetched)]]).sum(1)
            # Memory that is pinned takes the copy at several times the speed.
            out = torch.empty(logits.shape, pin_memory=logits.is_cuda)
            return out.copy_(logits).numpy()[: len(wanted)]
