"""The bodies of requests. What cannot be honoured is refused, unless it asks for nothing."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from fairdraw.language import Options
from fairdraw.server.errors import Refusal

MAX_CHOICES = 16
# Clients send these values by default, and they describe what the server does anyway.
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "best_of": (1,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}
_EMPTY_IS_NEUTRAL = (
    "logit_bias", "logprobs", "tools", "functions", "store", "suffix", "tool_calls", "annotations",
    "include_obfuscation",
)  # fmt: skip
# A caller's own labels, which never bear on the text.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    def model_post_init(self, _: Any) -> None:
        for name, value in (self.model_extra or {}).items():
            # For completions, logprobs=0 asks for the chosen tokens' own.
            is_off = name in _EMPTY_IS_NEUTRAL and (value is False or value in ([], {}, ""))
            if not (value is None or is_off or name in _LABELS or value in _NEUTRAL.get(name, ())):
                message = f"This server cannot honour {name}. Leave it out."
                raise Refusal(400, message, "unsupported_parameter", name)


class _StreamOptions(_Body):
    include_usage: bool | None = None


class _Part(_Body):
    type: Literal["text"]
    text: str


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def plain(self) -> dict[str, str]:
        text = (
            self.content
            if isinstance(self.content, str)
            else "\n".join(x.text for x in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Generating(_Body):
    """`top_k`, `min_p` and `repetition_penalty` go beyond OpenAI's."""

    is_chat: ClassVar[bool]

    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> Options:
        options: Any = self.model_dump(include=set(Options.__annotations__))
        return options | {"seed": None if self.seed is None else self.seed % 2**63}


class Chat(Generating):
    is_chat = True

    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: int | None = None

    def prompts(self) -> list[Any]:
        return [[message.plain() for message in self.messages]]

    def options(self) -> Options:
        limits = [x for x in (self.max_tokens, self.max_completion_tokens) if x is not None]
        return super().options() | {"max_tokens": min(limits, default=None)}


class Completion(Generating):
    is_chat = False

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1024)]
    max_tokens: int | None = 16
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    def options(self) -> Options:
        return super().options() | {"raw": True}


class Detecting(_Body):
    text: str
    level: float = 0.01
