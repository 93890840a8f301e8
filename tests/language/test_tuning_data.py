"""From users' tables to the tokens that are scored."""

import json
import shutil

import pandas as pd
import polars as pl
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from fairdraw.errors import UserError
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.language.tuning.examples import Encoder
from fairdraw.language.tuning.held_out import apart_from, hold_out
from fairdraw.language.tuning.rows import read_rows

END, START = 0, 1


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def encoded(folder, table, max_length=500, **options):
    return Encoder(Tokenizer(folder), [END], 280, max_length, **options).examples(read_rows(table))


def answers(folder, row, **options):
    ((example,), _) = encoded(folder, [row], **options)
    return example.answers


def scored_text(folder, answer):
    return AutoTokenizer.from_pretrained(folder).decode(answer.tokens[answer.start :])


def test_a_prompt_is_encoded_as_transformers_does_for_generating(llama):
    (answer,) = answers(llama, {"prompt": "the fox", "completion": "the dog"})
    wanted = AutoTokenizer.from_pretrained(llama).apply_chat_template(
        [user("the fox")], add_generation_prompt=True
    )
    assert answer.tokens[: answer.start].tolist() == wanted["input_ids"]
    assert scored_text(llama, answer) == "the dog<|end|>"


def test_only_the_assistants_turns_are_scored(llama):
    turns = [user("a"), assistant("b"), user("c"), assistant("d"), user("e")]
    found = answers(llama, {"messages": turns}, system="Be brief.")
    assert [scored_text(llama, each) for each in found] == ["b<|end|>", "d<|end|>"]
    assert Tokenizer(llama).decode(found[1].tokens.tolist()).startswith("system\nBe brief.")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]},
        {"prompt": [user("q")], "chosen": "yes", "rejected": "no"},
        {
            "Prompt": "q",
            "CHOSEN": [user("q"), assistant("yes")],
            "rejected ": [user("q"), assistant("no")],
            "messages": [user("q"), assistant("yes")],
        },
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "tsv"])
def test_every_layout_and_format_gives_the_same_pair(llama, tmp_path, row, suffix):
    path = tmp_path / f"pairs.{suffix}"
    if suffix == "csv":
        pd.DataFrame([row]).to_csv(path)
    elif suffix == "tsv":
        cells = {name: x if isinstance(x, str) else json.dumps(x) for name, x in row.items()}
        pl.DataFrame([cells]).write_csv(path, separator="\t")
    else:
        getattr(pl.DataFrame([row]), "write_ndjson" if suffix == "jsonl" else "write_parquet")(path)
    wanted = encoded(llama, [{"prompt": "q", "chosen": "yes", "rejected": "no"}])
    assert encoded(llama, path) == wanted


def test_a_last_space_that_merges_into_one_answer_is_scored_in_both(llama):
    tokenizer = Tokenizer(llama)
    assert len(tokenizer.encode(" the")) < len(tokenizer.encode(" ") + tokenizer.encode("the"))
    pair = answers(llama, {"prompt": "over ", "chosen": "the", "rejected": "Z"}, raw=True)
    for answer, text in zip(pair, ("the", "Z"), strict=True):
        assert answer.tokens.tolist() == [*tokenizer.encode(f"over {text}"), END]
        assert scored_text(llama, answer) == f" {text}<|end|>"


@pytest.mark.parametrize("raw", [False, True])
def test_there_is_one_start_token_and_one_scored_end(llama, tmp_path, raw):
    import tokenizers

    folder = shutil.copytree(llama, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    backend.save(str(folder / "tokenizer.json"))
    for completion in ("dog", "dog<|end|>"):
        (answer,) = answers(folder, {"prompt": "<|start|>fox", "completion": completion}, raw=raw)
        assert answer.tokens[0] == START != answer.tokens[1]
        assert answer.tokens[answer.start :].tolist().count(END) == 1
        assert answer.tokens[-1] == END


def test_answers_that_differ_from_the_first_token_get_a_start(llama):
    pair = answers(llama, {"chosen": "A", "rejected": "B"})
    assert [scored_text(llama, each) for each in pair] == ["A<|end|>", "B<|end|>"]


def test_rows_that_cannot_teach_are_counted_and_named(llama, caplog):
    rows = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q" * 20, "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": "A" * 20 + "B", "rejected": "A" * 20 + "C"},
        {"prompt": "Q", "chosen": "A" * 20, "rejected": "B"},
        {"prompt": "Q", "chosen": None, "rejected": "B"},
    ]
    examples, counts = encoded(llama, rows, 10, raw=True)
    assert counts == {"truncated": 1, "incomplete": 1, "emptied": 1, "identical": 1}
    assert [len(example.answers[0].tokens) for example in examples] == [3, 10]
    assert END not in examples[1].answers[0].tokens
    assert "no room for an answer within --max-length: 1 row (2)" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "a", "output": "b"}, "instruction, output. Tuning needs prompt"),
        ({"prompt": "a", "chosen": "b", "text": "c"}, "Tuning needs"),
        ({"prompt": "a", "completion": "b", "label": False}, "row 1.*label is false"),
        ({"messages": [{"from": "human", "value": "a"}]}, "needs a role"),
        ({"messages": [user("a"), {"role": "gpt", "content": "b"}]}, "roles are user, gpt"),
        ({"messages": "hello"}, "not a list of messages"),
        (
            {"chosen": [user("a"), assistant("c")], "rejected": [user("b"), assistant("c")]},
            "differ",
        ),
        ({"prompt": "a", "completion": " "}, "No row .* empty cell"),
        ({"text": "a", "Text": "b"}, "Keep one"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(llama, row, message):
    with pytest.raises(UserError, match=message):
        encoded(llama, [row])


def test_prompts_are_held_out_whole(llama):
    rows = [{"prompt": f"Q{n % 40}", "completion": f"A{n}"} for n in range(120)]
    examples, _ = encoded(llama, rows)
    tuned, held = hold_out(examples, None, seed=0)
    assert (len(tuned), len(held)) == (108, 12)
    assert not {each.group for each in tuned} & {each.group for each in held}
    assert hold_out(examples, None, seed=1)[1] != held
    assert apart_from(tuned, examples) == held
    assert hold_out(examples[:5], None, seed=0) == (examples[:5], [])
