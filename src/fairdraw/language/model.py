"""A language model ready to generate: its network, tokenizer, defaults and drafts."""

import logging
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fairdraw.errors import UserError, require_choice
from fairdraw.files.adapters import Adapter, read_adapter
from fairdraw.files.hub import read_model_json, text_model_folder
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.language.costs import stored_cost
from fairdraw.language.draft_search import find_draft
from fairdraw.language.drafting import Drafts
from fairdraw.language.interface import LanguageModel
from fairdraw.language.laws import Sampling
from fairdraw.language.networks import load_network, read_config, resolve_device

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]

_DEFAULT_MAX_TOKENS = 1024
# Settings of a generation config that would change transformers' output and do not change ours.
_NOT_APPLIED = {
    "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "min_length": 0,
    "min_new_tokens": 0, "no_repeat_ngram_size": 0, "bad_words_ids": [], "suppress_tokens": [],
    "begin_suppress_tokens": [], "sequence_bias": [], "forced_eos_token_id": None,
}  # fmt: skip


@dataclass(frozen=True)
class TextModel:
    """`defaults` are options of `generate`. `draft` says in words where draft tokens come from."""

    name: str
    weights: str
    network: LanguageModel
    tokenizer: Tokenizer
    defaults: dict[str, Any]
    end_tokens: frozenset[int]
    drafts: Drafts
    draft: str
    adapter: Adapter | None = None


def load_model(
    model: Source,
    *,
    adapter: Source | None = None,
    draft: Source = "auto",
    lookup: bool = True,
    weights: str = "stored",
    device: str | None = None,
) -> TextModel:
    """Load a causal language model from a folder or the Hugging Face hub.

    Args:
        adapter: A LoRA adapter's folder or hub name, from `tune` or from peft.
        draft: "none", "lookup", or a smaller model with the same tokenizer. "auto" takes such a
            model if one is on disk, and downloads none. No draft changes the law of the text.
        lookup: Whether to draft by lookup in the text so far, beside any draft model.
        weights: "stored", or "int8", which is faster and does change the law.
        device: By default, the best present.
    """
    name, weights = os.fspath(model), weights.lower()
    require_choice("--weights", weights, ("stored", "int8"))
    device, folder = resolve_device(device), text_model_folder(name)
    config, tokenizer = read_config(name, folder), Tokenizer(folder)
    if update := None if adapter is None else read_adapter(adapter):
        update.require_made_for(name, folder)
    word = draft.lower() if isinstance(draft, str) else None
    if word == "lookup" and not lookup:
        raise UserError("--draft lookup and --no-lookup contradict each other. Choose one.")
    small = None
    if word == "auto":
        small = find_draft(name, folder, tokenizer)
    elif word not in ("none", "lookup"):
        small = _named_draft(os.fspath(draft), name, tokenizer)

    network = load_network(name, folder, device, weights, update)
    drafts, described = _load_drafts(
        network, small, lookup and word != "none", device, word == "auto"
    )
    if word == "auto":
        log.info("Draft: %s.", described)
    defaults, ends = _defaults(_generation_config(folder, config)), end_tokens(folder, tokenizer)
    return TextModel(
        name, weights, network, tokenizer, defaults, frozenset(ends), drafts, described, update
    )


def _generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    return read_model_json(str(folder), ["generation_config.json"]) or config


def end_tokens(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a text, the tokenizer's own first."""
    config = read_config(str(folder), folder)
    listed = _generation_config(folder, config).get("eos_token_id", config.get("eos_token_id"))
    return [*_as_list(tokenizer.named_id("eos_token")), *_as_list(listed)]


def as_model(model: TextModel | Source) -> TextModel:
    return model if isinstance(model, TextModel) else load_model(model)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _defaults(settings: dict[str, Any]) -> dict[str, Any]:
    if ignored := [
        key for key, off in _NOT_APPLIED.items() if settings.get(key) not in (None, off)
    ]:
        log.warning("The model's generation config sets %s, not applied here.", ", ".join(ignored))
    names = [field.name for field in fields(Sampling)]
    defaults = {name: settings[name] for name in names if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0
    return defaults | {
        "max_tokens": settings.get("max_new_tokens") or _DEFAULT_MAX_TOKENS,
        "stop": _as_list(settings.get("stop_strings")),
    }


def _named_draft(name: str, target: str, tokenizer: Tokenizer) -> tuple[str, Path]:
    read_config(name, folder := text_model_folder(name))
    if not Tokenizer(folder).matches(tokenizer):
        raise UserError(
            f"{name} has another tokenizer than {target}, so it cannot draft for it. Choose a "
            "smaller model of the same family, or --draft lookup."
        )
    return name, folder


def _load_drafts(
    target: LanguageModel, small: tuple[str, Path] | None, lookup: bool, device: str, auto: bool
) -> tuple[Drafts, str]:
    model, sources = None, ["lookup"] if lookup else []
    if not target.rewinds:
        if not auto and (small or lookup):
            raise UserError("This model's state cannot take tokens back. Pass --draft none.")
        return Drafts(), "none, as this model's state cannot take tokens back"
    if small:
        try:
            model = load_network(*small, device, "smallest")
            if not model.rewinds:
                raise UserError(f"{small[0]} cannot take tokens back, so it cannot draft.")
            sources.insert(0, small[0])
        except UserError as error:
            if not auto:
                raise
            log.warning("Passing over a draft model. %s", error)
            model = None
    if not sources:
        return Drafts(), "none"
    drafts = Drafts(lookup, model, stored_cost(target), stored_cost(model) if model else None)
    return drafts, " and ".join(sources)
