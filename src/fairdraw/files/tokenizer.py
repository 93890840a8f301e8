"""A model's tokenizer and chat template, without the seconds that importing torch takes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from fairdraw.errors import UserError
from fairdraw.files.hub import read_model_json

Messages = Sequence[Mapping[str, Any]]

# A lone surrogate, which no valid text holds.
_CUT = "\ud800"
_SECTION = 100_000


class Vocabulary:
    """Text to tokens and back."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self.size: int = backend.get_vocab_size()
        backend.no_truncation()
        backend.no_padding()

    @staticmethod
    def from_json(text: str, specials_as_text: bool = False) -> "Vocabulary":
        backend = tokenizers.Tokenizer.from_str(text)
        backend.encode_special_tokens = specials_as_text
        return Vocabulary(backend)

    def special_ids(self) -> list[int]:
        return [i for i, token in self._backend.get_added_tokens_decoder().items() if token.special]

    def to_json(self) -> str:
        return self._backend.to_str()

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def matches(self, other: "Vocabulary") -> bool:
        """Whether ids mean the same to both. One may have a few more tokens at the end."""
        fewer, more = sorted((self._ids, other._ids), key=len)
        return len(fewer) >= 0.9 * len(more) and fewer.items() <= more.items()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _require_valid(text)
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int], specials: bool = False) -> str:
        return self._backend.decode(tokens, skip_special_tokens=not specials)

    def encode_plain(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        """Many texts' tokens, with none added, on all cores."""
        cut = [_sections(text) for text in texts]
        ids = self._encode_sections(self._backend.encode_batch_fast, [*chain(*cut)])
        found = (np.array(each.ids, np.uint32) for each in ids)
        return [np.concatenate([*islice(found, len(sections))]) for sections in cut]

    def spans(self, text: str) -> NDArray[np.int64]:
        """The first and the end character of each token of `encode_plain`."""
        sections = _sections(text)
        starts = accumulate(map(len, sections), initial=0)
        pairs = zip(
            self._encode_sections(self._backend.encode_batch, sections), starts, strict=False
        )
        return np.concatenate(
            [np.array(each.offsets, np.int64).reshape(-1, 2) + at for each, at in pairs]
        )

    @staticmethod
    def _encode_sections(encode: Callable[..., Any], sections: list[str]) -> Iterator[Any]:
        batch, size = [], 0
        for section in sections:
            _require_valid(section)
            batch.append(section)
            if (size := size + len(section)) > 4 * _SECTION:
                yield from encode(batch, add_special_tokens=False)
                batch, size = [], 0
        yield from encode(batch, add_special_tokens=False)


class Tokenizer(Vocabulary):
    """`named` maps such names as `eos_token` to their text. `template` is None without chat."""

    def __init__(self, folder: Path) -> None:
        super().__init__(_load_backend(folder))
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

    def encode_chat(self, messages: Messages, awaiting_reply: bool = True) -> list[int]:
        """The conversation; if `awaiting_reply`, up to where the assistant's next turn begins.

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
                [guarded],
                chat_template=self.template,
                add_generation_prompt=awaiting_reply,
                **self.named,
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


def _sections(text: str) -> list[str]:
    """A long text in parts, cut at a space if there is one. Tokenising takes much memory."""
    sections, start = [], 0
    while len(text) - start > _SECTION:
        end = start + _SECTION
        end = space if (space := text.rfind(" ", end - 1000, end)) > 0 else end
        sections.append(text[start:end])
        start = end
    return [*sections, text[start:]]


def _require_valid(text: str) -> None:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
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
