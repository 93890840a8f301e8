"""Choosing where networks run."""

import torch

from fairdraw.errors import UserError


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
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def mixed_precision(device: torch.device, cache: bool = True) -> torch.autocast:
    """A context for training in bfloat16, where that is fast."""
    return torch.autocast(device.type, torch.bfloat16, has_bfloat16(device), cache)
