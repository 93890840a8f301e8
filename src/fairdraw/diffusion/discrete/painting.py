"""Drawing images as grids of tokens, whole or in part."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairdraw.diffusion.conditioning import Request
from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.drawing import Drawn
from fairdraw.diffusion.discrete.examples import Batch
from fairdraw.diffusion.discrete.masked import Pass
from fairdraw.diffusion.editing import Edit
from fairdraw.diffusion.randomness import Draws, Streams
from fairdraw.files.outputs import Samples
from fairdraw.nets.transformer import MASK


@dataclass(frozen=True)
class Painter:
    decoder: Decoder
    asked: Request | None = None
    edit: Edit | None = None

    @property
    def size(self) -> int:
        return self.decoder.model.rows_at_once(self.decoder.model.images.length)

    def draw(self, indices: range, seed: int, filmed: int) -> Drawn:
        model, edit = self.decoder.model, self.edit and self.edit.part(indices)
        own = model.conditions_for(Draws(seed, indices), self.asked)
        tokens = (
            self._known(edit) if edit else torch.full((len(indices), model.images.length), MASK)
        )
        context = self.decoder.read(*Batch.even(tokens, own.conditions if own else None)[1:])
        passes = list(self.decoder.passes(tokens, context, Streams(seed, [(i,) for i in indices])))
        values = model.images.decode(passes[-1].tokens)
        samples = Samples(edit.restore(values) if edit else values, own.names if own else [])
        rows = range(min(len(indices), filmed - indices.start))
        films = {indices[row]: [self._frame(step, row) for step in passes] for row in rows}
        return Drawn(samples, len(passes), films)

    def _known(self, edit: Edit) -> Tensor:
        """A token is drawn anew if any of its pixels is."""
        from scipy.ndimage import distance_transform_edt

        codec, images = self.decoder.model.images, edit.originals.values()
        assert edit.masks is not None
        # Tokens see past their own pixels, so a hole first gets the nearest known ones.
        for image, mask in zip(images, edit.masks[:, 0], strict=True):
            rows, columns = distance_transform_edt(
                mask, return_distances=False, return_indices=True
            )
            image[:] = image[:, rows, columns]
        holes = functional.max_pool2d(codec.outer.encode(edit.masks), codec.outer.multiple)
        return codec.encode(images).masked_fill(holes.flatten(1) > 0, MASK)

    def _frame(self, step: Pass, row: int) -> np.ndarray:
        """The guess with its masked tokens in grey, and the guess."""
        codec = self.decoder.model.images
        guess, side = codec.decode(step.guess[row : row + 1])[0], codec.outer.multiple
        known = (step.tokens[row] != MASK).view(*codec.quantiser.grid).numpy()
        pixels = known.repeat(side, 0).repeat(side, 1)[: guess.shape[1], : guess.shape[2]]
        return np.stack([guess * pixels, guess])
