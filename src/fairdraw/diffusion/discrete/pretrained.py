"""A masked language model of the Hugging Face hub, as a model of tokens."""

import json

from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.errors import UserError, require_between
from fairdraw.files.hub import text_model_folder
from fairdraw.files.symbols import Subwords, describe_symbols
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.nets.pretrained import load_checked

# RoBERTa's positions start at 2.
_SPARE_POSITIONS = 2


def load_masked_model(name: str, length: int) -> TokenModel:
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    folder = text_model_folder(name)
    module, tokenizer = load_checked(AutoModelForMaskedLM, folder, "float32"), Tokenizer(folder)
    # Older checkpoints leave the names of their special tokens to their class.
    mask = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).mask_token_id
    if mask is None or module.config.is_encoder_decoder:
        raise UserError(f"{name} is not a masked language model. Name one such as BERT.")
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", False)
    start = framed.index(bare[0])
    before, after = framed[:start], framed[start + len(bare) :]
    room = module.config.max_position_embeddings - len(before + after) - _SPARE_POSITIONS
    require_between("--length", length, 2, room)
    unwritten = [*tokenizer.special_ids(), *range(tokenizer.size, module.config.vocab_size)]
    symbols = describe_symbols(Subwords(tokenizer.to_json(), unwritten, lossless=False))
    settings = json.loads(module.config.to_json_string())
    config = {"model": settings, "mask": mask, "before": before, "after": after}
    model = TokenModel.from_description(
        {
            "method": "masked",
            "network": {"kind": "transformers", "config": config},
            "codec": {"symbols": symbols, "length": length, "sources": None},
            "class_counts": {},
            "guidance": None,
        }
    )
    model.network.model.load_state_dict(module.state_dict())
    model.network.requires_grad_(False)
    model.name = name
    return model
