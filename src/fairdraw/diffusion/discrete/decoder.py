"""From a user's sampling options to the passes that fill in tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fairdraw.diffusion.discrete.embedded import Embeddings, denoise, schedule_for
from fairdraw.diffusion.discrete.masked import RULES, Pass, unmask
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.randomness import Streams
from fairdraw.diffusion.solvers import FirstOrder
from fairdraw.errors import UserError, require_between, require_choice
from fairdraw.nets.transformer import Context

_ETAS = {"ddpm": 1, "ddim": 0}
_MOST_STEPS = 1000
# By method and kind: the sampler, its steps, and the temperature.
_DEFAULTS = {
    ("masked", "text"): ("confident", None, 1.0),
    ("mask-predict", "pairs"): ("remask", 10, 0.0),
    ("maskgit", "images"): ("confident", 8, 1.0),
    ("embedding", "text"): ("ddpm", 128, 1.0),
    ("embedding", "pairs"): ("ddpm", 10, 1.0),
}
_CLAMP = 1.0


@dataclass(frozen=True)
class Decoder:
    """A model with a way to fill in its tokens. Tokens stay on the CPU, wherever the network is."""

    model: TokenModel
    name: str
    steps: int
    temperature: float
    guidance: float
    clamp: float

    @classmethod
    def choose(
        cls,
        model: TokenModel,
        name: str = "auto",
        steps: int | None = None,
        guidance: float | None = None,
        temperature: float | None = None,
        clamp: float | None = None,
    ) -> "Decoder":
        embeds, name = model.method == "embedding", name.lower()
        require_choice("--sampler", name, ("auto", *(_ETAS if embeds else RULES)))
        require_between("--steps", steps, 1, _MOST_STEPS if embeds else 1_000_000)
        require_between("--temperature", temperature, 0, 100)
        require_between("--clamp", clamp, 0, 1)
        if clamp is not None and not embeds:
            raise UserError("--clamp belongs to --method embedding. Leave it out.")
        clamp = _CLAMP if clamp is None else clamp
        if embeds and model.kind == "text" and clamp == 1 and temperature not in (None, 0, 1):
            raise UserError("--temperature does nothing at a clamped step. Add a --clamp below 1.")
        usual_name, usual_steps, usual_temperature = _DEFAULTS[model.method, model.kind]
        return cls(
            model,
            usual_name if name == "auto" else name,
            steps or usual_steps or model.codec.length,
            usual_temperature if temperature is None else temperature,
            model.guidance_scale(guidance),
            clamp,
        )

    def read(self, lengths: Tensor, condition: Tensor) -> Context:
        with self.model.casting():
            return self.model.network.read(*(x.to(self.model.device) for x in (lengths, condition)))

    def _logits(self, context: Context, *inputs: Tensor) -> Tensor:
        model = self.model
        moved = [each.to(model.device) for each in inputs]
        with model.casting():
            logits = model.network(*moved, context)
            if self.guidance != 1:
                nothing = torch.full_like(context.condition, model.no_condition)
                plain = model.network(*moved, context._replace(condition=nothing))
                logits = plain.lerp(logits, self.guidance)
        if not model.makes_images:
            logits[..., list(model.text.symbols.unwritten)] = -math.inf
        return logits.cpu()

    def passes(self, tokens: Tensor, context: Context, streams: Streams) -> Iterator[Pass]:
        def predict(*inputs: Tensor) -> Tensor:
            return self._logits(context, *inputs)

        if self.name in RULES:
            return unmask(predict, tokens, RULES[self.name], self.steps, self.temperature, streams)
        codec = Embeddings(self.model.network.embeddings().cpu())
        solver = FirstOrder(schedule_for(*codec.table.shape).trailing(self.steps), _ETAS[self.name])
        return denoise(predict, codec, tokens, solver, self.clamp, self.temperature, streams)
