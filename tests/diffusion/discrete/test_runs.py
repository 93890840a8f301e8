"""Models of tokens through `train`, `sample` and `evaluate`."""

import csv
import math

import numpy as np
import pytest
import torch
from PIL import Image

from fairdraw.diffusion import Corpus, Pairs, calibrate, evaluate, load_model, sample, train
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset
from fairdraw.nets.transformer import MASK
from fairdraw.training.run import Run

WORDS = ["cat ", "dog ", "猫头鹰 ", "fox "]
TINY = {"network": "tiny", "batch_size": 32}


def words(count, seed):
    """Two bits for each four characters."""
    return Corpus("".join(np.random.default_rng(seed).choice(WORDS, count)))


def spelled(count, seed):
    """Each letter's capital, and two of them for an x."""
    rng = np.random.default_rng(seed)
    sources = ["".join(rng.choice(list("abcx"), rng.integers(2, 7))) for _ in range(count)]
    return Pairs(sources, [" ".join(each.replace("x", "ks").upper()) for each in sources])


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text(words(5000, 0).text, "utf-8")
    return train(path, path.parent / "run", steps=200, length=24, **TINY).run


@pytest.fixture(scope="module")
def pairs_run(tmp_path_factory):
    return train(spelled(3000, 0), tmp_path_factory.mktemp("pairs"), steps=250, **TINY).run


@pytest.fixture(scope="module")
def image_run(bars_folder, tmp_path_factory):
    return train(
        bars_folder, tmp_path_factory.mktemp("grids"), method="maskgit", steps=200, **TINY
    ).run


def test_the_bound_lies_just_above_the_entropy_and_samples_are_words(text_run, tmp_path):
    found = evaluate(text_run, words(2000, 1), tmp_path / "report.html").measures
    # A window also pays for where it was cut, and for one word more.
    bits, entropy = found["bits_per_character"], (2 * 6.5 + 2) / 24
    assert entropy - 3 * bits.se < bits.estimate < entropy + 0.15
    assert found["known_words"].lower > 0.85
    assert "猫头鹰" in (tmp_path / "report.html").read_text("utf-8")


def test_an_unseen_character_is_paid_for_in_the_bound(text_run):
    text = words(300, 1).text.replace("fox", "f☃x")
    found = evaluate(text_run, Corpus(text), measures=["bound"]).measures
    extra = found["bits_per_character"].estimate - found["bits_per_token"].estimate
    assert extra == pytest.approx(text.count("☃") / len(text) * math.log2(0x110000))


def test_gaps_are_filled_and_the_rest_stays_as_typed(text_run):
    assert set(sample(text_run, prompt="dog c__ _头_ f_x", seed=0, temperature=0.3).texts) == {
        "dog cat 猫头鹰 fox"
    }
    (text,) = sample(text_run, prompt="a_b ☃ d?g", gap="?", count=1, seed=0).texts
    assert (text[:7], len(text)) == ("a_b ☃ d", 9)
    (long,) = sample(
        text_run, prompt="cat " * 20, length=100, count=1, seed=0, temperature=0.3
    ).texts
    assert len(long) == 180
    assert long.startswith("cat " * 20)
    assert np.mean([f"{word} " in WORDS for word in long[80:].split()]) > 0.8


def test_a_sample_does_not_depend_on_its_batch(text_run, pairs_run):
    for run, prompts in (
        (text_run, ["c", "dog __", "fox " * 9]),
        (pairs_run, ["ab", "xxcab", "c"]),
    ):
        options = {"prompts": prompts, "count": 6, "seed": 3, "temperature": 2, "steps": 3}
        assert sample(run, **options).texts == sample(run, batch_size=1, **options).texts


def test_texts_go_to_any_output_and_their_passes_to_a_file(text_run, tmp_path):
    options = {"count": 5, "steps": 4, "seed": 0, "sampler": "random"}
    texts = sample(text_run, trajectory=tmp_path / "passes.txt", **options).texts
    for name in ("folder", "texts.txt", "texts.csv"):
        assert sample(text_run, tmp_path / name, **options).network_calls == 4
        with pytest.raises(UserError, match="already exists"):
            sample(text_run, tmp_path / name)
    assert [path.read_text("utf-8") for path in sorted((tmp_path / "folder").iterdir())] == texts
    assert [row["text"] for row in csv.DictReader((tmp_path / "texts.csv").open())] == texts
    assert all(text in (tmp_path / "texts.txt").read_text("utf-8") for text in texts)
    first = (tmp_path / "passes.txt").read_text("utf-8").splitlines()[:4]
    assert [line.count("░") for line in first] == [18, 12, 6, 0]
    assert first[-1].endswith(texts[0])


