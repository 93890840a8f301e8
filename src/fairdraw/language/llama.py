"""Which checkpoints the CPU fast path runs in full, and their shape."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairdraw.errors import UserError

FAMILY = ("llama", "mistral", "qwen2", "qwen3")


class UnsupportedError(Exception):
    """A checkpoint uses something that only transformers implements. The message names it."""


@dataclass(frozen=True)
class Llama:
    """A decoder of the Llama family.

    Attributes:
        windows: For each layer, how many positions a token attends to.
        frequencies: The rotary angles per position.
        biased: The names of the projections that have a bias.
    """

    vocabulary: int
    context: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[int, ...]
    frequencies: NDArray[np.float32]
    epsilon: float
    biased: tuple[str, ...]
    normed_heads: bool
    tied: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Llama":
        if (kind := config.get("model_type")) not in FAMILY:
            raise UnsupportedError(f"the architecture {kind}")
        for name, plain in (
            ("hidden_act", "silu"),
            ("quantization_config", None),
            ("is_causal", True),
            ("architectures", [f"{kind.title()}ForCausalLM"]),
        ):
            if config.get(name) not in (None, plain):
                raise UnsupportedError(f"its {name}")
        try:
            heads, context = config["num_attention_heads"], config["max_position_embeddings"]
            usual_size = 128 if kind == "qwen3" else config["hidden_size"] // heads
            head_size = config.get("head_dim") or usual_size
            return cls(
                vocabulary=config["vocab_size"],
                context=context,
                hidden=config["hidden_size"],
                inner=config["intermediate_size"],
                heads=heads,
                key_heads=config.get("num_key_value_heads") or heads,
                head_size=head_size,
                windows=tuple(window or context for window in _windows(kind, config)),
                frequencies=_frequencies(config, head_size),
                epsilon=float(config["rms_norm_eps"]),
                biased=_biased(kind, config),
                normed_heads=kind == "qwen3",
                tied=bool(config.get("tie_word_embeddings")),
            )
        except KeyError as error:
            raise UnsupportedError(f"a configuration without {error}") from error
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"The model's config.json has a wrong value ({error}).") from error

    def __post_init__(self) -> None:
        sizes = self.vocabulary, self.context, self.hidden, self.inner, self.heads, *self.windows
        if min(sizes) < 1 or self.heads % self.key_heads or self.head_size % 2:
            raise ValueError("its sizes do not fit together")

    def turns(self, positions: ArrayLike) -> NDArray[np.float32]:
        """For each position, the cosines and then the sines of its rotary angles."""
        angles = np.array(positions, np.float32)[:, None] * self.frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def _biased(kind: str, config: dict[str, Any]) -> tuple[str, ...]:
    if kind == "qwen2":
        return "q", "k", "v"
    attention = kind != "mistral" and config.get("attention_bias")
    mlp = kind == "llama" and config.get("mlp_bias")
    return ("q", "k", "v", "o") * bool(attention) + ("gate", "up", "down") * bool(mlp)


def _windows(kind: str, config: dict[str, Any]) -> list[int | None]:
    layers, window = config["num_hidden_layers"], config.get("sliding_window", 4096)
    if kind.startswith("qwen") and config.get("use_sliding_window"):
        if types := config.get("layer_types"):
            return [window if each == "sliding_attention" else None for each in types]
        return [window if i >= config["max_window_layers"] else None for i in range(layers)]
    if kind == "mistral" and config.get("layer_types"):
        raise UnsupportedError("its layer_types")
    return [window if kind == "mistral" else None] * layers


def _frequencies(config: dict[str, Any], size: int) -> NDArray[np.float32]:
    """Rounded to float32 as transformers' are: positions multiply any difference."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor") not in (
        None,
        1,
    ):
        raise UnsupportedError(f"its rotary embedding ({kind})")
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    plain = 1 / (rope.get("rope_theta", 10_000) ** exponents.astype(float)).astype(np.float32)
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / rope["factor"]
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - kept) * plain / rope["factor"] + kept * plain
