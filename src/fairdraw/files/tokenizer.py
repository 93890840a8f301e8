"""A model's tokenizer and chat template, without the seconds that importing torch takes."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from fairdraw.errors import UserError
from fairdraw.files.hub import read_model_json

Messages = Sequence[Mapping[str, Any]]

# A lone surrogate, which no valid text holds.
_CUT = "\ud800"


class Tokenizer:
    """`named` maps such names as `eos_token` to their text. `template` is None without chat."""

    def __init__(self, folder: Path) -> None:
        self._backend = _load_backend(folder)
        self._backend.no_truncation()
        self._backend.no_padding()
        settings = read_model_json(str(folder), ["special_tokens_map.json"]) or {}
        settings |= read_model_json(str(folder), ["tokenizer_config.json"]) or {}
        self.named: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = settings.get("chat_template")
        if (path := folder / "chat_template.jinja").is_file():
            template = path.read_text(encoding="utf-8")
        elif isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        self.template: str | None = template

    def named_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.named[name]) if name in self.named else None

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def matches(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both. One may have a few more tokens at the end."""
        fewer, more = sorted((self._vocabulary, other._vocabulary), key=len)
        return len(fewer) >= 0.9 * len(more) and fewer.items() <= more.items()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _require_valid(text)
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self._backend.decode(tokens)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation, up to where the assistant's next turn begins.

        A message that spells out a special token stays text, and cannot end its own turn.
        """
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self.template:
            raise UserError("This model has no chat template. Give a plain prompt.")
        for message in messages:
            _require_valid(message["content"])
        guarded = [
            {**each, "content": self._specials.sub(_CUT, each["content"])} for each in messages
        ]
        try:
            rendered, _ = render_jinja_template(
                [guarded], chat_template=self.template, add_generation_prompt=True, **self.named
            )
        except TemplateError as error:
            raise UserError(
                f"The model's chat template refuses this conversation: {error}"
            ) from error
        return [token for part in rendered[0].split(_CUT) for token in self.encode(part, False)]

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        """Matches after the first character of any special token."""
        added = self._backend.get_added_tokens_decoder().values()
        texts = [token.content for token in added if token.special and len(token.content) > 1]
        places = [f"(?<={re.escape(text[0])})(?={re.escape(text[1:])})" for text in texts]
        return re.compile("|".join(places) or "(?!)")


def _require_valid(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise UserError("The text is not valid Unicode. Give it in UTF-8.")


def _load_backend(folder: Path) -> tokenizers.Tokenizer:
    try:
        if (path := folder / "tokenizer.json").is_file():
            return tokenizers.Tokenizer.from_file(str(path))
        from transformers import AutoTokenizer

        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # the tokenizers package raises nothing narrower
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot read the tokenizer in {folder} ({cause}). Fetch it again."
        ) from error
    # Where there are no files, transformers makes an empty tokenizer.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise UserError(f"{folder} has no tokenizer. Save the model's tokenizer there too.")
    return backend