def test_mask_predict_finds_lengths_and_tokens(pairs_run, tmp_path):
    assert load_model(pairs_run).method == "mask-predict"
    assert evaluate(pairs_run, spelled(200, 1)).measures["exact_match"].estimate > 0.9
    (tmp_path / "in.csv").write_text("id;Source;target\n7; abx ;old\n8;cC;older\n")
    sample(pairs_run, tmp_path / "out.csv", prompts=tmp_path / "in.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "source,target,id,input_target", " abx ,A B K S,7,old", "cC,C C,8,older",
    ]  # fmt: skip
    with pytest.raises(UserError, match="Source 2 has 40 tokens"):
        sample(pairs_run, prompts=["ab", "ab" * 20])


def test_padding_changes_no_logit(pairs_run):
    network = load_model(pairs_run, device="cpu").network

    def logits(sources, lengths):
        lengths = torch.tensor(lengths)
        tokens = MASK * (torch.arange(lengths.max()) < lengths[:, None])
        return network(tokens, network.read(lengths, torch.tensor(sources)))[:3]

    padded = logits([[1, 4, MASK, MASK], [2, 2, 3, 1]], [3, 6])
    torch.testing.assert_close(logits([[1, 4]], [3]), padded, atol=1e-4, rtol=0)


def test_a_trained_model_mixes_two_answers_only_in_one_pass(tmp_path):
    run = train(Pairs(["职业"] * 200, ["演员", "老师"] * 100), tmp_path, steps=100, **TINY).run
    once, twice = (
        sample(run, prompt="职业", count=400, steps=x, temperature=1, seed=0).texts for x in (1, 2)
    )
    assert abs(np.isin(once, ["演师", "老员"]).mean() - 0.5) < 4 * math.sqrt(0.25 / 400)
    assert np.isin(twice, ["演员", "老师"]).mean() > 0.97


def test_embeddings_learn_text_and_pairs(tmp_path):
    run = train(
        words(5000, 0), tmp_path / "text", method="embedding", steps=300, length=24, **TINY
    ).run
    found = evaluate(run, words(500, 1), steps=32, training=words(5000, 0)).measures
    assert found["known_words"].estimate > 0.9
    assert "bits_per_character" not in found
    assert set(sample(run, prompt="dog c__ f_x", steps=16, seed=0).texts) == {"dog cat fox"}
    run = train(spelled(3000, 0), tmp_path / "pairs", method="embedding", steps=250, **TINY).run
    assert evaluate(run, spelled(100, 1)).measures["exact_match"].estimate > 0.7


def test_maskgit_draws_the_class_and_fills_a_hole(image_run, bars_folder, tmp_path):
    for name, axis in (("across", 3), ("down", 2)):
        drawn = sample(image_run, label=name, count=40, seed=0)
        assert (drawn.samples.values.shape, drawn.network_calls) == ((40, 3, 9, 7), 8)
        darkest = drawn.samples.values.mean((1, axis)).min(1)
        assert np.mean(darkest < drawn.samples.values.mean((1, 5 - axis)).min(1)) > 0.8
    image, mask = np.ones((2, 9, 7, 3), np.float32), np.zeros((9, 7), np.float32)
    image[:, 4], mask[:, 4:], image[1, :, 4:] = 0, 1, 0.5
    one, other = (
        sample(image_run, image=x, mask=mask, label="across", count=8, seed=0).samples.values
        for x in (image[:1], image[1:])
    )
    assert (one[..., :4] == 2 * image[0, :, :4].transpose(2, 0, 1) - 1).all()
    assert (one == other).all()  # what the hole held does not matter
    assert (one[:, :, 4, 4:].mean((1, 2)) < 0).mean() > 0.7
    sample(image_run, count=2, trajectory=tmp_path / "passes.gif", seed=0)
    assert Image.open(tmp_path / "passes.gif").n_frames == 8
    found = evaluate(image_run, bars_folder, features="pixels", count=16).measures
    assert found.keys() >= {"bits_per_token", "codes_used", "reconstruction_error", "kid"}


