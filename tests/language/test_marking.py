"""The watermark in generation: ours, transformers' own, and ours inside transformers."""

import json
import subprocess
import sys
from importlib import import_module
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, GenerationConfig, SynthIDTextWatermarkingConfig

from fairdraw.errors import UserError
from fairdraw.language import Predictor, generate, load_model, predictor
from fairdraw.language.decoding import Batch
from fairdraw.language.drafting import Drafts
from fairdraw.language.laws import Sampling
from fairdraw.language.request import Request
from fairdraw.language.text import TextStream
from fairdraw.language.transformers_watermark import Watermarking
from fairdraw.watermark import detect, key_from_transformers, keygen, load_key
from fairdraw.watermark.evidence import contexts_before, score_tokens, unpack
from fairdraw.watermark.scores import AesScores
from fairdraw.watermark.tournament import Mark
from fairdraw.watermark.weighted import weighted_test, z_score

LAYER_KEYS = np.random.default_rng(0).integers(1000, size=30).tolist()


@pytest.fixture(scope="module")
def key(llama):
    return keygen(llama).renewed(bytes(32))


@pytest.fixture(scope="module")
def model(llama):
    return load_model(llama, draft=llama)


@pytest.fixture(scope="module")
def stock(llama):
    return AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)


def two_tokens(history):
    return np.array([0.7, 0.3]) if sum(history) % 2 else np.array([0.4, 0.6])


def chain_rule(mark, tokens):
    histories = [[0, *tokens[:place]] for place in range(len(tokens))]
    return np.prod(
        [mark(two_tokens(each), each)[x] for each, x in zip(histories, tokens, strict=True)]
    )


class CoinScores:
    """Ideal scores of one layer, each tossed when it is first needed."""

    layers = width = 1

    def __init__(self, rng):
        self.rng, self.tables = rng, {}

    def every(self, context, vocabulary):
        if tuple(context) not in self.tables:
            self.tables[tuple(context)] = np.uint32(
                [self.rng.binomial(1, 0.5) for _ in range(vocabulary)]
            )
        return self.tables[tuple(context)]


@pytest.fixture
def decoded_law(exact_law, table_model):
    def law(make_scores, draft_length):
        def run(rng):
            draft = table_model(lambda history: np.array([0.5, 0.5]), 2)
            batch = Batch(table_model(two_tokens, 2), Drafts(model=draft))
            mark = Mark(make_scores(rng), 1)
            request = Request([0], 4, Sampling(), draft_length=draft_length, mark=mark)
            decoding = batch.add(request, TextStream(lambda tokens: "", ()), rng)
            while batch.running:
                batch.step()
            return tuple(token for each in decoding.rounds for token in each.token_ids)

        found = exact_law(run)
        return [found.get(tokens, 0) for tokens in product((0, 1), repeat=4)]

    return law


PLAIN = [chain_rule(lambda law, history: law, tokens) for tokens in product((0, 1), repeat=4)]


@pytest.mark.parametrize("draft_length", [0, 2])
def test_averaged_over_scores_a_marked_sequence_has_the_models_law(decoded_law, draft_length):
    assert decoded_law(CoinScores, draft_length) == pytest.approx(PLAIN, abs=1e-6)


def test_it_would_not_if_repeated_contexts_were_marked(decoded_law, monkeypatch):
    monkeypatch.setattr(
        import_module("fairdraw.watermark.tournament"), "is_repeat", lambda *_: False
    )
    assert decoded_law(CoinScores, 0) != pytest.approx(PLAIN, abs=1e-3)


def test_real_keys_average_to_it_too():
    rng = np.random.default_rng(0)
    marks = [Mark(AesScores(rng.bytes(32), 30, 1), 1) for _ in range(600)]
    laws = np.array([[chain_rule(mark, x) for x in product((0, 1), repeat=4)] for mark in marks])
    assert (abs(laws.mean(0) - PLAIN) <= 4 * stats.sem(laws) + 1e-6).all()


