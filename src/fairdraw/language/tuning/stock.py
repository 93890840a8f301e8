"""Scoring with transformers' own modules: any architecture, on any device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from fairdraw.language.tuning.scorer import KEPT_SHARE, LOGITS_AT_ONCE, Scorer
from fairdraw.language.tuning.trees import Answer, Tree
from fairdraw.nets.lora import adaptable
from fairdraw.nets.pretrained import load_checked

log = logging.getLogger(__name__)

# Past these lengths a model may attend or rotate in ways that a tree's mask would override.
_LIMITS = ("sliding_window", "window_size", "attention_chunk_size")
_ROTARY_LIMIT = "original_max_position_embeddings"
# About how many numbers a layer keeps for each token, in units of the model's width.
_KEPT_WIDTHS = 40


class StockScorer(Scorer):
    module: Any

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.module = load_checked(AutoModelForCausalLM, folder, dtype).to(device).eval()
        self._device, self._dtype = device, dtype
        self.shapes = adaptable(self.module)
        head = self.module.get_output_embeddings()
        self.head = next((name for name, x in self.module.named_modules() if x is head), "")
        self.pass_rows, self._logits_at_once = 512, LOGITS_AT_ONCE
        # All layers are computed again or none, so that is put off longer.
        self.room = 10 * KEPT_SHARE * sum(each.nbytes for each in self.module.parameters())
        if device.type == "cuda":  # where a pass costs mostly Python's time, whatever its size
            free = torch.cuda.mem_get_info(device)[0]
            self.pass_rows, self.room = 4096 if free > 2**34 else 2048, free / 2
            self._logits_at_once = min(16 * LOGITS_AT_ONCE, free // 256)
        self._config = config = self.module.config.get_text_config()
        limits = [getattr(config, name, None) for name in _LIMITS]
        limits.append((getattr(config, "rope_parameters", None) or {}).get(_ROTARY_LIMIT))
        self._longest_shared = min(filter(None, limits), default=np.inf)
        self._plain_head = self._has_plain_head()
        if not self._follows_trees():
            log.info("This architecture cannot share prompts, so each answer runs on its own.")
            self._longest_shared = 0

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off: DPO compares scores with the reference's."""
        return self

    def forward(self, answers: Sequence[Answer]) -> Tensor:
        score = super().forward
        if max(answer.length for answer in answers) <= self._longest_shared:
            return score(answers)
        return torch.cat([score([answer]) for answer in answers])

    def predict(self, tree: Tree) -> Tensor:
        sources, targets = self._tensor(tree.sources), self._tensor(tree.targets)
        with self._bounding_memory(len(tree.tokens)):
            if not self._plain_head:
                return _scores(self._run(self.module, tree).logits[0, sources], targets)
            states = self._run(self.module.base_model, tree)[0][0, sources]
        rows = max(64, self._logits_at_once // self._config.vocab_size)
        chunks = zip(states.split(rows), targets.split(rows), strict=True)
        return torch.cat([checkpoint(self._head, *each, use_reentrant=False) for each in chunks])

    def _head(self, states: Tensor, targets: Tensor) -> Tensor:
        with self._autocast():
            return _scores(self.module.get_output_embeddings()(states), targets)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _autocast(self) -> torch.autocast:
        narrow = self._dtype != torch.float32
        return torch.autocast(self._device.type, torch.bfloat16, enabled=narrow)

    def _run(self, network: Callable[..., Any], tree: Tree) -> Any:
        inputs = {"input_ids": self._tensor(tree.tokens)[None]}
        if tree.positions[-1] + 1 < len(tree.tokens):  # it has branches
            hidden = ~self._tensor(tree.visible())[None, None]
            inputs["attention_mask"] = hidden.to(self._dtype) * torch.finfo(self._dtype).min
            inputs["position_ids"] = self._tensor(tree.positions)[None]
        with self._autocast():
            return network(**inputs, use_cache=False)

    @torch.no_grad()
    def _has_plain_head(self) -> bool:
        """Some architectures scale or cap their logits, in code that cannot be called apart."""
        tree = Tree.of([Answer.of([3, 4, 5], 1)])
        with suppress(RuntimeError, TypeError), self._autocast():
            logits = self.module.get_output_embeddings()(self._run(self.module.base_model, tree)[0])
            return torch.equal(logits.float(), self._run(self.module, tree).logits.float())
        return False

    @torch.no_grad()
    def _follows_trees(self) -> bool:
        """Whether an answer's score ignores the tokens of another branch, and their number."""

        def last(*other: int) -> Tensor:
            return self.predict(Tree.of([Answer.of([3, *other], 1), Answer.of([3, 9, 8], 2)]))[-1]

        # ALiBi refuses such a mask or, like a recurrent state, goes by a token's place in the pass.
        with suppress(RuntimeError, TypeError, ValueError, IndexError):
            kind = self._config.model_type
            by_place = getattr(self._config, "alibi", False) or kind in ("bloom", "mpt")
            alone, shared = last(9, 8), last(*[4] * 12)
            near = torch.allclose(alone, shared, atol=1e-3 if self._dtype == torch.float32 else 0.3)
            return near and not by_place and torch.equal(shared, last(*[5] * 12))
        return False

    @contextmanager
    def _bounding_memory(self, rows: int) -> Iterator[None]:
        layers = [x for x in self.module.modules() if isinstance(x, GradientCheckpointingLayer)]
        width = _KEPT_WIDTHS * getattr(self._config, "hidden_size", 0) * self._dtype.itemsize
        layers = layers if rows * len(layers) * width > self.room else []
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward


def _scores(logits: Tensor, targets: Tensor) -> Tensor:
    return -functional.cross_entropy(logits.float(), targets, reduction="none")
