"""From the options of `train` and its data to the description of a run on tokens."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import recipes
from fairdraw.diffusion.codecs import Pixels, describe_codec
from fairdraw.diffusion.discrete.examples import TokenData
from fairdraw.diffusion.discrete.model import MAX_LENGTH, TextTokens, TokenModel
from fairdraw.diffusion.planning import DEFAULT_MINUTES, loop_seconds
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset
from fairdraw.files.sequences import Corpus, Pairs
from fairdraw.files.symbols import describe_symbols, fit_symbols, usual_vocabulary
from fairdraw.nets.catalogue import build_network
from fairdraw.nets.cost import seconds_to_train
from fairdraw.nets.quantiser import QuantiserConfig
from fairdraw.nets.transformer import MASK, TransformerConfig
from fairdraw.training.devices import mixed_precision
from fairdraw.training.plan import Plan

WINDOW, _LONGEST_PAIR = 128, 256
# Widths and layers.
_SIZES = {"tiny": (64, 3), "small": (128, 4), "medium": (192, 6), "large": (384, 8)}
# A network that would see fewer tokens than this for each weight loses to a smaller one.
_TOKENS_PER_WEIGHT = 15
# Past so many passes over its data, a model mostly learns to copy it.
_USEFUL_EPOCHS, _FEWEST_STEPS = 100, 600
_TOKENIZER_SHARE, _MOST_TOKENIZER_STEPS = 0.25, 20_000
_IMAGE_GUIDANCE = 1.5


@dataclass(frozen=True)
class _Form:
    """What the data decides. Each of its `examples` has about `span` tokens, sources included."""

    codec: dict[str, Any]
    config: TransformerConfig
    examples: int
    span: float


def _of_corpus(data: Corpus, choices: Mapping[str, Any], init: TextTokens | None) -> _Form:
    vocabulary, start = choices.get("vocabulary", "characters"), data.text[:100_000]
    symbols = init.symbols if init else fit_symbols([data.text], vocabulary)
    length = init.length if init else choices.get("length", WINDOW)
    tokens = len(symbols.encode([start]).tokens) * len(data.text) // len(start)
    codec = {"symbols": describe_symbols(symbols), "length": length, "sources": None}
    return _Form(codec, TransformerConfig(len(symbols), [length], 0, 0), tokens // length, length)


def _of_pairs(data: Pairs, choices: Mapping[str, Any], init: TextTokens | None) -> _Form:
    sides, limit = (data.sources, data.targets), choices.get("length", _LONGEST_PAIR)
    if init and init.sources:
        both = [init.sources, init.symbols]
    else:
        both = [fit_symbols(x, choices.get("vocabulary") or usual_vocabulary(x)) for x in sides]
    lengths = np.array([own.encode(x).lengths for own, x in zip(both, sides, strict=True)])
    # With room for somewhat longer ones than training has.
    source, target = np.minimum(lengths.max(1) * 5 // 4, limit).tolist()
    config = TransformerConfig(len(both[1]), [target], 0, 0, 0, len(both[0]), source)
    sources, symbols = map(describe_symbols, both)
    codec = {"symbols": symbols, "length": target, "sources": sources}
    return _Form(codec, config, len(data.sources), lengths.clip(max=limit).sum(0).mean())


def _of_images(data: Dataset, choices: Mapping[str, Any], device: torch.device) -> _Form:
    shape = data.examples.shape[1:]
    usual = next((x for x in (2, 4, 8) if max(shape[1:]) <= 8 * x), 16)
    outer = Pixels(shape, downscale := choices.get("downscale", usual))
    grid = [side // downscale for side in outer.shape[1:]]
    if math.prod(grid) > MAX_LENGTH:
        raise UserError(
            f"An image has at most {MAX_LENGTH:,} tokens. Raise --downscale, or lower --size."
        )
    widths = recipes.SIZES["small" if device.type == "cpu" else "medium"].levels(
        downscale.bit_length()
    )
    levels = (8, 6, 5) if shape[0] * downscale**2 <= 16 else (8, 5, 5, 5)
    quantiser = {
        "kind": "quantiser",
        "config": asdict(QuantiserConfig(outer.shape, widths, levels)),
    }
    config = TransformerConfig(math.prod(levels), grid, 0, 0, len(data.class_names))
    codec = {"outer": describe_codec(outer), "quantiser": quantiser}
    return _Form(codec, config, len(data.examples), math.prod(grid))


def _form_of(
    data: TokenData, choices: Mapping[str, Any], init: TokenModel | None, device: torch.device
) -> _Form:
    if isinstance(data, Dataset):
        return _of_images(data, choices, device)
    options = choices, init.text if init else None
    return _of_corpus(data, *options) if isinstance(data, Corpus) else _of_pairs(data, *options)


def _describe_network(kind: str, config: TransformerConfig, size: str) -> dict[str, Any]:
    width, layers = _SIZES[size]
    layers -= bool(config.sources)  # the source gets as many again
    return {"kind": kind, "config": asdict(replace(config, width=width, layers=layers))}


def _batch_sizes(span: float, device: torch.device) -> tuple[int, int]:
    """Examples per step, and per pass."""
    tokens = 4096 if device.type == "cpu" else 32_768
    part = 2 ** round(math.log2(max(1, tokens / span)))
    return max(16, part), part


def _choose_size(form: _Form, device: torch.device, plan: Plan) -> str:
    """By timing on this device. A plan in steps consults no clock, so its seed fixes its result."""
    if plan.seconds is None:
        return "small" if device.type == "cpu" else "medium"
    rows = _batch_sizes(WINDOW, device)[1]
    tokens, lengths = (
        torch.full((rows, WINDOW), MASK, device=device),
        torch.full([rows], WINDOW, device=device),
    )
    plain, chosen = TransformerConfig(form.config.vocabulary, [WINDOW], 0, 0), "tiny"
    seen = (
        min(plan.batch_size * (plan.steps or math.inf), _USEFUL_EPOCHS * form.examples) * form.span
    )
    for name, (width, layers) in list(_SIZES.items())[1:]:
        needed = _TOKENS_PER_WEIGHT * 10 * layers * width**2 / (8 if name == "small" else 1)
        if seen >= needed:
            network = build_network(_describe_network("masked", plain, name)).to(device)
            with mixed_precision(device):
                seconds = seconds_to_train(network, tokens, network.read(lengths, lengths))
            seen = min(seen, plan.seconds * tokens.numel() / seconds)
        if seen < needed:
            break
        chosen = name
    return chosen


def _tokenizer_plan(form: _Form, plan: Plan, device: torch.device) -> Plan:
    batch, part = recipes.batch_sizes(
        Pixels(form.codec["quantiser"]["config"]["shape"]), device, True
    )
    steps = min(plan.steps or _MOST_TOKENIZER_STEPS, _MOST_TOKENIZER_STEPS)
    seconds = plan.seconds and _TOKENIZER_SHARE * plan.seconds
    return Plan(steps, seconds, batch, part, "muon", 0.005, 40, plan.seed)


def describe_run(
    data: TokenData,
    init: TokenModel | None,
    device: torch.device,
    given: Mapping[str, Any],
    minutes: float | None,
    steps: int | None,
) -> dict[str, Any]:
    choices: dict[str, Any] = {"seed": 0, **given}
    form = _form_of(data, choices, init, device)
    batch, part = _batch_sizes(form.span, device)
    batch = given.get("batch_size", max(4, batch // 4) if init else batch)
    if not (minutes or steps):
        minutes = DEFAULT_MINUTES
        steps = max(_FEWEST_STEPS, _USEFUL_EPOCHS * form.examples // batch)
    seconds = loop_seconds(minutes, choices["method"])
    plan = Plan(steps, seconds, batch, part, "muon", 0.02, 40, choices["seed"])
    if init:
        is_hub = init.description["network"]["kind"] == "transformers"
        plan = replace(plan, optimiser="adamw", learning_rate=1e-4 if is_hub else 5e-4)
        model = dict(init.description)
    else:
        size = choices["network"] = given.get("network") or _choose_size(form, device, plan)
        kind = "embedding" if choices["method"] == "embedding" else "masked"
        counts = recipes.count_classes(data) if isinstance(data, Dataset) else {}
        model = {
            "method": choices["method"],
            "network": _describe_network(kind, form.config, size),
            "codec": form.codec,
            "class_counts": counts,
            "guidance": _IMAGE_GUIDANCE if counts else None,
        }
        if isinstance(data, Dataset):
            model["tokenizer_plan"] = asdict(_tokenizer_plan(form, plan, device))
    plan = replace(plan, learning_rate=given.get("learning_rate", plan.learning_rate))
    return model | {
        "plan": asdict(plan),
        "minutes": minutes,
        "choices": choices | {"batch_size": plan.batch_size, "learning_rate": plan.learning_rate},
        "data": {"fingerprint": data.fingerprint()},
    }
