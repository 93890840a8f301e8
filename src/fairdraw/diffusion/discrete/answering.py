"""Writing a target for each source."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.drawing import Drawn, spell
from fairdraw.diffusion.discrete.embedded import least_risky
from fairdraw.diffusion.discrete.masked import Pass, draw_tokens
from fairdraw.diffusion.randomness import Streams
from fairdraw.errors import UserError, require_between
from fairdraw.files.names import listing
from fairdraw.nets.transformer import MASK, Context, within

log = logging.getLogger(__name__)

_LENGTHS, _SAMPLES = 3, 5


class Answerer:
    """Sample i answers source i, in turn, with the best of some `candidates`.

    At temperature 0 they have the likeliest lengths, and the best has the highest mean
    log-probability. Otherwise they are drawn, and the best is the nearest to the others.
    """

    size = 1024

    def __init__(self, decoder: Decoder, sources: Sequence[str], candidates: int | None) -> None:
        require_between("--candidates", candidates, 1, 100)
        self._decoder, model = decoder, decoder.model
        self._sources = rows = model.text.encode_sources(sources)
        limit = model.network.config.source_length
        for row in np.flatnonzero((rows.lengths > limit) | (rows.lengths == 0))[:1]:
            raise UserError(
                f"Source {row + 1} has {rows.lengths[row]:,} tokens, and {model.name} takes 1 to "
                f"{limit:,}. Change it, or train on such sources."
            )
        unknown = np.flatnonzero(rows.tokens == 0)
        if len(strange := np.unique(rows.lengths.cumsum().searchsorted(unknown, "right"))):
            shown = listing([sources[row][:30] for row in strange[:5]], 5)
            log.warning("%d source(s) hold what training never saw: %s.", len(strange), shown)
        drawing = _SAMPLES if model.method == "embedding" else 1
        self._candidates = candidates or (drawing if decoder.temperature else _LENGTHS)
        if not decoder.temperature:
            self._candidates = min(self._candidates, model.text.length)

    def draw(self, indices: range, seed: int, filmed: int) -> Drawn:
        model, drawn, texts = self._decoder.model, Drawn([]), {}
        lengths = self._sources.lengths[np.array(indices) % len(self._sources.lengths)]
        order, start = lengths.argsort(stable=True)[::-1], 0
        while start < len(order):
            size = model.rows_at_once(int(lengths[order[start]]) * self._candidates)
            group, start = indices.start + order[start : start + size], start + size
            passes, sizes, chosen = self._answer(group, seed)
            drawn.calls, final = max(drawn.calls, len(passes)), passes[-1].tokens.tolist()
            for index, row in zip(group.tolist(), chosen, strict=True):
                texts[index] = model.text.symbols.decode(final[row][: sizes[row]])
                if index < filmed:
                    frames = (step.tokens[row, : sizes[row]].tolist() for step in passes)
                    drawn.films[index] = [spell(model.text.symbols, frame) for frame in frames]
        drawn.samples = [texts[index] for index in indices]
        return drawn

    def _answer(self, indices: np.ndarray, seed: int) -> tuple[list[Pass], list[int], list[int]]:
        """The passes and the lengths of all candidates, and each source's best among them."""
        decoder, many = self._decoder, self._candidates
        sources = torch.from_numpy(self._sources.padded(indices % len(self._sources.lengths), MASK))
        streams = Streams(seed, [(index, k) for index in indices.tolist() for k in range(many)])
        _, sources, memory = decoder.read(torch.empty(0), sources)
        assert memory is not None
        laws = decoder.model.network.reader.length_law(sources, memory).cpu()
        lengths = 1 + self._lengths(laws, streams)
        repeated = (each.repeat_interleave(many, 0) for each in (sources, memory))
        context = Context(lengths.to(sources.device), *repeated)
        passes = list(decoder.passes(MASK * within(lengths, int(lengths.max())), context, streams))
        sizes, firsts = lengths.tolist(), range(0, len(lengths), many)
        if decoder.temperature:
            rows = [own[:size] for own, size in zip(passes[-1].tokens.tolist(), sizes, strict=True)]
            return passes, sizes, [at + least_risky(rows[at : at + many]) for at in firsts]
        totals = passes[-1].scores.sum(1).view(-1, many) + laws.gather(
            1, lengths.view(-1, many) - 1
        )
        best = (totals / (1 + lengths.view(-1, many))).argmax(1)
        return passes, sizes, (best + torch.tensor(firsts)).tolist()

    def _lengths(self, laws: Tensor, streams: Streams) -> Tensor:
        if not self._decoder.temperature:
            return laws.topk(self._candidates).indices.flatten()
        laws = laws.repeat_interleave(self._candidates, 0)
        uniform = streams.uniform(torch.ones(len(laws), 1, dtype=torch.bool), 1).flatten()
        return draw_tokens(laws, self._decoder.temperature, uniform)
