"""Loading a model with transformers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from fairdraw.errors import UserError
from fairdraw.files.names import listing


def load_checked(kind: Any, folder: Path, dtype: torch.dtype | str, unused: str = "") -> Any:
    """The model as the transformers class `kind`, refused if any weight would be left random.

    The weights of its part `unused` may be.
    """
    try:
        module, report = kind.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except (ValueError, OSError, ImportError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise UserError(f"transformers cannot load {folder}: {cause}.") from error
    if missing := [name for name in report["missing_keys"] if name.partition(".")[0] != unused]:
        raise UserError(
            f"{folder} has no weights for {listing(sorted(missing), 3)}. Fetch it again."
        )
    return module
