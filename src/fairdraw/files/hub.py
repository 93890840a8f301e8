"""The files of a model that is a local folder or a name on the Hugging Face hub."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from fairdraw.errors import UserError


def find_model_file(model: str, names: Sequence[str]) -> Path | None:
    """The first of `names` that the model has. A file downloaded before needs no network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return next((folder / name for name in names if (folder / name).is_file()), None)
    if folder.exists():
        raise UserError(f"{model} is a file. Give the model's folder.")

    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        for name in names:
            if isinstance(cached := try_to_load_from_cache(model, name), str):
                return Path(cached)
        # One file type at a time, so that weights are not fetched in two formats.
        for _, group in groupby(names, key=lambda name: Path(name).suffix):
            alike = list(group)
            if path := find_model_file(snapshot_download(model, allow_patterns=alike), alike):
                return path
    except errors.HFValidationError as error:
        raise UserError(f"There is no folder {model}. Check the path.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"{model} is not a folder here, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}). Check the name and the network; for a private or gated "
            "model, run `hf auth login`."
        ) from error
    return None


def read_model_json(model: str, names: Sequence[str]) -> dict[str, Any] | None:
    """The settings in the first of `names` that the model has."""
    if not (path := find_model_file(model, names)):
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Fetch the model again.") from error
