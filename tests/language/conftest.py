import json

import numpy as np
import pytest

from fairdraw.language.interface import Cache, LanguageModel

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


class TableModel(LanguageModel):
    """`law(history)` gives the next token's probabilities."""

    context, signature = 10**6, "table"

    def __init__(self, law, vocabulary):
        self.law, self.vocabulary, self.passes = law, vocabulary, 0

    def open(self, capacity):
        return Cache(capacity, [])

    def _run_pass(self, parts):
        self.passes += 1
        laws = []
        for part in parts:
            history = part.cache.state
            history[part.cache.length :] = part.tokens
            ends = range(len(history) - part.outputs + 1, len(history) + 1)
            laws += [self.law(tuple(history[:end])) for end in ends]
        with np.errstate(divide="ignore"):
            return np.log(np.reshape(laws, (-1, self.vocabulary)))


class Script:
    """Stands in for a random generator: follows given choices, then takes each first option."""

    def __init__(self, choices):
        self.choices, self.used, self.chance, self.untried = list(choices), 0, 1.0, []

    def choice(self, size, p):
        if self.used == len(self.choices):
            first, *others = np.flatnonzero(p).tolist()
            self.untried += [[*self.choices, other] for other in others]
            self.choices.append(first)
        self.used += 1
        self.chance *= p[self.choices[self.used - 1]]
        return self.choices[self.used - 1]

    def binomial(self, trials, chance):
        assert trials == 1
        assert 0 <= chance <= 1
        return self.choice(2, [1 - chance, chance])


@pytest.fixture(scope="session")
def exact_law():
    """The law of `run(rng)`, by following every branch of its random choices."""

    def enumerate_outcomes(run):
        law, pending = {}, [[]]
        while pending:
            outcome = run(script := Script(pending.pop()))
            law[outcome] = law.get(outcome, 0) + script.chance
            pending += script.untried
        return law

    return enumerate_outcomes


@pytest.fixture(scope="session")
def table_model():
    return TableModel


def save_tokenizer(folder, text, template):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "bos_token": "<|start|>", "chat_template": template}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    """Saves a small random model with a byte-level tokenizer, and gives its folder."""

    def save(
        kind="llama",
        folder=None,
        dtype="bfloat16",
        text="the quick brown fox jumps over the lazy dog and then rests",
        template=TEMPLATE,
        shard="1GB",
        **changes,
    ):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        options = {
            "vocab_size": 280,
            "hidden_size": 136,
            "intermediate_size": 200,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 512,
            "initializer_range": 0.1,
            "bos_token_id": 1,
            "eos_token_id": 0,
            "pad_token_id": 0,
        }
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options | changes))
        with torch.no_grad():  # or gains would all be 1, and biases 0
            for name, vector in model.named_parameters():
                if vector.ndim == 1 or "embed" in name:
                    vector += 0.2 * torch.randn_like(vector)
        folder = folder or tmp_path_factory.mktemp("alone") / kind
        model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
        save_tokenizer(folder, text, template)
        return folder

    return save


@pytest.fixture(scope="session")
def llama(text_checkpoint):
    return text_checkpoint()


@pytest.fixture(scope="session", autouse=True)
def empty_hub(tmp_path_factory):
    """So that `--draft auto` does not look through the developer's own models."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("hub"))
        patch.setattr(constants, "HF_HUB_CACHE", folder)
        patch.setenv("HF_HUB_CACHE", folder)
        yield
