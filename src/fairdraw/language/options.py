"""From a user's prompt and options to a request."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from fairdraw.errors import UserError, require_between, require_choice
from fairdraw.files.tokenizer import Messages
from fairdraw.language.drafting import MAX_DRAFT_LENGTH
from fairdraw.language.laws import Sampling
from fairdraw.language.model import Source, TextModel
from fairdraw.language.request import Request, unmarked
from fairdraw.language.verification import RULES
from fairdraw.watermark.keys import Key, as_key
from fairdraw.watermark.tournament import Mark

Prompt = str | Messages

MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
# Longer texts are refused before they are tokenised.
_MOST_CHARACTERS_PER_TOKEN = 100


class Options(TypedDict, total=False):
    """The options of every generating function. None means the default.

    Attributes:
        temperature, top_k, top_p, min_p, repetition_penalty: By default as the model's generation
            config says, and else off. Temperature 0 is greedy, and top-k 0 is off.
        max_tokens: By default the model's, or 1,024. The context may end the text sooner.
        stop: Strings that end the text, and are left out of it.
        seed: By default a new one, which the result holds.
        raw: Continue the prompt as it is, even if the model has a chat template.
        system: A system message to put first.
        rule: "block" (the default) or "token": how drafts are verified.
        draft_length: Draft so many tokens a round, instead of as many as pay.
        probabilities: Report the model's probability of each token.
        key: A watermark key, or its file, to mark the text with.
    """

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    raw: bool
    system: str | None
    rule: str | None
    draft_length: int | None
    probabilities: bool
    key: Key | Source | None


@dataclass(frozen=True)
class Settings:
    """Options that have been checked, with a model's defaults filled in."""

    sampling: Sampling
    max_tokens: int
    stop: tuple[str, ...]
    seed: int
    raw: bool = False
    system: str | None = None
    rule: str = "block"
    draft_length: int | None = None
    probabilities: bool = False
    key: Key | None = None

    @classmethod
    def from_options(
        cls, options: Options, defaults: Mapping[str, Any] | None = None
    ) -> "Settings":
        chosen: dict[str, Any] = {"max_tokens": 1, "stop": (), "seed": secrets.randbelow(2**31)}
        chosen |= defaults or {}
        chosen |= {name: value for name, value in options.items() if value is not None}
        laws = {
            each.name: chosen.pop(each.name) for each in fields(Sampling) if each.name in chosen
        }
        chosen["stop"] = (stop,) if isinstance(stop := chosen["stop"], str) else tuple(stop)
        if "key" in chosen:
            chosen["key"] = as_key(chosen["key"])
        return cls(Sampling(**laws), **chosen)

    @classmethod
    def for_model(cls, model: TextModel, options: Options) -> "Settings":
        settings = cls.from_options(options, model.defaults)
        if settings.key:
            settings.key.require_for(model.name, model.tokenizer)
        return settings

    def __post_init__(self) -> None:
        require_between("--max-tokens", self.max_tokens, 1, 10**9)
        require_between("--seed", self.seed, 0, 2**63 - 1)
        require_between("--draft-length", self.draft_length, 0, MAX_DRAFT_LENGTH)
        require_choice("--rule", self.rule, RULES)
        if len(self.stop) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in self.stop):
            raise UserError(
                f"Give up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_LENGTH:,} characters."
            )
        if self.key:
            self.sampling.require_choice()
        if self.raw and self.system is not None:
            raise UserError("A system message needs the chat template. Leave out --raw.")

    def continues(self, model: TextModel, prompt: Prompt) -> bool:
        """Whether the output continues the prompt's text, and is not a reply to it."""
        plain = self.raw or not (model.tokenizer.template or self.system is not None)
        return plain and isinstance(prompt, str)

    def request(self, model: TextModel, prompt: Prompt) -> Request:
        tokens, network = self._encode(model, prompt), model.network
        if (room := network.context - len(tokens)) < 1:
            raise _too_long(f"{len(tokens):,} tokens", model)
        if max(tokens) >= network.vocabulary:
            raise UserError(f"The prompt holds a token that {model.name} has no weights for.")
        return Request(
            prompt=tokens,
            max_tokens=min(self.max_tokens, room),
            sampling=self.sampling,
            end_tokens=model.end_tokens,
            stop=self.stop,
            rule=self.rule,
            draft_length=self.draft_length,
            probabilities=self.probabilities,
            mark=Mark(self.key.scores, len(tokens)) if self.key else unmarked,
        )

    def _encode(self, model: TextModel, prompt: Prompt) -> list[int]:
        messages = _as_messages(prompt)
        length = sum(len(message["content"]) for message in messages)
        if length > _MOST_CHARACTERS_PER_TOKEN * model.network.context:
            raise _too_long(f"{length:,} characters", model)
        if isinstance(prompt, str) and self.continues(model, prompt):
            if tokens := model.tokenizer.encode(prompt):
                return tokens
            if (start := model.tokenizer.named_id("bos_token")) is not None:
                return [start]
        if not length:
            raise UserError("The prompt is empty. Give some text.")
        if self.raw:
            raise UserError("A conversation needs the chat template. Leave out --raw.")
        first = [] if self.system is None else [{"role": "system", "content": self.system}]
        return model.tokenizer.encode_chat([*first, *messages])


def _as_messages(prompt: object) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and all(
        isinstance(each, Mapping)
        and all(isinstance(each.get(key), str) for key in ("role", "content"))
        for each in prompt
    ):
        return prompt
    raise UserError("A prompt is a text, or a list of messages with a role and a text as content.")


def _too_long(size: str, model: TextModel) -> UserError:
    return UserError(
        f"The prompt has {size}, and {model.name} has a context of {model.network.context:,} "
        "tokens for the prompt and the output together. Shorten it."
    )
