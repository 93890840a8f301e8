import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fairdraw.errors import UserError
from fairdraw.language import costs, generate, generate_many, load_model, stream

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def small(text_checkpoint):
    return text_checkpoint(vocab_size=320, **SMALL)


@pytest.fixture(scope="module")
def model(llama):
    """Its draft is itself in int8, which is mostly accepted."""
    return load_model(llama, draft=llama)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("prompt", ["t", "the fox, the fox, the fox,"])
def test_greedy_text_is_that_of_transformers_with_any_draft(text_checkpoint, small, kind, prompt):
    folder = text_checkpoint(kind)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = torch.tensor([tokenizer.encode(prompt)])
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    wanted = stock.generate(inputs, do_sample=False, max_new_tokens=40)[0, inputs.shape[1] :]
    for draft, length in [("none", None), ("lookup", 4), (small, 3), (folder, 5), (folder, None)]:
        loaded = load_model(folder, draft=draft)
        result = generate(
            loaded, prompt, raw=True, temperature=0, max_tokens=40, draft_length=length
        )
        assert result.token_ids == wanted.tolist()
        assert result.text == tokenizer.decode(wanted, skip_special_tokens=True).rstrip("\ufffd")


def test_probabilities_are_the_models_own(llama, model):
    options = {"temperature": 0.5, "top_k": 5, "max_tokens": 20, "draft_length": 3, "seed": 0}
    result = generate(model, "the dog", raw=True, probabilities=True, **options)
    tokens = torch.tensor(model.tokenizer.encode("the dog") + result.token_ids)
    stock = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    laws = stock(tokens[None, :-1]).logits[0].softmax(-1)
    wanted = laws.gather(1, tokens[1:, None])[-len(result.token_ids) :, 0]
    assert result.probabilities == pytest.approx(wanted.tolist(), rel=1e-3)
    assert 0 < result.accepted <= result.drafted
    assert result.tokens_per_pass > 2


def test_a_seed_fixes_the_text_and_no_clock_is_asked_again(llama, model, monkeypatch):
    first = generate(model, "hello", max_tokens=60)
    monkeypatch.setattr(costs, "_measure", None)
    pieces = list(stream(load_model(llama, draft=llama), "hello", max_tokens=60, seed=first.seed))
    assert pieces[-1].result.token_ids == first.token_ids
    assert "".join(piece.text for piece in pieces) == first.text
    texts = {generate(model, "hello", max_tokens=9, seed=seed).text for seed in range(3)}
    assert len(texts) == 3


@pytest.mark.parametrize("length", [0, 3])
def test_batching_changes_no_text_at_a_fixed_draft_length(model, length):
    prompts = ["same", "same", *("word " * count for count in range(1, 30, 4))]

    def texts(size):
        results = generate_many(
            model, prompts, batch_size=size, max_tokens=25, seed=1, draft_length=length
        )
        return {result.row: (result.prompt, result.token_ids) for result in results}

    assert (alone := texts(1)) == texts(4)
    assert [alone[row][0] for row in range(len(prompts))] == prompts
    assert alone[0] != alone[1]


def test_threads_can_share_a_model(model):
    def run(seed):
        return generate(model, "hello", max_tokens=40, seed=seed).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(map(run, range(8)))


def test_defaults_come_from_the_generation_config(text_checkpoint, model, caplog):
    folder = text_checkpoint()
    settings = {"do_sample": True, "temperature": 0.4, "top_k": 7, "repetition_penalty": 1.2}
    extra = {"max_new_tokens": 12, "eos_token_id": [0, 5], "no_repeat_ngram_size": 3}
    (folder / "generation_config.json").write_text(json.dumps(settings | extra))
    own = load_model(folder, draft="none")
    assert "no_repeat_ngram_size" in caplog.text
    assert own.end_tokens == {0, 5}
    explicit = {"temperature": 0.4, "top_k": 7, "repetition_penalty": 1.2, "max_tokens": 12}
    wanted = generate(model, "hi", seed=3, draft_length=0, **explicit).token_ids
    assert generate(own, "hi", seed=3).token_ids == wanted
    assert generate(own, "hi", seed=3, top_k=0, temperature=2).token_ids != wanted
    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": False}))
    assert load_model(folder, draft="none").defaults["temperature"] == 0


def test_auto_takes_a_smaller_model_on_disk_with_the_same_tokenizer(
    text_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    target = text_checkpoint(folder=tmp_path / "models" / "target")
    text_checkpoint(folder=tmp_path / "models" / "twin")
    other = text_checkpoint(
        folder=tmp_path / "models" / "other", text="lorem ipsum dolor sit amet", **SMALL
    )
    assert load_model(target).draft == "lookup"
    with pytest.raises(UserError, match="another tokenizer"):
        load_model(target, draft=other)

    repository = tmp_path / "hub" / "models--someone--small"
    snapshot = text_checkpoint(folder=repository / "snapshots" / "abc", **SMALL)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert load_model(target).draft == "someone/small and lookup"
    assert load_model(target, draft="someone/small", lookup=False).draft == "someone/small"
    (snapshot / "model.safetensors").unlink()
    assert load_model(target).draft == "lookup"


def test_the_context_bounds_the_prompt_and_the_output(text_checkpoint):
    folder = text_checkpoint(max_position_embeddings=40, eos_token_id=None)
    model = load_model(folder, draft=text_checkpoint(max_position_embeddings=35))
    result = generate(model, "x" * 30, raw=True, seed=0, draft_length=4)
    assert (len(result.token_ids), result.finish_reason) == (10, "length")
    for size, unit in [(40, "40 tokens"), (10**7, "characters")]:
        with pytest.raises(UserError, match=f"{unit}, and .* a context of 40"):
            generate(model, "x" * size, raw=True)


def test_a_recurrent_model_runs_without_a_draft(text_checkpoint):
    folder = text_checkpoint("mamba")
    assert len(generate(folder, "hello", max_tokens=5, seed=0).token_ids) == 5
    with pytest.raises(UserError, match="--draft none"):
        load_model(folder, draft="lookup")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x", {"temperature": -1}, "--temperature"),
        ("x", {"top_p": 95}, "--top-p"),
        ("x", {"min_p": float("nan")}, "--min-p"),
        ("x", {"max_tokens": 0}, "--max-tokens"),
        ("x", {"stop": ""}, "stop strings"),
        ("x", {"rule": "tree"}, "--rule"),
        ("x", {"raw": True, "system": "s"}, "--raw"),
        ("", {}, "empty"),
        ("\udcff", {}, "Unicode"),
        (["a", "b"], {}, "list of messages"),
    ],
)
def test_mistakes_are_named(model, prompt, options, message):
    with pytest.raises(UserError, match=message):
        generate(model, prompt, **options)


@pytest.mark.parametrize(("page", "name"), [("generation", "result"), ("watermark", "text")])
def test_the_pages_examples_run(page, name, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text("utf-8"), {}
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    exec(re.sub(r'"HuggingFaceTB/\S+"', lambda _: repr(str(llama)), code), names)
    assert names[name]
