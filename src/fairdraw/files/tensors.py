"""Safetensors files of our own, each with a versioned JSON description in its header."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path


@dataclass(frozen=True)
class TensorFormat:
    """One kind of stored file, at the version that this release writes."""

    name: str
    version: int

    def write(
        self, path: Path, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> None:
        header = json.dumps({"format": self.name, "version": self.version, **description})
        ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        with atomic_path(path) as staged:
            staged.touch()
            usual_mode = staged.stat().st_mode  # safetensors would leave it private to its owner
            save_file(ordered, staged, {"fairdraw": header})
            staged.chmod(usual_mode)

    def read(
        self, path: Path, prefix: str | tuple[str, ...] = ""
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The description, and the arrays whose names start with `prefix`."""
        if (description := self.describe(path)) is None:
            raise UserError(f"{path} is not a fairdraw {self.name}. Check the path.")
        with safe_open(path, "numpy") as file:
            names = (name for name in file.offset_keys() if name.startswith(prefix))
            return description, {name: file.get_tensor(name) for name in names}

    def describe(self, path: Path) -> dict[str, Any] | None:
        """The description; None if the file is not of this kind."""
        try:
            with safe_open(path, "numpy") as file:
                description = json.loads((file.metadata() or {}).get("fairdraw", "{}"))
        except (SafetensorError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore or delete it.") from error
        if description.pop("format", None) != self.name:
            return None
        if (version := description.pop("version")) > self.version:
            raise UserError(f"{path} has the newer format version {version}. Upgrade fairdraw.")
        return description