def test_speculation_gives_exactly_the_marked_law(decoded_law):
    scores = AesScores(bytes(32), 3, 1)
    wanted = [chain_rule(Mark(scores, 1), tokens) for tokens in product((0, 1), repeat=4)]
    assert wanted != pytest.approx(PLAIN, abs=0.01)
    assert decoded_law(lambda rng: scores, 3) == pytest.approx(wanted, abs=1e-9)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "top_k": 8, "top_p": 0.9}])
def test_the_mark_is_as_strong_with_a_draft(model, key, options):
    def strengths(length):
        runs = [
            generate(model, "hi", key=key, seed=s, max_tokens=40, draft_length=length, **options)
            for s in range(20)
        ]
        return [z_score(each) for each in score_tokens(key.scores, [run.token_ids for run in runs])]

    plain, drafted = strengths(0), strengths(4)
    assert min(np.mean(plain), np.mean(drafted)) > 4
    assert stats.ttest_ind(plain, drafted).pvalue > 0.001


def test_the_mark_comes_after_truncation(model, key):
    result = generate(model, "hi", key=key, top_k=3, max_tokens=60, seed=0)
    reader = Predictor(model, top_k=3)
    laws = reader.laws(reader.encode_prompt("hi"), result.token_ids)
    assert all(law[token] > 0 for law, token in zip(laws, result.token_ids, strict=True))


def test_long_texts_are_read_in_windows(model, stock, monkeypatch):
    monkeypatch.setattr(predictor, "_WINDOW", 200)
    tokens = np.random.default_rng(0).integers(280, size=700).tolist()
    laws = list(Predictor(model).laws([5, 6], tokens))
    assert len(laws) == 700
    for place, begin in [(0, 0), (199, 0), (200, 150), (699, 600)]:
        logits = stock(torch.tensor([[5, 6, *tokens[begin:place]]])).logits[0, -1]
        assert laws[place] == pytest.approx(logits.softmax(-1).tolist(), abs=1e-4)


def test_what_cannot_be_marked_is_refused(model, key, text_checkpoint):
    for options in ({"temperature": 0}, {"top_k": 1}):
        with pytest.raises(UserError, match="there is none"):
            generate(model, "hi", key=key, **options)
    other = text_checkpoint(text="lorem ipsum dolor sit amet consectetur")
    with pytest.raises(UserError, match="has another"):
        generate(other, "hi", key=key)
    with pytest.raises(UserError, match="has another"):
        detect("hi", key, model=Predictor(other))


@pytest.mark.parametrize("assisted", [False, True])
def test_transformers_marks_with_our_key_after_its_own_truncation(
    stock, key, text_checkpoint, assisted
):
    torch.manual_seed(0)
    small = AutoModelForCausalLM.from_pretrained(
        text_checkpoint(hidden_size=32), dtype=torch.float32
    )
    output = stock.generate(
        torch.tensor([[7, 8, 9]]), do_sample=True, temperature=0.8, top_k=10, max_new_tokens=60,
        min_new_tokens=60, watermarking_config=Watermarking(key), output_scores=True,
        return_dict_in_generate=True, **{"assistant_model": small} if assisted else {},
    )  # fmt: skip
    tokens = output.sequences[0].tolist()
    assert weighted_test(score_tokens(key.scores, [tokens[3:]])[0]).p_value < 1e-9
    logits = stock(torch.tensor([tokens[:30]])).logits[0, -1].detach().numpy()
    logits[0] = -np.inf
    wanted = Mark(key.scores, 3)(Sampling(temperature=0.8, top_k=10).law(logits), tokens[:30])
    assert output.scores[27][0].softmax(-1).tolist() == pytest.approx(wanted, abs=1e-3)
    assert "0" * 16 not in repr(GenerationConfig(watermarking_config=Watermarking(key)))


