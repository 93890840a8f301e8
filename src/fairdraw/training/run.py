"""The run folder: one checkpoint that holds everything, and views of it for people."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path, remove_leftovers
from fairdraw.files.pictures import save_loss_curve
from fairdraw.files.tensors import TensorFormat
from fairdraw.training import team

RUN_FORMAT = TensorFormat("run", 2)


def part_of(state: Mapping[str, np.ndarray], part: str) -> dict[str, np.ndarray]:
    prefix = f"{part}/"
    return {name[len(prefix) :]: x for name, x in state.items() if name.startswith(prefix)}


def require_unchanged(given: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Options that are given with --resume must be those that the run began with."""
    for name, value in given.items():
        if value != stored.get(name):
            raise UserError(
                f"This run's {name.replace('_', ' ')} is {stored.get(name)}, not {value}. "
                "Leave the option out to resume, or start a new run."
            )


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

    def method(self) -> str | None:
        """None if there is no run."""
        return (RUN_FORMAT.describe(self.checkpoint) or {}).get("method") if self.exists() else None

    def is_inside(self, folder: Path) -> bool:
        return self.folder.resolve().is_relative_to(folder.resolve())

    @contextmanager
    def claimed(self, resume: bool, force: bool) -> Iterator[None]:
        """Be the folder's only trainer, if it may be used. A process that dies frees its claim."""
        if not team.current().leads:
            team.current().gather(None)
            yield
            return
        folder = self.folder
        if folder.is_file():
            raise UserError(f"{folder} is a file, and a run is a folder. Choose another --out.")
        if resume and not self.exists():
            raise UserError(
                f"There is no run to resume in {folder}. Check --out, or drop --resume."
            )
        if not (self.exists() or force) and any(folder.glob("[!.]*")):
            raise UserError(f"{folder} is not empty. Choose another --out, or pass --force.")
        is_new, lock = not folder.exists(), folder / ".lock"
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout as error:
            raise UserError(
                f"Another process is training in {folder}. Stop it, or choose another --out."
            ) from error
        try:
            with held:
                if self.exists() and not (resume or force):
                    raise UserError(
                        f"{folder} holds a run. Pass --resume to continue or --force to replace it."
                    )
                remove_leftovers(folder)
                team.current().gather(None)
                yield
        finally:
            if is_new and not self.exists():
                lock.unlink(missing_ok=True)
                with suppress(OSError):
                    folder.rmdir()

    def read(
        self, methods: Sequence[str], prefix: str | tuple[str, ...] = ""
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The description, if its method is one of these, and the state under `prefix`."""
        description, state = RUN_FORMAT.read(self.checkpoint, prefix)
        if description["method"] not in methods:
            raise UserError(
                f"{self.folder} holds a {description['method']} run, and this needs a {methods[0]} "
                "run. Check the path."
            )
        return description, state

    def preview_path(self, step: int) -> Path:
        return self.previews / f"step-{step:07}.png"

    def save(self, description: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> None:
        """Replace the checkpoint, and delete what belonged to the weights that it held."""
        step = len(state["losses"])
        RUN_FORMAT.write(self.checkpoint, {**description, "step": step}, state)
        later = (
            each
            for each in self.previews.glob("step-*")
            if each.stem > self.preview_path(step).stem
        )
        for stale in (*later, *self.calibrations.glob("*.safetensors")):
            stale.unlink()
        with atomic_path(self.folder / "plan.json") as staged:
            readable = {key: description[key] for key in ("method", "plan", "data", "network")}
            staged.write_text(json.dumps(readable, indent=2) + "\n")
        with atomic_path(self.folder / "loss.png") as staged:
            save_loss_curve(staged, state["losses"])
