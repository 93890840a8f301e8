"""Adapters against peft: reading, writing, generating and merging."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from fairdraw.errors import UserError
from fairdraw.language import generate, generate_table, load_model, merge
from fairdraw.language.cpu.runtime import CpuLlama
from fairdraw.language.interface import Extension
from fairdraw.language.tuning import tune
from fairdraw.watermark import detect, keygen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = np.random.default_rng(0).integers(0, 280, 120).tolist()
TEXTS = [{"text": f"the quick brown fox {n}"} for n in range(8)]
TIED = {"tie_word_embeddings": True}


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def from_peft(folder, out, config=None, **options):
    torch.manual_seed(0)
    options = {"r": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = get_peft_model(stock(folder), config or LoraConfig(**options)).eval()
    model.save_pretrained(out)
    return model


@torch.no_grad()
def logits(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


def our_logits(folder, adapter, **options):
    network = load_model(folder, adapter=adapter, draft="none", device="cpu", **options).network
    return network.extend([Extension(network.open(120), TOKENS, 120)])[0]


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("llama", {}, {}),
        ("qwen2", {"dtype": "float16"}, {"r": 40, "use_rslora": True}),
        ("llama", {}, {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", TIED, {"target_modules": ["lm_head", "k_proj"]}),
        ("gpt2", {}, {}),
        ("gpt2", TIED, {"target_modules": ["lm_head", "c_proj"]}),
    ],
)
def test_pefts_adapters_give_its_logits_loaded_or_merged(
    text_checkpoint, tmp_path, kind, changes, options
):
    folder, adapter = text_checkpoint(kind, **changes), tmp_path / "adapter"
    wanted = logits(from_peft(folder, adapter, **options))
    assert np.abs(wanted - logits(stock(folder))).max() > 0.1
    np.testing.assert_allclose(our_logits(folder, adapter), wanted, atol=5e-4)
    merged = stock(merge(adapter, tmp_path / "merged").out)
    np.testing.assert_allclose(logits(merged), wanted, atol=5e-4)
    np.testing.assert_allclose(our_logits(tmp_path / "merged", None), wanted, atol=5e-4)
    assert torch.equal(*(each.get_input_embeddings().weight for each in (merged, stock(folder))))


@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", None), ("gpt2", None), ("llama", "lm_head")]
)
def test_peft_reads_our_adapters(text_checkpoint, tmp_path, kind, targets):
    folder = text_checkpoint(kind, **TIED)
    tune(folder, TEXTS, tmp_path, targets=targets, rank=3, alpha=5, learning_rate=0.02)
    theirs = logits(PeftModel.from_pretrained(stock(folder), tmp_path))
    assert np.abs(theirs - logits(stock(folder))).max() > 0.1
    np.testing.assert_allclose(our_logits(folder, tmp_path), theirs, atol=5e-4)


def test_an_update_too_small_for_bfloat16_is_kept(llama, tmp_path):
    update = logits(from_peft(llama, tmp_path / "adapter", lora_alpha=0.002)) - logits(stock(llama))

    def lost(found):
        return np.linalg.norm(found - logits(stock(llama)) - update) / np.linalg.norm(update)

    assert lost(our_logits(llama, tmp_path / "adapter")) < 0.05
    assert lost(logits(stock(merge(tmp_path / "adapter", tmp_path / "wide").out))) < 0.05
    narrow = merge(tmp_path / "adapter", tmp_path / "narrow", precision="bfloat16")
    assert lost(logits(stock(narrow.out))) > 0.5


def test_an_adapter_keeps_the_fast_path_the_draft_and_the_mark(llama, tmp_path):
    wanted = logits(from_peft(llama, tmp_path, lora_alpha=1))
    assert np.abs(our_logits(llama, tmp_path, weights="int8") - wanted).mean() < 0.05
    model = load_model(llama, adapter=tmp_path, draft=llama, device="cpu")
    assert isinstance(model.network, CpuLlama)
    options = {"temperature": 0, "max_tokens": 30, "raw": True}
    drafted, plain = (generate(model, "the", draft_length=n, **options) for n in (3, 0))
    assert 0 < drafted.accepted < drafted.drafted
    assert drafted.token_ids == plain.token_ids
    key = keygen(llama, context_width=1).renewed(bytes(32))
    marked = generate(model, "the", key=key, seed=0, max_tokens=200, draft_length=3)
    assert detect(marked.text, key).verdict == "marked"


def test_a_table_is_not_resumed_with_another_adapter(llama, tmp_path):
    from_peft(llama, tmp_path / "adapter")
    (table := tmp_path / "prompts.csv").write_text("prompt\nthe fox\n")
    options = {"out": tmp_path / "out.jsonl", "max_tokens": 2, "seed": 0}
    generate_table(load_model(llama, adapter=tmp_path / "adapter"), table, **options)
    with pytest.raises(UserError, match="another model"):
        generate_table(load_model(llama), table, resume=True, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["embed_tokens"]}, "LoRA on embeddings"),
        ({"config": IA3Config()}, "IA3"),
    ],
)
def test_a_variant_is_refused_by_name(llama, tmp_path, options, message):
    from_peft(llama, tmp_path, **options)
    with pytest.raises(UserError, match=message):
        load_model(llama, adapter=tmp_path)


def test_an_adapter_for_another_model_is_refused(llama, text_checkpoint, tmp_path):
    from_peft(llama, theirs := tmp_path / "theirs")
    ours = tune(llama, TEXTS, tmp_path / "ours").adapter
    for adapter, other, message in [
        (theirs, text_checkpoint(intermediate_size=96), "is 136 × 200 there, and 136 × 96 here"),
        (theirs, text_checkpoint(num_hidden_layers=1), r"adapts model\.layers\.1"),
        (theirs, text_checkpoint("gpt2"), "which this one lacks"),
        (ours, text_checkpoint(initializer_range=0.11), f"differ in .* Use it with {llama}"),
    ]:
        with pytest.raises(UserError, match=message):
            load_model(other, adapter=adapter)
        with pytest.raises(UserError, match=message):
            merge(adapter, tmp_path / "merged", model=other)
    assert not (tmp_path / "merged").exists()
    assert load_model(text_checkpoint(dtype="float32", shard="100KB"), adapter=ours).adapter


def test_a_damaged_adapter_is_named(llama, tmp_path):
    from_peft(llama, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"r": 4}))
    with pytest.raises(UserError, match="rank 4"):
        load_model(llama, adapter=tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        load_model(llama, adapter=tmp_path)
    with pytest.raises(UserError, match="is an adapter"):
        load_model(tmp_path)


def test_merging_replaces_only_a_model_and_only_when_told(llama, text_checkpoint, tmp_path):
    wanted = logits(from_peft(llama, adapter := tmp_path / "adapter"))
    out = shutil.copytree(text_checkpoint("gpt2", shard="100KB"), tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    for target, force, message in [(out, False, "--force"), (llama, True, "own model")]:
        with pytest.raises(UserError, match=message):
            merge(adapter, target, force=force)
    merge(adapter, out, force=True)
    np.testing.assert_allclose(logits(stock(out)), wanted, atol=5e-4)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"
