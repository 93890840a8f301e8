"""A diffusion model, wherever it came from."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairdraw.diffusion.codecs import Codec, Pixels, build_codec
from fairdraw.diffusion.denoiser import Denoiser, NetworkDenoiser, Target, clipped, guided
from fairdraw.diffusion.schedule import Schedule
from fairdraw.errors import UserError, require_between
from fairdraw.files.names import listing
from fairdraw.nets import lora
from fairdraw.nets.catalogue import build_network
from fairdraw.training.run import part_of

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# Past this level the true clean estimate is all but the mean image, and a noise predictor's is
# its error times σ. Clipping there changes no exact solution, and stops that error.
_ALWAYS_CLIP_ABOVE = 200


@dataclass(eq=False)
class Model:
    """A network with all that it takes to sample from it.

    Attributes:
        network: (DDPM state, time steps, classes or None) → its `target`.
        class_counts: How many training examples each class had, by name; empty without classes.
        guidance: The default guidance scale, or None if the network cannot be guided.
        clip: Whether DDPM and DDIM clip the clean estimate by default.
        large_variance: Whether DDPM adds noise of variance β by default, rather than β̃.
        name: What to call the model in messages.
        identity: Settings beyond the weights that change what the network computes.
        blueprint: The description that `build_network` makes such a network from.
        calibrations: The model's own folder for them, if it has one.
    """

    network: nn.Module
    schedule: Schedule
    target: Target
    codec: Codec
    class_counts: Mapping[str, int] = field(default_factory=dict)
    guidance: float | None = None
    clip: bool = False
    large_variance: bool = False
    name: str = "MODEL"
    identity: str = ""
    blueprint: Mapping[str, Any] = field(default_factory=dict)
    calibrations: Path | None = None
    precision: str = "float32"

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Model":
        """The untrained model that a run describes."""
        codec = build_codec(description["codec"])
        return cls(
            build_network(description["network"]),
            Schedule(np.array(description["sigmas"])),
            description["target"],
            codec,
            description["class_counts"],
            description["guidance"],
            blueprint=description["network"],
            **description.get("sampling", {"clip": isinstance(codec, Pixels)}),
        )

    @classmethod
    def from_run(cls, description: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> "Model":
        """A run's averaged model, with any adapter merged."""
        with torch.device("meta"):
            model = cls.from_description(description)
        weights = part_of(state, "constants") | part_of(state, "average")
        own = {name: torch.tensor(weights[name]) for name in model.network.state_dict()}
        model.network.eval().load_state_dict(own, assign=True)
        lora.merge(model.network, lora.factors_among(weights), lora.SCALE)
        return model

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def class_names(self) -> Sequence[str]:
        return list(self.class_counts)

    @property
    def dimensions(self) -> int:
        return math.prod(self.codec.shape)

    @property
    def batch_size(self) -> int:
        """Samples per pass: enough to share the weights' traffic, few enough to stay in cache."""
        if isinstance(self.codec, Pixels):
            pixels = 32_768 if self.device.type == "cpu" else 262_144
            return max(1, pixels // math.prod(self.codec.shape[1:]))
        return max(1, min(4096, 2**20 // self.dimensions))

    def class_index(self, name: str | int) -> int:
        """The class of this name; in any letter case, if that leaves no doubt."""
        names, name = self.class_names, str(name)
        if not names:
            raise UserError(f"{self.name} has no classes. Leave out --class.")
        alike = [each for each in names if each.casefold() == name.strip().casefold()]
        if name not in names and len(alike) != 1:
            raise UserError(f"{self.name} has no class {name!r}. Choose from: {listing(names)}.")
        return names.index(name if name in names else alike[0])

    def guidance_scale(self, asked: float | None) -> float:
        require_between("--guidance", asked, 0, 100)
        if self.guidance is None and asked not in (None, 1):
            raise UserError(
                f"{self.name} was not trained both with and without classes, so it cannot be "
                "guided. Leave out --guidance."
            )
        return float((self.guidance or 1) if asked is None else asked)

    def denoiser(self, guidance: float | None = None, clip: bool = False) -> Denoiser:
        """The network as a denoiser, without gradients."""
        half = self.precision != "float32"

        def evaluate(state: Tensor, time: Tensor, classes: Tensor | None) -> Tensor:
            dtype = PRECISIONS[self.precision] if half else None
            with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=half):
                # Some checkpoints append a learned variance to their prediction.
                return self.network(state, time, classes)[:, : state.shape[1]]

        plain = NetworkDenoiser(evaluate, self.schedule, self.target)
        denoiser = guided(plain, self.guidance_scale(guidance), no_class=len(self.class_counts))
        if isinstance(self.codec, Pixels):
            return clipped(denoiser, above=0 if clip else _ALWAYS_CLIP_ABOVE)
        if clip:
            raise UserError("--clip applies to images, which lie in [-1, 1]. Leave it out.")
        return denoiser

    def fingerprint(self) -> str:
        """A hash of all that decides the denoiser, an adapter's weights included, bar guidance."""
        settings = (self.identity, self.target, self.codec.shape, self.precision)
        digest = hashlib.sha256(ascii(settings).encode() + self.schedule.sigmas.tobytes())
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.float().contiguous().numpy(force=True).data)
        return digest.hexdigest()
