"""Networks that predict tokens: from some of them, or from their noisy embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.nets.products import with_fast_products
from fairdraw.nets.quantiser import Quantiser
from fairdraw.nets.transformer import MASK, Context, Transformer, TransformerConfig


class MaskedNetwork(Transformer):
    """Gives the logits of the masked positions, in order. It may hold its images' tokenizer."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocabulary + 1, config.width)
        self.quantiser: Quantiser | None = None

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        return self.logits(self.states(self.tokens(tokens + 1), context)[tokens == MASK])


class HubMaskedNetwork(nn.Module):
    """A masked language model of transformers, called as a `MaskedNetwork` is.

    Its tokenizer calls a mask `mask`, and puts the tokens `before` and `after` round a text.
    """

    reader = None

    def __init__(
        self, model: Mapping[str, Any], mask: int, before: list[int], after: list[int]
    ) -> None:
        from transformers import AutoConfig, AutoModelForMaskedLM

        super().__init__()
        config = AutoConfig.for_model(**model)
        self.model = with_fast_products(
            AutoModelForMaskedLM.from_config(config, dtype=torch.float32)
        )
        self._mask, self._before, self._after = mask, before, after

    def read(self, lengths: Tensor, condition: Tensor) -> Context:
        return Context(lengths, condition)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        before, after = (
            tokens.new_tensor(each).expand(len(tokens), -1) for each in (self._before, self._after)
        )
        tokens = torch.cat([before, tokens, after], 1)
        masked = tokens == MASK
        # The product with the vocabulary is a third of a pass, so only masked positions take it.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][masked]):
            return self.model(tokens.masked_fill(masked, self._mask)).logits.float()


class EmbeddingNetwork(Transformer):
    """Gives each position's logits, from y = embedding + σε and its last estimate of the embedding.

    The likelihood of y under each token is known, so the transformer learns only what the context
    adds to it (Gulrajani and Hashimoto, arXiv 2305.18619).
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.dimensions = 16 if config.vocabulary <= 256 else 32
        self.directions = nn.Embedding(config.vocabulary, self.dimensions)
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.entry = nn.Linear(2 * self.dimensions + 2, config.width)

    def embeddings(self) -> Tensor:
        """All of one length, so that training can neither shrink nor spread them to cheat."""
        return functional.normalize(self.directions.weight) * self.dimensions**0.5

    def forward(self, noisy: Tensor, sigmas: Tensor, earlier: Tensor, context: Context) -> Tensor:
        """`sigmas` is N×L×1: a position that is given has a very low level."""
        with torch.autocast(noisy.device.type, enabled=False):
            evidence = noisy @ self.embeddings().T / sigmas**2
            evidence = (evidence - evidence.amax(2, keepdim=True).detach()).clamp(min=-50)
        scale = (1 + sigmas**2).rsqrt()
        features = torch.cat([noisy * scale, earlier, 4 * scale, sigmas.log()], 2)
        inputs = self.entry(features) + evidence.softmax(2) @ self.tokens.weight
        return self.logits(self.states(inputs, context)) + evidence
