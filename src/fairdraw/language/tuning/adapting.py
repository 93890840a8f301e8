"""The adapter that tuning starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fairdraw.errors import UserError
from fairdraw.files.adapters import Adapter
from fairdraw.files.names import listing
from fairdraw.language.tuning.scorer import Scorer
from fairdraw.nets import lora


def new_adapter(
    scorer: Scorer, targets: Sequence[str] | None, rank: int, alpha: float, seed: int
) -> Adapter:
    """A target is a layer's name or its last parts. By default, all but the output layer."""
    shapes = {name: shape for name, shape in scorer.shapes.items() if len(shape) == 2}
    chosen = set() if targets else shapes.keys() - {scorer.head}
    for target in targets or ():
        if not (found := {name for name in shapes if f".{name}".endswith(f".{target}")}):
            kinds = listing(dict.fromkeys(name.rpartition(".")[2] for name in shapes))
            raise UserError(f"The model has no layer {target!r} to adapt. Choose from: {kinds}.")
        chosen |= found
    return Adapter(
        lora.new_factors({name: shapes[name] for name in chosen}, rank, seed), alpha, None
    )


def as_tuned(adapter: Adapter, scorer: Scorer, model: str, sample: Any) -> Adapter:
    """With the scorer's present factors, and all that peft and `merge` need to know."""
    trained = ((name, x) for name, x in scorer.module.named_parameters() if x.requires_grad)
    return replace(
        adapter,
        layers=lora.factors_among({name: x.numpy(force=True) for name, x in trained}),
        model=model,
        sample=sample,
        transposed=any(lora.is_transposed(scorer.module.get_submodule(x)) for x in adapter.layers),
    )
