"""LoRA adapters in PEFT's format, read and written without torch."""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path
from fairdraw.files.hub import find_model_file, read_model_json
from fairdraw.files.names import listing
from fairdraw.files.tensors import TensorFormat
from fairdraw.files.weights import HOLDERS, StoredTensor, as_float32, list_file, list_weights

log = logging.getLogger(__name__)

ADAPTER_FORMAT = TensorFormat("adapter", 1)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 1024

_NAME = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.weight")
# Settings that are implemented, or that leave a trained adapter's arithmetic alone. Any other that
# is switched on is refused, so that a variant newer than this list is not misread.
_PLAIN_SETTINGS = {
    "auto_mapping", "base_model_name_or_path", "corda_config", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "r", "revision",
    "runtime_config", "target_modules", "use_rslora",
}  # fmt: skip
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The other initialisations also change the base model.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_VARIANTS = {"use_dora": "DoRA", "alora_invocation_tokens": "aLoRA", "use_qalora": "QALoRA"}
_SAMPLE_SIZE = 64


class Factors(NamedTuple):
    """A layer's weight gains scale × `up` @ `down`. They are outputs × rank and rank × inputs."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]


@dataclass(frozen=True)
class Adapter:
    """Low-rank updates of a model's layers, by their names.

    Attributes:
        model: The folder or hub name of the model that it was made for.
        sample: A few of that model's weights, to tell it from others of its shape.
        transposed: Whether the layers store their weights as inputs × outputs, as Conv1D does.
        copies: Weights of the model that peft saved along with the updates.
    """

    layers: Mapping[str, Factors]
    alpha: float
    model: str | None
    sample: Mapping[str, list[float]] = field(default_factory=dict)
    transposed: bool = False
    task: str | None = "CAUSAL_LM"
    name: str = "The adapter"
    copies: Mapping[str, StoredTensor] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return len(next(iter(self.layers.values())).down)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.scale).encode())
        for name, (down, up) in sorted(self.layers.items()):
            digest.update(name.encode() + down.tobytes() + up.tobytes())
        return digest.hexdigest()

    def stacked(self, heights: Mapping[str, int]) -> Factors | None:
        """The scaled update of linear layers that read one input, with their outputs in a row.

        None if it adapts none of them.
        """
        if not (own := [self.layers[name] for name in heights if name in self.layers]):
            return None
        up, top, left = np.zeros((sum(heights.values()), len(own) * self.rank), np.float32), 0, 0
        for name, height in heights.items():
            if name in self.layers:
                up[top : top + height, left : left + self.rank] = self.scale * self.layers[name].up
                left += self.rank
            top += height
        return Factors(np.concatenate([factors.down for factors in own]), up)

    def require_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has the outputs and inputs of each layer that a model lets be adapted."""
        for name, (down, up) in self.layers.items():
            if name not in shapes:
                raise self._mismatch(f"it adapts {name}, which this one lacks")
            if (own := (len(up), *down.shape[1:])) != shapes[name]:
                there, here = (" × ".join(map(str, each)) for each in (own, shapes[name]))
                raise self._mismatch(f"{name} is {there} there, and {here} here")

    def require_made_for(self, model: str, folder: Path) -> None:
        """Shapes cannot tell a model from its tuned twin, and a name changes with a copy."""
        tensors = list_weights(folder)
        if self.sample and (found := sample_weights(folder)):
            ((name, ours),), (theirs,) = self.sample.items(), found.values()
            # Saving a model in another type rounds it by no more than this.
            if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=2**-7, atol=1e-7):
                raise self._mismatch(f"the weights of {name} differ in {model}")
        elif self.model and Path(self.model).name != Path(model).name:
            log.warning("%s was made for %s, and is applied to %s.", self.name, self.model, model)
        for name, copy in self.copies.items():
            alike = (each for each in tensors.values() if each.shape == copy.shape)
            if not any(np.array_equal(_floats(copy), _floats(each)) for each in alike):
                raise UserError(
                    f"{self.name} also replaces the weights of {name}, which plain LoRA does not. "
                    "Merge it with peft."
                )

    def _mismatch(self, cause: str) -> UserError:
        remedy = f"Use it with {self.model}." if self.model else "Use the model it was made for."
        return UserError(f"{self.name} is for another model: {cause}. {remedy}")

    def write(self, folder: Path) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": self.task,
            "base_model_name_or_path": self.model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": self.transposed,
            "target_modules": sorted(self.layers),
            "inference_mode": True,
        }
        arrays = {
            f"base_model.model.{name}.lora_{letter}.weight": factor
            for name, factors in self.layers.items()
            for letter, factor in zip("AB", factors, strict=True)
        }
        with atomic_path(folder / CONFIG) as staged:
            staged.write_text(json.dumps(config, indent=2) + "\n")
            ADAPTER_FORMAT.write(folder / WEIGHTS, {"sample": self.sample}, arrays)