@pytest.mark.parametrize(
    ("method", "stop_in", "at"),
    [
        ("masked", "Training", 3),
        ("maskgit", "Tokenizer", 3),
        ("maskgit", "Tokenizer", 6),
        ("maskgit", "Training", 3),
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights(method, stop_in, at, tmp_path):
    import signal

    images = Dataset(np.random.default_rng(0).integers(0, 256, (40, 1, 8, 8), np.uint8), (0, 255))
    data, options = (
        words(300, 0) if method == "masked" else images,
        {"method": method, "steps": 6, "device": "cpu", **TINY},
    )

    def stop(now):
        if now.task == stop_in and now.note.startswith(f"step {at},"):
            signal.raise_signal(signal.SIGINT)

    train(data, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "parts", report=stop, **options)
    if stop_in == "Tokenizer":
        with pytest.raises(UserError, match="no training yet"):
            load_model(tmp_path / "parts")
    train(data, tmp_path / "parts", resume=True, device="cpu")
    whole, parts = (Run(tmp_path / name).read([method])[1] for name in ("whole", "parts"))
    assert whole.keys() == parts.keys()
    assert all(np.array_equal(whole[name], parts[name]) for name in whole.keys() - {"seconds"})


def test_a_temperature_that_clamping_would_ignore_is_refused(tmp_path):
    run = train(words(100, 0), tmp_path, method="embedding", steps=1, length=8, **TINY).run
    with pytest.raises(UserError, match="--clamp below 1"):
        sample(run, temperature=0.5)
    assert len(sample(run, temperature=0.5, clamp=0.5, count=2, steps=4, seed=0).texts) == 2


def test_a_run_can_start_from_a_run(text_run, pairs_run, image_run, bars_folder, tmp_path):
    starts = (text_run, words(300, 2)), (pairs_run, spelled(50, 2)), (image_run, bars_folder)
    for run, data in starts:
        again = train(data, tmp_path / run.name, init=run, steps=1, learning_rate=1e-9).run
        for ours, theirs in zip(
            *(load_model(x).network.parameters() for x in (run, again)), strict=True
        ):
            torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["distilbert", "bert"])
def test_a_masked_language_model_is_the_start_and_keeps_its_logits(kind, tmp_path):
    from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer

    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"[]a", "mask", "cat", "dog", "##s"]
    tokenizer = BertTokenizer({name: index for index, name in enumerate(names)})
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=16, **sizes)
    torch.manual_seed(0)
    theirs = AutoModelForMaskedLM.from_config(config).eval()
    for part in (tokenizer, theirs):
        part.save_pretrained(tmp_path / "hub")
    text = Corpus("a Cat a dogs [MASK] " * 20)
    run = train(
        text, tmp_path / "run", init=tmp_path / "hub", steps=1, length=8, learning_rate=1e-9
    ).run
    model = load_model(run, device="cpu")
    assert 4 not in model.text.symbols.encode([text.text]).tokens  # typed, it is text
    wanted = theirs(**tokenizer("a [MASK] a [MASK]", return_tensors="pt")).logits[0, [2, 4]]
    torch.testing.assert_close(model.network(torch.tensor([[7, MASK, 7, MASK]]), None), wanted)
    for filled in sample(model, prompt="A _ a Dog", seed=0).texts:
        assert filled in {f"A{x} a Dog" for x in (" [", " ]", " a", " mask", " cat", " dog", "s")}
    assert (
        "lose case" in evaluate(model, text, measures=["bound"]).measures["bits_per_character"].note
    )


def test_options_of_another_family_are_refused(text_run, pairs_run, image_run, peaks_run, tmp_path):
    for message, attempt in {
        "Leave out --class": lambda: sample(text_run, label="cat"),
        "Leave out --candidates": lambda: sample(text_run, candidates=3),
        "--clamp belongs": lambda: sample(text_run, clamp=1),
        "--sampler must be": lambda: sample(text_run, sampler="ddim"),
        "nothing to write": lambda: sample(text_run, prompt="cat", length=0),
        "Cannot write texts": lambda: sample(text_run, tmp_path / "x.png"),
        "Give --source": lambda: sample(pairs_run),
        "Add --mask": lambda: sample(image_run, image=np.zeros((9, 7))),
        "Leave out --temperature": lambda: sample(peaks_run.run, temperature=1),
        "Only sample and evaluate": lambda: calibrate(text_run),
        "does not apply": lambda: evaluate(pairs_run, spelled(9, 0), measures=["bound"]),
        "model of pairs": lambda: evaluate(pairs_run, words(99, 0)),
        "masked or embedding": lambda: train(words(99, 0), tmp_path, method="flow"),
        "Leave out --recipe": lambda: train(words(99, 0), tmp_path, recipe="ddpm"),
        "--vocabulary is": lambda: train(words(99, 0), tmp_path, vocabulary="bytes"),
        "Leave out --length": lambda: train(np.zeros((9, 2)), tmp_path, length=9),
        "not a model of pairs": lambda: train(spelled(9, 0), tmp_path, init=text_run),
        "vectors or sound": lambda: train(np.zeros((9, 2)), tmp_path, method="maskgit"),
    }.items():
        with pytest.raises(UserError, match=message):
            attempt()
