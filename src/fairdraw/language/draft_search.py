"""Finding a draft model among those already on disk."""

import math
from contextlib import suppress
from pathlib import Path

from fairdraw.errors import UserError
from fairdraw.files.hub import text_models_on_disk
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.files.weights import list_weights
from fairdraw.language.networks import read_config

# A draft's share of the target's parameters: the most that can pay, and about the best.
_LARGEST_SHARE, _BEST_SHARE = 0.4, 0.08


def _parameters(folder: Path) -> int:
    return sum(tensor.size for tensor in list_weights(folder).values())


def find_draft(target: str, folder: Path, tokenizer: Tokenizer) -> tuple[str, Path] | None:
    """The name and folder of the likeliest draft. Nothing is downloaded."""
    size, found = _parameters(folder), []
    for name, candidate in text_models_on_disk(target) if size else ():
        with suppress(UserError, OSError):
            read_config(name, candidate)
            share = _parameters(candidate) / size
            # Without this file, reading a stranger's tokenizer would take seconds.
            if not (0 < share <= _LARGEST_SHARE and (candidate / "tokenizer.json").is_file()):
                continue
            if (own := Tokenizer(candidate)).matches(tokenizer):
                unlike_in_tuning = bool(own.template) != bool(tokenizer.template)
                found.append(
                    (unlike_in_tuning, abs(math.log(share / _BEST_SHARE)), name, candidate)
                )
    return min(found)[2:] if found else None
