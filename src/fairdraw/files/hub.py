"""The files of a model that is a local folder or a name on the Hugging Face hub."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from fairdraw.errors import UserError

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def _local_folder(model: str) -> Path | None:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise UserError(f"{model} is a file. Give the model's folder.")
    return None


def lasting_name(model: str) -> str:
    """A name that means the same model from any working folder."""
    return str(folder.resolve()) if (folder := _local_folder(model)) else model


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise UserError(f"There is no folder {model}. Check the path.") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"{model} is not a folder here, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}). Check the name and the network; for a private or gated "
            "model, run `hf auth login`."
        ) from error


def find_model_file(model: str, names: Sequence[str]) -> Path | None:
    """The first of `names` that the model has. A file downloaded before needs no network."""
    if folder := _local_folder(model):
        return next((folder / name for name in names if (folder / name).is_file()), None)

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with _hub_errors(model):
        for name in names:
            if isinstance(cached := try_to_load_from_cache(model, name), str):
                return Path(cached)
        # One file type at a time, so that weights are not fetched in two formats.
        for _, group in groupby(names, key=lambda name: Path(name).suffix):
            alike = list(group)
            if path := find_model_file(snapshot_download(model, allow_patterns=alike), alike):
                return path
    return None


def weight_files(folder: Path) -> list[Path]:
    """A transformers checkpoint's weights, which may be several files, and may be missing."""
    for single in _WEIGHTS:
        if (folder / single).is_file():
            return [folder / single]
        if index := read_model_json(str(folder), [f"{single}.index.json"]):
            return [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]
    return []


def _is_whole(folder: Path) -> bool:
    weights = weight_files(folder)
    has_tokenizer = any((folder / name).is_file() for name in _VOCABULARIES)
    return has_tokenizer and bool(weights) and all(path.is_file() for path in weights)


def _downloaded(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def text_model_folder(model: str, weights: bool = True) -> Path:
    """Where a transformers checkpoint and its tokenizer lie. Only the first call downloads."""
    if folder := _local_folder(model):
        return folder

    from huggingface_hub import snapshot_download

    with _hub_errors(model):
        if (folder := _downloaded(model)) and (
            _is_whole(folder) if weights else (folder / "tokenizer.json").is_file()
        ):
            return folder
        # Weights come last, so that their presence vouches for the optional files.
        small = ["*.json", "*.jinja", "*.model", "vocab.txt", "merges.txt"]
        folder = Path(snapshot_download(model, allow_patterns=small, ignore_patterns="*/*"))
        for single in _WEIGHTS if weights else ():
            if (folder / "config.json").is_file() and not _is_whole(folder):
                snapshot_download(model, allow_patterns=[single, single.replace(".", "-*-of-*.")])
    return folder


def text_models_on_disk(beside: str) -> Iterator[tuple[str, Path]]:
    """Names and folders of the downloaded checkpoints, and of those next to the folder `beside`."""
    from huggingface_hub import constants, errors

    local = _local_folder(beside)
    siblings = sorted(local.resolve().parent.glob("*/config.json")) if local else []
    repositories = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    names = [path.name.removeprefix("models--").replace("--", "/") for path in repositories]
    for name in [*(str(config.parent) for config in siblings), *names]:
        with suppress(UserError, OSError, errors.HFValidationError):
            if (folder := _local_folder(name) or _downloaded(name)) and _is_whole(folder):
                yield name, folder


def read_model_json(model: str, names: Sequence[str]) -> dict[str, Any] | None:
    """The settings in the first of `names` that the model has."""
    if not (path := find_model_file(model, names)):
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Fetch the model again.") from error
