"""`merge`: an adapter and its model as one plain checkpoint."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from fairdraw.errors import UserError, require_choice
from fairdraw.files.adapters import CONFIG, read_adapter
from fairdraw.files.atomic import move_model, refuse_overwrite, staging_folder
from fairdraw.files.hub import text_model_folder, weight_files
from fairdraw.language.model import Source
from fairdraw.language.networks import read_config

_TYPES = ("float32", "bfloat16", "float16")
_TOKENIZER_FILES = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "vocab.*",
    "merges.txt", "*.model",
)  # fmt: skip


@dataclass(frozen=True)
class Merged:
    model: str
    layers: int
    precision: str
    out: Path


def merge(
    adapter: Source,
    out: Source,
    *,
    model: Source | None = None,
    precision: str = "float32",
    force: bool = False,
) -> Merged:
    """Write a model that needs no adapter, with its tokenizer.

    Args:
        model: By default, the one that the adapter names.
        precision: "float32"; or "bfloat16" or "float16", which round small updates away.
    """
    require_choice("--precision", precision, _TYPES)
    update, out = read_adapter(adapter), Path(out).expanduser()
    if not (name := os.fspath(model or update.model or "")):
        raise UserError(f"{adapter} does not name its model. Give that with --model.")
    if out.is_file() or (out / CONFIG).exists():
        raise UserError(f"{out} is a file or an adapter. Choose a new folder as --out.")
    refuse_overwrite(out, force)
    read_config(name, folder := text_model_folder(name))
    if out.resolve() == folder.resolve():
        raise UserError(f"{out} is the adapter's own model, which it needs. Choose another --out.")
    update.require_made_for(name, folder)

    import torch

    from fairdraw.language.stock.loading import load_module

    module = load_module(folder, torch.device("cpu"), update)
    if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
        module.config.tie_word_embeddings = False
    with staging_folder(out) as staging:
        module.to(getattr(torch, precision)).save_pretrained(staging)
        for path in (path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)):
            shutil.copyfile(path, staging / path.name)
        old = ("generation_config.json", "*.index.json", *_TOKENIZER_FILES)
        stale = [*(path for pattern in old for path in out.glob(pattern)), *weight_files(out)]
        move_model(staging, out, "config.json", stale)
    return Merged(name, len(update.layers), precision, out)
