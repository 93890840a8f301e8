"""The explorer's models, each loaded when it is first needed."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from fairdraw.errors import UserError
from fairdraw.files.hub import text_model_folder
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.language import TextModel, load_model
from fairdraw.watermark import Key, keygen

if TYPE_CHECKING:
    from fairdraw.diffusion import Model

LANGUAGE, _DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
DIFFUSION = "google/ddpm-cifar10-32"


@dataclass
class Models:
    language_name: str
    draft_name: str | None
    diffusion_name: str
    device: str | None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(text_model_folder(self.language_name, weights=False))

    @cached_property
    def language(self) -> TextModel:
        draft = self.draft_name or (_DRAFT if self.language_name == LANGUAGE else "auto")
        return load_model(self.language_name, draft=draft, device=self.device)

    @cached_property
    def key(self) -> Key:
        """A new one, which is never stored."""
        return keygen(self.language_name)

    @cached_property
    def diffusion(self) -> "Model":
        from fairdraw.diffusion import loading

        model = loading.as_model(loading.load_model(self.diffusion_name, device=self.device))
        if not model.makes_images:
            raise UserError(f"{model.name} makes no images. Start again with another --diffusion.")
        return model
