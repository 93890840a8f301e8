"""A model of the continuous family, wherever it came from."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairdraw.diffusion.captions import Captions
from fairdraw.diffusion.codecs import Codec, Pixels, build_codec, describe_codec
from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.diffusion.denoiser import Denoiser, NetworkDenoiser, Target, clipped, guided
from fairdraw.diffusion.schedule import Schedule, Variance
from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.errors import UserError
from fairdraw.nets import lora
from fairdraw.nets.catalogue import build_network
from fairdraw.training.replay import Replayed
from fairdraw.training.run import part_of

METHODS = ("diffusion", "flow", "vae", "wavegrad")


# Past this level the true clean estimate is all but the mean image, and a noise predictor's is
# its error times σ. Clipping there changes no exact solution, and stops that error.
ALWAYS_CLIP_ABOVE = 200
# A CUDA graph costs a few calls, which one batch of a few steps would not repay.
_CALLS_BEFORE_RECORDING = 12


@dataclass(eq=False)
class Model(Conditioned):
    """A network with all that it takes to sample from it.

    Attributes:
        network: (scaled state, time steps, conditions or None) → its `target`.
        form: Its `codec`, or a vocoder's `waveform`.
        class_counts: How many training examples each class had, by name; empty without classes.
        guidance: The default guidance scale, or None if the network cannot be guided.
        clip, ddim_clip: Whether DDPM, and DDIM, clip the clean estimate by default.
        variance: DDPM's by default.
        name: What to call the model in messages.
        identity: Settings beyond the weights that change what the network computes.
        blueprint: The description that `build_network` makes such a network from.
        origin: For a run, its `data` and its options for `reading` that.
        calibrations: The model's own folder for them, if it has one.
    """

    network: nn.Module
    schedule: Schedule
    target: Target
    form: Codec | Waveform
    class_counts: Mapping[str, int] = field(default_factory=dict)
    guidance: float | None = None
    captions: Captions | None = None
    method: str = "diffusion"
    clip: bool = False
    ddim_clip: bool = False
    variance: Variance = "small"
    name: str = "MODEL"
    identity: str = ""
    blueprint: Mapping[str, Any] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict)
    calibrations: Path | None = None
    precision: str = "float32"

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Model":
        """The untrained model that a run describes."""
        network, captions = build_network(description["network"]), description.get("captions")
        form, target = build_codec(description["codec"], network), description["target"]
        # A noise predictor needs clipping. Without it, DDIM's images are those of diffusers.
        clips = isinstance(form, Pixels)
        sampling = {"clip": clips, "ddim_clip": clips and target == "epsilon"}
        return cls(
            network,
            Schedule(np.array(description["sigmas"])),
            target,
            form,
            description["class_counts"],
            description["guidance"],
            captions and Captions(**captions),
            description["method"],
            blueprint=description["network"],
            origin={key: description[key] for key in ("data", "reading") if key in description},
            **sampling | description.get("sampling", {}),
        )

    def describe(self) -> dict[str, Any]:
        """What `from_description` reads."""
        return {
            "method": self.method,
            "network": self.blueprint,
            "codec": describe_codec(self.form),
            "sigmas": self.schedule.sigmas.tolist(),
            "target": self.target,
            "class_counts": self.class_counts,
            "guidance": self.guidance,
            "captions": self.captions and vars(self.captions),
            "sampling": {name: getattr(self, name) for name in ("clip", "ddim_clip", "variance")},
        }

    @classmethod
    def from_run(cls, description: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> "Model":
        """A run's averaged model, with any adapter merged."""
        with torch.device("meta"):
            model = cls.from_description(description)
        weights = part_of(state, "constants") | part_of(state, "average")
        own = {name: torch.tensor(weights[name]) for name in model.network.state_dict()}
        model.network.eval().requires_grad_(False).load_state_dict(own, assign=True)
        lora.merge(model.network, lora.factors_among(weights), lora.SCALE)
        return model

    @property
    def codec(self) -> Codec:
        if isinstance(self.form, Waveform):
            raise UserError(f"{self.name} is a vocoder. Give `sample` a recording with --audio.")
        return self.form

    @property
    def waveform(self) -> Waveform | None:
        return self.form if isinstance(self.form, Waveform) else None

    @property
    def is_bounded(self) -> bool:
        """Whether the network's own tensors are pixels, which lie in [−1, 1]."""
        return isinstance(self.form, Pixels)

    @property
    def dimensions(self) -> int:
        return math.prod(self.codec.shape)

    @property
    def batch_size(self) -> int:
        """Samples per pass: enough to share the weights' traffic, few enough to stay in cache."""
        if self.makes_images:
            pixels = 32_768 if self.device.type == "cpu" else 262_144
            own, shown = (math.prod(x[1:]) for x in (self.codec.shape, self.codec.data_shape))
            return max(1, min(pixels // own, 8 * pixels // shown))
        return max(1, min(4096, 2**20 // self.dimensions))

    def network_denoiser(self) -> NetworkDenoiser:
        """The bare network. Gradients flow only from an input that asks for them."""

        def run(state: Tensor, time: Tensor, condition: Tensor | None) -> Tensor:
            with torch.set_grad_enabled(state.requires_grad), self.casting():
                return self.network(state, time, condition)

        replayed = Replayed(run, _CALLS_BEFORE_RECORDING)

        def evaluate(state: Tensor, time: Tensor, condition: Tensor | None) -> Tensor:
            if state.requires_grad or not state.is_cuda:
                return run(state, time, condition)
            return replayed(state, time, condition).clone()

        return NetworkDenoiser(evaluate, self.schedule, self.target)

    def denoiser(self, guidance: float | None = None, clip: bool = False) -> Denoiser:
        """The network as a denoiser for sampling."""
        denoiser = guided(self.network_denoiser(), self.guidance_scale(guidance), self.no_condition)
        if self.is_bounded:
            return clipped(denoiser, above=0 if clip else ALWAYS_CLIP_ABOVE)
        if clip:
            raise UserError("--clip applies to pixels, which lie in [-1, 1]. Leave it out.")
        return denoiser

    def fingerprint(self) -> str:
        """A hash of all that decides the denoiser, an adapter's weights included, bar guidance."""
        settings = (self.identity, self.target, self.codec.shape, self.precision)
        digest = hashlib.sha256(ascii(settings).encode() + self.schedule.sigmas.tobytes())
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.float().contiguous().numpy(force=True).data)
        return digest.hexdigest()
