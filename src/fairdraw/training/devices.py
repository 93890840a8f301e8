"""Choosing where networks run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from subprocess import CalledProcessError

import torch

from fairdraw.errors import UserError

log = logging.getLogger(__name__)


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or the best one present."""
    best = torch.accelerator.current_accelerator(check_available=True)
    if name is None or name == "auto":
        return best or torch.device("cpu")
    present = ["cpu"]
    if best:
        present += [
            best.type,
            *(f"{best.type}:{i}" for i in range(torch.accelerator.device_count())),
        ]
    if name.lower() not in present:
        raise UserError(f"There is no device {name!r} here. Choose from: {', '.join(present)}.")
    return torch.device(name.lower())


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 numbers itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def has_triton(device: torch.device) -> bool:
    """Whether our GPU kernels run there. They need an NVIDIA card from Ampere on."""
    if not (device.type == "cuda" and torch.version.cuda and has_bfloat16(device)):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # compiles Triton's launcher
    except (ImportError, RuntimeError, OSError, AssertionError, CalledProcessError) as error:
        log.warning(
            "Running slower, as Triton does not start (%s). It needs a C compiler and Python's "
            "headers.", str(error).partition("\n")[0][:100],
        )  # fmt: skip
        return False
    return True


def mixed_precision(device: torch.device, cache: bool = True) -> torch.autocast:
    """A context for training in bfloat16, where that is fast."""
    return torch.autocast(device.type, torch.bfloat16, has_bfloat16(device), cache)


@contextmanager
def repeatable(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds dropout and makes cuDNN repeat itself. The caller gets its own state back."""
    gpus, usual = [device] if device.type == "cuda" else [], torch.backends.cudnn.deterministic
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        if device.type == "mps":
            torch.mps.manual_seed(seed)
        torch.backends.cudnn.deterministic = True
        try:
            yield
        finally:
            torch.backends.cudnn.deterministic = usual