@pytest.mark.parametrize(
    "options",
    [
        {"ngram_len": 5, "keys": LAYER_KEYS},
        {
            "ngram_len": 2,
            "keys": [2**62, -5, *range(38)],
            "sampling_table_size": 1001,
            "sampling_table_seed": 3,
        },
    ],
)
def test_an_imported_key_has_the_scores_of_transformers(llama, tmp_path, options):
    config = SynthIDTextWatermarkingConfig(**options)
    config.to_json_file(tmp_path / "config.json")
    key_from_transformers(llama, tmp_path / "config.json", tmp_path / "key")
    scores, tokens = (
        load_key(tmp_path / "key").scores,
        np.random.default_rng(0).integers(50_000, size=300),
    )
    theirs = config.construct_processor(50_000, "cpu").compute_g_values(torch.tensor(tokens)[None])[
        0
    ]
    places, tokens = np.arange(scores.width, 300), tokens.astype(np.uint32)
    words = scores.at(contexts_before(tokens, places, scores.width), tokens[places])
    assert (unpack(words, scores.layers) == theirs.numpy()).all()
    assert scores.every(tokens[: scores.width].tolist(), 50_000)[tokens[scores.width]] == words[0]


def test_what_transformers_marked_is_detected(llama, stock, model):
    config = SynthIDTextWatermarkingConfig(ngram_len=5, keys=LAYER_KEYS)
    key, _ = key_from_transformers(llama, config), torch.manual_seed(0)
    lengths = {"max_new_tokens": 60, "min_new_tokens": 60}
    tokens = stock.generate(
        torch.tensor([[7]]), do_sample=True, watermarking_config=config, **lengths
    )
    ours = generate(model, "hi", key=key, max_tokens=60, seed=0).token_ids
    for scored in score_tokens(key.scores, [tokens[0, 1:].tolist(), ours]):
        assert weighted_test(scored).p_value < 1e-9
    with pytest.raises(UserError, match="text-only"):
        detect("hello", key, model=Predictor(model))


def test_the_small_table_of_transformers_does_not_spoil_long_texts(llama):
    config = SynthIDTextWatermarkingConfig(ngram_len=5, keys=LAYER_KEYS, sampling_table_size=1024)
    tokens, z = np.random.default_rng(0).integers(280, size=200), []
    for seed in range(150):
        config.sampling_table_seed = seed
        z.append(z_score(score_tokens(key_from_transformers(llama, config).scores, [tokens])[0]))
    # Counted as often as they are met, the table's entries would spread z to about 2.
    assert np.std(z) == pytest.approx(1, abs=4 / np.sqrt(2 * 150))


def test_keygen_generate_and_detect_as_commands(text_checkpoint, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "fairdraw", *map(str, arguments), "--json"]
        finished = subprocess.run(command, capture_output=True, check=True)
        assert (
            json.loads(path.read_text())["secret"].encode() not in finished.stdout + finished.stderr
        )
        return [json.loads(line) for line in finished.stdout.splitlines()]

    # Only capitals are likely: they come back from text as the same tokens.
    folder, path, table = text_checkpoint(mlp_bias=True), tmp_path / "key", tmp_path / "prompts.csv"
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    capitals = load_model(folder, draft="none").tokenizer.encode("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    with torch.no_grad():
        loaded.model.layers[-1].mlp.down_proj.bias[0], loaded.model.norm.weight[0] = 1000, 1
        loaded.lm_head.weight[:, 0] = 0
        loaded.lm_head.weight[capitals, 0] = 2
    loaded.save_pretrained(folder)
    table.write_text("prompt\nfirst\nsecond\n")

    assert run("keygen", folder, "--out", path)[0]["context_width"] == 4
    out = tmp_path / "out.jsonl"
    run("generate", folder, "--prompts", table, "--out", out, "--key", path, "--max-tokens", 60)
    for more in ([], ["--model", folder]):
        assert [each["p_value"] < 1e-6 for each in run("detect", out, "--key", path, *more)] == [
            True
        ] * 2
