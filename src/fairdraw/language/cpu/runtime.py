"""The compiled network as a `LanguageModel`."""

import mmap
import threading
from collections.abc import Sequence

import numpy as np

from fairdraw.files.adapters import Adapter
from fairdraw.language.cpu.forward import forward
from fairdraw.language.cpu.layout import (
    BLOCK,
    QUERY_TILE,
    Rows,
    aligned_zeros,
    block_size,
    round_up,
)
from fairdraw.language.cpu.packing import pack
from fairdraw.language.cpu.products import PANEL
from fairdraw.language.cpu.teamwork import THREADS, new_board, run_together
from fairdraw.language.interface import (
    Cache,
    Extension,
    LanguageModel,
    Logits,
    flatten,
    tile_starts,
)
from fairdraw.language.llama_weights import LlamaWeights

# Passes take turns: each uses every core, and one network's passes share their activations.
_TURN = threading.Lock()


class CpuLlama(LanguageModel):
    # Few enough for their activations to stay in the second-level cache.
    pass_tokens = 96

    def __init__(self, stored: LlamaWeights, int8: bool, adapter: Adapter | None) -> None:
        self._llama = llama = stored.llama
        self.vocabulary, self.context = llama.vocabulary, llama.context
        self._net = net = pack(stored, int8, adapter)
        self._work = aligned_zeros(self.pass_tokens * net.width)
        # Compile the kernels, or load them, before any other thread or any clock is started.
        self._threads = 1
        self.extend([Extension(self.open(1), [0], 0)])
        # A narrow matrix has too few panels for more threads.
        self._threads = max(1, min(THREADS, llama.hidden // 64))
        shape = len(net.weights), net.weights.dtype.name, net.width, tuple(net.heads)
        self.signature = f"kernels {shape} {PANEL} {self._threads}"

    def open(self, capacity: int) -> Cache:
        # Pages of its own go back to the system, where caches of all sizes would fragment the heap.
        pages = mmap.mmap(-1, 4 * self._cache_size(capacity), access=mmap.ACCESS_COPY)
        return Cache(capacity, np.frombuffer(pages, np.float32))

    def _cache_size(self, tokens: int) -> int:
        return round_up(tokens, BLOCK) // BLOCK * block_size(self._net.heads)

    def _copy_state(self, old: Cache, new: Cache) -> None:
        size = self._cache_size(new.length)
        new.state[:size] = old.state[:size]

    def _run_pass(self, parts: Sequence[Extension]) -> Logits:
        tokens, positions, owners, wanted = flatten(parts)
        addresses = [part.cache.state.ctypes.data for part in parts]
        rows = Rows(
            tokens=np.array(tokens, np.int64),
            positions=np.array(positions, np.int64),
            caches=np.array([addresses[owner] for owner in owners], np.int64),
            turns=self._llama.turns(positions),
            tiles=np.array(tile_starts(owners, QUERY_TILE), np.int64),
            wanted=np.array(wanted, np.int64),
        )
        logits = np.empty((len(wanted), round_up(self.vocabulary, PANEL)), np.float32)
        board = new_board(len(self._net.steps))
        with _TURN:
            arguments = self._net, rows, self._work, logits.reshape(-1), board, self._threads
            run_together(self._threads, forward, *arguments)
        return logits[:, : self.vocabulary]
