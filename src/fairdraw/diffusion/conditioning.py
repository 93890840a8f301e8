"""What all models share: their classes or captions, and the form of their data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fairdraw.diffusion.captions import Captions
from fairdraw.diffusion.randomness import Draws
from fairdraw.errors import UserError, require_between
from fairdraw.files.datasets import Dataset
from fairdraw.files.names import listing
from fairdraw.files.scratch import spool

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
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


class Shaped(Protocol):
    @property
    def data_shape(self) -> Sequence[int]: ...

    @property
    def columns(self) -> Sequence[str]: ...


class Conditioned:
    """`Model` describes the attributes."""

    network: nn.Module
    method: str
    class_counts: Mapping[str, int]
    guidance: float | None
    captions: Captions | None
    name: str
    origin: Mapping[str, Any]
    precision: str

    @property
    def codec(self) -> Shaped:
        raise NotImplementedError

    @property
    def makes_images(self) -> bool:
        return len(self.codec.data_shape) == 3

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

    def casting(self) -> torch.autocast:
        """A context in which the network runs at the model's precision."""
        half = self.precision != "float32"
        return torch.autocast(self.device.type, PRECISIONS[self.precision] if half else None, half)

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

    def conditions_for(self, draws: Draws, asked: Request | None) -> Request | None:
        """Of these samples: those `asked` in turn, or else drawn from the repertoire."""
        if asked:
            return asked.take([index % len(asked.names) for index in draws.indices])
        usual = self.repertoire()
        return usual[0].take(draws.classes(usual[1]).tolist()) if usual else None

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
