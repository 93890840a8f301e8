"""A model of tokens, and its codecs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion.codecs import Pixels, build_codec, in_parts
from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.files.symbols import Characters, Rows, Symbols, build_symbols
from fairdraw.nets.catalogue import build_network
from fairdraw.nets.quantiser import Quantiser
from fairdraw.training.run import part_of

TOKEN_METHODS = ("masked", "mask-predict", "embedding", "maskgit")
MAX_LENGTH = 1024
_STORED = ("method", "network", "codec", "class_counts", "guidance")


@dataclass(frozen=True)
class TextTokens:
    """Windows of `length` tokens; or with `sources`, targets of up to that length."""

    symbols: Symbols
    length: int
    sources: Symbols | None = None
    columns: ClassVar[Sequence[str]] = ()

    @property
    def data_shape(self) -> tuple[int]:
        return (self.length,)

    def encode_sources(self, texts: Sequence[str]) -> Rows:
        """A letter that training saw only in the other case is read as that."""
        assert self.sources
        known = self.sources.alphabet if isinstance(self.sources, Characters) else ""
        others = {letter.swapcase(): letter for letter in known}
        table = {ord(x): own for x, own in others.items() if len(x) == 1 and x not in known}
        return self.sources.encode([text.strip().translate(table) for text in texts])


@dataclass(frozen=True)
class ImageTokens:
    """Images in [−1, 1] as their tokenizer's grid of tokens, row by row."""

    quantiser: Quantiser
    outer: Pixels
    columns: ClassVar[Sequence[str]] = ()

    @property
    def data_shape(self) -> Sequence[int]:
        return self.outer.data_shape

    @property
    def length(self) -> int:
        return math.prod(self.quantiser.grid)

    def _parts(self, tensors: Tensor) -> Sequence[Tensor]:
        return in_parts(tensors.to(next(self.quantiser.parameters()).device), self.outer.shape)

    @torch.no_grad()
    def encode(self, images: np.ndarray) -> Tensor:
        return torch.cat(
            [*map(self.quantiser.encode, self._parts(self.outer.encode(images)))]
        ).cpu()

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> np.ndarray:
        return self.outer.decode(torch.cat([*map(self.quantiser.decode, self._parts(tokens))]))


@dataclass(eq=False)
class TokenModel(Conditioned):
    """A network of `nets.token_networks` with its codec. Other attributes are as for `Model`."""

    network: Any
    form: TextTokens | ImageTokens
    method: str
    class_counts: Mapping[str, int]
    guidance: float | None
    description: Mapping[str, Any]
    name: str = "MODEL"
    origin: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "float32"
    captions = None

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "TokenModel":
        """The untrained model that a run describes."""
        network, codec = build_network(description["network"]), description["codec"]
        form: TextTokens | ImageTokens
        if "outer" in codec:
            network.quantiser = build_network(codec["quantiser"]).requires_grad_(False)
            form = ImageTokens(network.quantiser, build_codec(codec["outer"], None))
        else:
            sources = codec["sources"] and build_symbols(codec["sources"])
            form = TextTokens(build_symbols(codec["symbols"]), codec["length"], sources)
        return cls(
            network,
            form,
            description["method"],
            description["class_counts"],
            description["guidance"],
            {key: description[key] for key in _STORED},
            origin={key: description[key] for key in ("data", "reading") if key in description},
        )

    @classmethod
    def from_run(
        cls, description: Mapping[str, Any], state: Mapping[str, np.ndarray]
    ) -> "TokenModel":
        """A run's averaged model."""
        with torch.random.fork_rng([]):
            model = cls.from_description(description)
        weights = part_of(state, "constants") | part_of(state, "average")
        for name, weight in model.network.eval().requires_grad_(False).named_parameters():
            weight.copy_(torch.tensor(weights[name]))
        return model

    @property
    def codec(self) -> TextTokens | ImageTokens:
        return self.form

    @property
    def text(self) -> TextTokens:
        assert isinstance(self.form, TextTokens)
        return self.form

    @property
    def images(self) -> ImageTokens:
        assert isinstance(self.form, ImageTokens)
        return self.form

    @property
    def kind(self) -> str:
        """What it makes: "text", "pairs" or "images"."""
        return "images" if self.makes_images else "pairs" if self.text.sources else "text"

    def rows_at_once(self, length: int) -> int:
        return max(1, (4096 if self.device.type == "cpu" else 65_536) // length)
