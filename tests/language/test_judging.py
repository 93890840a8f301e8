import json

import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from fairdraw.errors import UserError
from fairdraw.language import predict

TEXTS = [
    "the quick fox",
    "rests",
    "=1+1",
    "the lazy dog jumps over the fox",
    "rests",
    "",
    "dog " * 400,
]


@pytest.fixture
def table(tmp_path):
    pl.DataFrame({"Text": TEXTS, "label": range(7)}).write_csv(tmp_path / "texts.csv")
    return tmp_path / "texts.csv"


@pytest.fixture(scope="module")
def judge(text_checkpoint):
    return text_checkpoint(text="yes yes no no yes no")


@pytest.fixture
def classifier(text_checkpoint):
    def save(*names):
        folder = text_checkpoint()
        labels = {"id2label": dict(enumerate(names)), "dtype": torch.float32}
        model = AutoModelForSequenceClassification.from_pretrained(folder, **labels)
        model.save_pretrained(folder)
        (tokenizer := AutoTokenizer.from_pretrained(folder, pad_token="<|end|>")).save_pretrained(
            folder
        )
        logits = [model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS[:5]]
        return folder, torch.cat(logits).detach().softmax(1)

    return save


def test_a_classifier_gives_the_probability_of_its_yes(classifier, table, tmp_path, caplog):
    folder, wanted = classifier("POSITIVE", "NEGATIVE")
    assert "POSITIVE" in predict(folder, table, tmp_path / "out.csv").meaning
    found = pl.read_csv(tmp_path / "out.csv")
    assert found["prediction"][:5].to_list() == pytest.approx(wanted[:, 0].tolist(), abs=1e-5)
    assert (found["Text"][2], found["prediction"][5], found["truncated"][6]) == (
        "'=1+1",
        None,
        True,
    )
    assert "too long" in caplog.text


def test_many_classes_get_a_column_each(classifier, table, tmp_path):
    folder, wanted = classifier("b", "a", "c")
    predict(folder, table, tmp_path / "out.parquet")
    found = pl.read_parquet(tmp_path / "out.parquet")[:5]
    assert found.select("p_b", "p_a", "p_c").to_numpy() == pytest.approx(wanted.numpy(), abs=1e-5)
    assert found["prediction"].to_list() == ["bac"[index] for index in wanted.argmax(1)]


def test_a_causal_model_gives_its_odds_of_yes(judge, table, tmp_path):
    predict(judge, table, out := tmp_path / "out.jsonl", question="Fox? {text}", batch_size=2)
    model = AutoModelForCausalLM.from_pretrained(judge, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(judge)
    yes, no = (
        [ids[0] for ids in tokenizer([word, f" {word}"]).input_ids if len(ids) == 1]
        for word in ("yes", "no")
    )
    for text, found in zip(TEXTS[:5], pl.read_ndjson(out)["prediction"], strict=False):
        chat = [{"role": "user", "content": f"Fox? {text}"}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        law = model(**inputs).logits[0, -1].detach().softmax(0)
        assert found == pytest.approx(float(law[yes].sum() / law[yes + no].sum()), abs=1e-4)


def test_a_stopped_run_resumes(judge, table, tmp_path):
    def stop(progress):
        raise KeyboardInterrupt

    out, options = tmp_path / "out.csv", {"question": "Fox?", "batch_size": 2}
    predict(judge, table, tmp_path / "whole.csv", **options)
    with pytest.raises(KeyboardInterrupt):
        predict(judge, table, out, report=stop, **options)
    kept = [json.loads(x) for x in (tmp_path / "out.csv.partial.jsonl").read_text().splitlines()]
    with pytest.raises(UserError, match="another model, question"):
        predict(judge, table, out, question="Dog?", resume=True)
    assert 0 < predict(judge, table, out, resume=True, **options).resumed == len(kept) < 7
    assert out.read_text() == (tmp_path / "whole.csv").read_text()
    with pytest.raises(UserError, match="--question"):
        predict(judge, table, tmp_path / "other.csv")
