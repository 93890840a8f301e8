"""Writing text: from nothing, after a prompt, or in its gaps."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.drawing import Drawn, spell
from fairdraw.diffusion.discrete.examples import Batch
from fairdraw.diffusion.discrete.model import TextTokens
from fairdraw.diffusion.randomness import Streams
from fairdraw.errors import UserError
from fairdraw.files.symbols import Characters, Symbols
from fairdraw.nets.transformer import MASK

_MOST_FRAMES = 256


@dataclass(frozen=True)
class Template:
    """Parts in order: a given text with its tokens, or no text with the masks of a gap."""

    parts: Sequence[tuple[str | None, list[int]]]

    @classmethod
    def parse(cls, codec: TextTokens, prompt: str, gap: str, length: int | None) -> "Template":
        """`length` more tokens follow. By default none if there are gaps, and else to a window."""
        pieces = re.split(f"((?:{re.escape(gap)})+)", prompt)
        parts: list[tuple[str | None, list[int]]] = []
        for place, piece in enumerate(pieces):
            if place % 2:
                parts.append((None, [MASK] * (len(piece) // len(gap))))
                continue
            # Words and subwords bring their own space.
            is_followed = place + 1 < len(pieces) or length or len(pieces) == 1
            if is_followed and not isinstance(codec.symbols, Characters):
                piece = piece.removesuffix(" ")
            if piece:
                parts.append((piece, codec.symbols.encode([piece]).tokens.tolist()))
        if length is None and len(pieces) == 1:
            length = max(codec.length - len(cls(parts).tokens), codec.length // 2)
        if not length and len(pieces) == 1:
            raise UserError(f"There is nothing to write. Mark gaps with {gap}, or raise --length.")
        return cls([*parts, (None, [MASK] * (length or 0))])

    @property
    def tokens(self) -> list[int]:
        return [token for _, own in self.parts for token in own]

    def text(self, symbols: Symbols, tokens: list[int]) -> str:
        """Given parts come back as they were typed, even where the vocabulary lacks them."""
        texts, start = [], 0
        for given, own in self.parts:
            texts.append(given or spell(symbols, tokens[start : start + len(own)], start > 0))
            start += len(own)
        return "".join(texts)


@dataclass(frozen=True)
class Writer:
    """Sample i fills template i, in turn."""

    decoder: Decoder
    templates: Sequence[Template]

    @property
    def size(self) -> int:
        return self.decoder.model.rows_at_once(self.decoder.model.text.length)

    def draw(self, indices: range, seed: int, filmed: int) -> Drawn:
        codec, groups, texts = self.decoder.model.text, defaultdict(list), {}
        own = {index: self.templates[index % len(self.templates)] for index in indices}
        for index, template in own.items():
            size = len(template.tokens)
            groups[size, id(template) * (size > codec.length)].append(index)
        drawn = Drawn([])
        for group in groups.values():
            tokens = torch.tensor([own[index].tokens for index in group])
            calls = 0
            for _ in self._fill(tokens, Streams(seed, [(index,) for index in group])):
                calls += 1
                for row, index in enumerate(group):
                    if index < filmed and calls <= _MOST_FRAMES:
                        frame = own[index].text(codec.symbols, tokens[row].tolist())
                        drawn.films.setdefault(index, []).append(frame)
            for index, filled in zip(group, tokens.tolist(), strict=True):
                texts[index] = own[index].text(codec.symbols, filled)
            drawn.calls = max(drawn.calls, calls)
        drawn.samples = [texts[index] for index in indices]
        return drawn

    def _fill(self, tokens: Tensor, streams: Streams) -> Iterator[None]:
        """In place, a pass at a time. A long text takes windows that begin with what is known."""
        length = self.decoder.model.text.length
        while len(open_places := (tokens == MASK).any(0).nonzero()):
            start = max(0, min(int(open_places[0]) - length // 4, tokens.shape[1] - length))
            window = tokens[:, start : start + length]
            context = self.decoder.read(*Batch.even(window)[1:])
            for step in self.decoder.passes(window.clone(), context, streams):
                window.copy_(step.tokens)
                yield
