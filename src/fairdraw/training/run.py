"""The run folder: one checkpoint that holds everything, and views of it for people."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path, remove_leftovers
from fairdraw.files.pictures import save_loss_curve
from fairdraw.files.tensors import TensorFormat

RUN_FORMAT = TensorFormat("run", 1)


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def previews(self) -> Path:
        return self.folder / "previews"

    @property
    def calibrations(self) -> Path:
        return self.folder / "calibrations"

    def exists(self) -> bool:
        return self.checkpoint.is_file()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only trainer. The system frees the lock if the process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise UserError(
                f"Another process is training in {self.folder}. Stop it, or choose another --out."
            ) from error
        with held:
            remove_leftovers(self.folder)
            yield

    def read(self, prefix: str | None = "") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The run's description, and the part of the trainer's state under `prefix`."""
        return RUN_FORMAT.read(self.checkpoint, prefix)

    def save(self, description: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> None:
        RUN_FORMAT.write(self.checkpoint, description, state)
        with atomic_path(self.folder / "plan.json") as staged:
            readable = {key: description[key] for key in ("method", "plan", "data", "network")}
            staged.write_text(json.dumps(readable, indent=2) + "\n")
        with atomic_path(self.folder / "loss.png") as staged:
            save_loss_curve(staged, state["losses"])

    def drop_derived(self) -> None:
        """Delete what an earlier run here made from its weights."""
        for folder in (self.previews, self.calibrations):
            shutil.rmtree(folder, ignore_errors=True)
