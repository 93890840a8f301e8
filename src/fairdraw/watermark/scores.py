"""A key's scores: for each context and token, a word with one secret bit for each layer.

Marked texts must stay detectable for ever, so nothing that these classes return may change.
"""

import hmac
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Ids = NDArray[np.uint32]
Words = NDArray[np.unsignedinteger[Any]]


class Scores(ABC):
    """Bit i of a word is layer i's score, and higher bits are 0. A context is `width` tokens."""

    def __init__(self, layers: int, width: int) -> None:
        self.layers, self.width = layers, width
        self.all_layers = (np.uint32 if layers <= 32 else np.uint64)(2**layers - 1)

    @abstractmethod
    def at(self, contexts: Ids, tokens: Ids) -> Words:
        """The words of N tokens, each after its own of N × `width` contexts."""

    @abstractmethod
    def every(self, context: Sequence[int], vocabulary: int) -> Words:
        """The words of all tokens after one context."""

    def independent(self, contexts: Ids, tokens: Ids) -> Words | None:
        """Which bits of `at` are coins of their own, given distinct contexts. None means all."""
        return None


class AesScores(Scores):
    """Token v's word is bytes 4v to 4v + 3, little-endian, of its context's AES-256-CTR keystream.

    The counter block is the first 12 bytes of the context's CBC-MAC, then a big-endian count from
    0. The context is little-endian 32-bit ids, padded with zeros to whole blocks; all of one key's
    have the same length, for which CBC-MAC is a pseudorandom function.
    """

    def __init__(self, secret: bytes, layers: int, width: int) -> None:
        super().__init__(layers, width)
        self._context_key, self._stream_key = (
            algorithms.AES(hmac.digest(secret, purpose, "sha256"))
            for purpose in (b"fairdraw watermark context", b"fairdraw watermark stream")
        )

    @staticmethod
    def _encrypt(key: algorithms.AES, blocks: Ids, out: Ids) -> Ids:
        """Each row of `blocks` on its own. `out` has a spare row, as the library requires."""
        source, target = (each.reshape(-1).view(np.uint8).data for each in (blocks, out))
        Cipher(key, modes.ECB()).encryptor().update_into(source, target)
        return out[:-1]

    def _counter_blocks(self, contexts: Ids) -> Ids:
        state: Ids = np.empty((len(contexts) + 1, 4), "<u4")
        for start in range(0, self.width, 4):
            block = contexts[:, start : start + 4].astype("<u4", copy=False)
            if block.shape[1] < 4:
                block = np.pad(block, ((0, 0), (0, 4 - block.shape[1])))
            elif block.strides[1] == 4:  # NumPy copies short rows ten times as fast as one item
                block = block.view("V16").copy().view("<u4")
            self._encrypt(self._context_key, block ^ state[:-1] if start else block, state)
        return state[:-1]

    def at(self, contexts: Ids, tokens: Ids) -> Words:
        blocks = self._counter_blocks(contexts)
        blocks.view(">u4")[:, 3] = tokens >> 2
        stream = self._encrypt(self._stream_key, blocks, np.empty((len(blocks) + 1, 4), "<u4"))
        return stream.take(np.arange(0, stream.size, 4) + (tokens & 3)) & self.all_layers

    def every(self, context: Sequence[int], vocabulary: int) -> Words:
        first = self._counter_blocks(np.array([context], np.uint32)).tobytes()[:12] + bytes(4)
        stream = (
            Cipher(self._stream_key, modes.CTR(first)).encryptor().update(bytes(4 * vocabulary))
        )
        return np.frombuffer(stream, "<u4") & self.all_layers


class TableScores(Scores):
    """transformers' scores: a table of bits, indexed by a hash that is not cryptographic."""

    _MULTIPLIER = 6364136223846793005
    _CHUNK = 4096

    def __init__(self, layer_keys: Sequence[int], table: NDArray[np.uint8], width: int) -> None:
        super().__init__(len(layer_keys), width)
        self._layer_keys, self._table = np.array(layer_keys, np.int64), table
        self._bits: Words = np.array(
            [1 << layer for layer in range(self.layers)], self.all_layers.dtype
        )
        # Wrapping at 2⁶⁴ leaves a hash's remainder alone if the size is a power of two. The words
        # can then be listed once.
        self._words: Words | None = None
        if len(table).bit_count() == 1 and len(table) <= 2**18:
            self._words = self._look_up(np.arange(len(table)))

    def _hashes(self, contexts: Ids, tokens: Ids) -> NDArray[np.int64]:
        state = np.ones(1, np.int64)
        for column in (*contexts.T, tokens):
            state = (state + column) * self._MULTIPLIER + 1
        return state

    def _entries(self, hashes: NDArray[np.int64]) -> NDArray[np.int64]:
        return ((hashes[:, None] + self._layer_keys) * self._MULTIPLIER + 1) % len(self._table)

    def _look_up(self, hashes: NDArray[np.int64]) -> Words:
        if self._words is not None:
            return self._words[hashes & len(self._table) - 1]
        parts = np.split(hashes, range(self._CHUNK, len(hashes), self._CHUNK))
        return np.concatenate([self._table[self._entries(part)] @ self._bits for part in parts])

    def at(self, contexts: Ids, tokens: Ids) -> Words:
        return self._look_up(self._hashes(contexts, tokens))

    def every(self, context: Sequence[int], vocabulary: int) -> Words:
        return self.at(np.array([context], np.uint32), np.arange(vocabulary, dtype=np.uint32))

    def independent(self, contexts: Ids, tokens: Ids) -> Words:
        """The table is small, and a text meets its entries again and again: each counts once."""
        entries = self._entries(self._hashes(contexts, tokens))
        first = np.zeros(entries.shape, np.uint8)
        first.flat[np.unique(entries, return_index=True)[1]] = 1
        return first @ self._bits
