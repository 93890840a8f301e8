"""A model of the continuous family, wherever it came from."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fairdraw.diffusion.captions import Captions
from fairdraw.diffusion.codecs import Codec, Pixels, build_codec, describe_codec
from fairdraw.diffusion.denoiser import Denoiser, NetworkDenoiser, Target, clipped, guided
from fairdraw.diffusion.schedule import Schedule, Variance
from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.errors import UserError, require_between
from fairdraw.files.datasets import Dataset
from fairdraw.files.names import listing
from fairdraw.files.scratch import spool
from fairdraw.nets import lora
from fairdraw.nets.catalogue import build_network
from fairdraw.training.run import part_of

METHODS = ("diffusion", "flow", "vae", "wavegrad")
PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# Past this level the true clean estimate is all but the mean image, and a noise predictor's is
# its error times σ. Clipping there changes no exact solution, and stops that error.
ALWAYS_CLIP_ABOVE = 200
_CAPTIONS_AT_ONCE = 4096


class Request(NamedTuple):
    """Classes or embedded captions, with their names."""

    conditions: Tensor
    names: Sequence[str]

    @classmethod
    def of(cls, conditions: Any) -> "Request":
        return cls(torch.tensor(conditions), [""] * len(conditions))

    def take(self, rows: Sequence[int]) -> "Request":
        return Request(self.conditions[list(rows)], [self.names[row] for row in rows])


@dataclass(eq=False)
class Model:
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
    def makes_images(self) -> bool:
        return len(self.codec.data_shape) == 3

    @property
    def is_bounded(self) -> bool:
        """Whether the network's own tensors are pixels, which lie in [−1, 1]."""
        return isinstance(self.form, Pixels)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def class_names(self) -> Sequence[str]:
        return list(self.class_counts)

    @property
    def no_condition(self) -> int:
        """What stands for no class, or fills the vector of no caption."""
        return len(self.class_counts)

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

    def class_index(self, name: str | int) -> int:
        """The class of this name; in any letter case, if that leaves no doubt."""
        names, name = self.class_names, str(name)
        if not names:
            raise UserError(f"{self.name} has no classes. Leave out --class.")
        alike = [each for each in names if each.casefold() == name.strip().casefold()]
        if name not in names and len(alike) != 1:
            raise UserError(f"{self.name} has no class {name!r}. Choose from: {listing(names)}.")
        return names.index(name if name in names else alike[0])

    def request(self, label: str | int | None, prompts: Sequence[str] | None) -> Request | None:
        """What a user asks for, if anything."""
        if prompts is not None and not self.captions:
            raise UserError(f"{self.name} was not trained on captions. Leave out the prompt.")
        if label is not None:
            index = self.class_index(label)
            return Request(torch.tensor([index]), [self.class_names[index]])
        if prompts is not None and self.captions:
            return Request(torch.from_numpy(self.captions.embed(prompts)), prompts)
        return None

    def repertoire(self) -> tuple[Request, Sequence[int]] | None:
        """The conditions that samples get unless one is asked for, and how common each is."""
        if self.captions:
            texts = self.captions.texts
            return Request(torch.tensor(self.captions.vectors), texts), [1] * len(texts)
        if names := self.class_names:
            return Request(torch.arange(len(names)), names), list(self.class_counts.values())
        return None

    def conformed(self, data: Dataset, what: str) -> Dataset:
        """The data with this model's channels and its numbering of classes."""
        examples, shape, columns = data.examples, tuple(self.codec.data_shape), self.codec.columns
        if self.makes_images and examples.shape[1:] == (1, *shape[1:]):
            examples = np.broadcast_to(examples, (len(examples), *shape))
        if examples.shape[1:] != shape:
            ours, theirs = ("×".join(map(str, each)) for each in (shape, examples.shape[1:]))
            raise UserError(f"{what} has examples of shape {theirs}, and {self.name} makes {ours}.")
        if data.columns and data.columns != tuple(columns):
            if set(data.columns) != set(columns):
                raise UserError(f"{what} does not have the model's columns, {listing(columns)}.")
            examples = examples[:, [data.columns.index(name) for name in columns]]
        data = replace(data, examples=examples, captions=data.captions if self.captions else ())
        if data.labels is None or not self.class_counts:
            return replace(data, labels=None, class_names=())
        indices = np.array([self.class_index(name) for name in data.class_names])
        return replace(data, labels=indices[data.labels], class_names=tuple(self.class_names))

    def conditions_of(self, data: Dataset) -> np.ndarray | None:
        """Of each example of `conformed` data."""
        count = len(data.examples)
        if self.captions and data.captions:
            starts = range(0, count, _CAPTIONS_AT_ONCE)
            parts = (self.captions.embed(data.captions[at:][:_CAPTIONS_AT_ONCE]) for at in starts)
            return spool(parts, np.float32, (count, self.captions.width))
        if self.captions:
            return np.zeros((count, self.captions.width), np.float32)
        if self.class_counts:
            return np.full(count, self.no_condition) if data.labels is None else data.labels
        return None

    def guidance_scale(self, asked: float | None) -> float:
        require_between("--guidance", asked, 0, 100)
        if self.guidance is None and asked not in (None, 1):
            raise UserError(
                f"{self.name} was not trained both with and without classes or captions, so it "
                "cannot be guided. Leave out --guidance."
            )
        return float((self.guidance or 1) if asked is None else asked)

    def network_denoiser(self) -> NetworkDenoiser:
        """The bare network. Gradients flow only from an input that asks for them."""
        half = self.precision != "float32"

        def evaluate(state: Tensor, time: Tensor, condition: Tensor | None) -> Tensor:
            dtype = PRECISIONS[self.precision] if half else None
            casting = torch.autocast(self.device.type, dtype, enabled=half)
            with torch.set_grad_enabled(state.requires_grad), casting:
                return self.network(state, time, condition)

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