def sample_weights(folder: Path) -> dict[str, list[float]]:
    """Some values of the last layer's last matrix, which any tuning of a model changes."""
    matrices = {
        name: tensor
        for name, tensor in list_weights(folder).items()
        if len(tensor.shape) == 2 and tensor.dtype in HOLDERS and re.search(r"\.\d+\.", name)
    }
    if not matrices:
        return {}
    name = max(matrices)
    return {name: as_float32(matrices[name].read(0, 1))[0, :_SAMPLE_SIZE].tolist()}


def read_adapter(source: str | os.PathLike[str]) -> Adapter:
    """From a folder or the hub. Anything but plain or rank-stabilised LoRA is refused."""
    name = os.fspath(source)
    if (config := read_model_json(name, [CONFIG])) is None:
        raise UserError(
            f"{name} has no {CONFIG}. Give the folder that `fairdraw tune` or peft wrote; if "
            "tuning was stopped early, finish it with --resume."
        )
    _require_plain(name, config)
    if not (path := find_model_file(name, [WEIGHTS])):
        raise UserError(f"{name} has no {WEIGHTS}. Save the adapter again as safetensors.")
    parts: dict[str, dict[str, StoredTensor]] = {"lora_A": {}, "lora_B": {}, "base_layer": {}}
    for key, tensor in list_file(path):
        if not (match := _NAME.fullmatch(key)) or tensor.dtype not in HOLDERS:
            kind = "LoRA on embeddings" if "lora_embedding" in key else f"the tensor {key}"
            raise _unsupported(name, kind)
        parts[match[2]][match[1]] = tensor
    downs, ups, rank, alpha = parts["lora_A"], parts["lora_B"], *_sizes(name, config)
    if not downs or downs.keys() != ups.keys():
        raise UserError(f"{path} does not hold both factors of each layer. Save it again.")
    if any(downs[key].shape[:1] + ups[key].shape[1:2] != (rank, rank) for key in downs):
        raise UserError(f"The weights in {path} do not have the rank {rank} that {CONFIG} says.")
    layers = {key: Factors(_floats(downs[key]), _floats(ups[key])) for key in downs}
    if not all(np.isfinite(factor).all() for factors in layers.values() for factor in factors):
        raise UserError(f"{path} holds weights that are not finite. Tune it again.")
    return Adapter(
        layers,
        alpha * math.sqrt(rank) if config.get("use_rslora") else alpha,
        config.get("base_model_name_or_path") or None,
        (ADAPTER_FORMAT.describe(path) or {}).get("sample", {}),
        name=name,
        copies=parts["base_layer"],
    )


def _floats(tensor: StoredTensor) -> NDArray[np.float32]:
    return as_float32(tensor.read())


def _sizes(name: str, config: Mapping[str, Any]) -> tuple[int, float]:
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"The {CONFIG} of {name} lacks a valid r or lora_alpha. Save it again.")
    return rank, alpha


def _require_plain(name: str, config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise _unsupported(name, f"the method {config.get('peft_type')}")
    others = [
        f"{_VARIANTS[key]} ({key})" if key in _VARIANTS else f"{key} = {value}"
        for key, value in config.items()
        if value and key not in _PLAIN_SETTINGS and value not in _PLAIN_VALUES.get(key, ())
    ]
    if others:
        raise _unsupported(name, listing(others))


def _unsupported(name: str, what: str) -> UserError:
    return UserError(f"{name} uses {what}, and only plain LoRA is implemented. Merge it with peft.")
