import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from fairdraw.errors import UserError
from fairdraw.files.journal import open_journal
from fairdraw.files.tables import scan_table
from fairdraw.language import generate_table, load_model

PROMPTS = ["one, two", "=1+1", 'two\nlines and "quotes"', "汉字", "007"]


@pytest.fixture(scope="module")
def model(llama):
    return load_model(llama, draft="none")


@pytest.fixture
def table(tmp_path):
    frame = pl.DataFrame({"id": list("abcde"), "Prompt": PROMPTS, "text": list("vwxyz")})
    frame.write_csv(tmp_path / "prompts.csv", separator=";", include_bom=True)
    return tmp_path / "prompts.csv"


def stop_after(count):
    def each(result):
        if result.row == count - 1:
            raise KeyboardInterrupt

    return each


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".parquet", ".xlsx"])
def test_a_stopped_job_resumes_to_the_same_table(model, table, tmp_path, suffix):
    out, whole, options = tmp_path / f"out{suffix}", [], {"max_tokens": 12, "batch_size": 2}
    with pytest.raises(KeyboardInterrupt):
        generate_table(model, table, out, each=stop_after(2), seed=5, **options)
    (journal,) = tmp_path.glob("out*")
    with journal.open("ab") as file:
        file.write(b'{"row": 4, "prompt": "0')
    with pytest.raises(UserError, match="--resume"):
        generate_table(model, table, out, **options)

    totals = generate_table(model, table, out, resume=True, **options)
    assert (totals.seed, totals.resumed, totals.rows) == (5, 2, 3)
    assert list(tmp_path.glob("out*")) == [out]
    generate_table(model, table, each=whole.append, seed=5, **options)
    written = scan_table(out).collect()
    tokens = [json.loads(x) if isinstance(x, str) else x for x in written["token_ids"].to_list()]
    assert tokens == [result.token_ids for result in whole]
    assert (written["id"].to_list(), written["input_text"].to_list()) == (
        list("abcde"),
        list("vwxyz"),
    )
    formula = "'=1+1" if suffix in (".csv", ".tsv") else "=1+1"
    assert written["prompt"].to_list() == [PROMPTS[0], formula, *PROMPTS[2:]]


def test_resuming_another_job_is_refused_and_loses_nothing(model, table, tmp_path):
    out = tmp_path / "out.jsonl"
    generate_table(model, table, out, max_tokens=3, temperature=1)
    before = out.read_bytes()
    assert generate_table(model, table, out, max_tokens=3, temperature=1.0, resume=True).rows == 0
    with pytest.raises(UserError, match="another model, seed or options"):
        generate_table(model, table, out, max_tokens=4, resume=True)
    with pytest.raises(UserError, match="is the input"):
        generate_table(model, out, out, force=True)
    with open_journal(out, resume=True), ThreadPoolExecutor() as other:
        refusal = other.submit(generate_table, model, table, out, force=True).exception()
    assert "Another process" in str(refusal)
    table.write_text("prompt\nsomething else\n")
    with pytest.raises(UserError, match="another prompt"):
        generate_table(model, table, out, max_tokens=3, resume=True)
    assert out.read_bytes() == before

    out.write_text("my notes")
    with pytest.raises(UserError, match="Line 1 of"):
        generate_table(model, table, out, resume=True)
    assert out.read_text() == "my notes"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,prompt\n1,fine\n2,\n", r"Data row 2 .* is empty"),
        (f"id,prompt\n1,fine\n2,{'x' * 600}\n", r"Data row 2 .* context of 512"),
        ("id,question\n1,fine\n", "no column 'prompt'"),
        ("id,prompt\n", "no prompts"),
    ],
)
def test_a_bad_row_is_named_before_any_work(model, table, tmp_path, content, message):
    table.write_text(content)
    with pytest.raises(UserError, match=message):
        generate_table(model, table, tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_rows_may_be_conversations(model, tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": [*turns, turns[0]]}))
    generate_table(model, tmp_path / "chats.jsonl", tmp_path / "out.jsonl", max_tokens=2)
    written = json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8"))
    assert written["prompt_tokens"] == len(model.tokenizer.encode_chat([*turns, turns[0]]))


def command(*arguments):
    return [sys.executable, "-m", "fairdraw", "generate", *map(str, arguments)]


def run(*arguments, status=0, stdin=""):
    finished = subprocess.run(command(*arguments), input=stdin.encode(), capture_output=True)
    assert finished.returncode == status, finished.stderr
    assert b"Traceback" not in finished.stderr
    return finished.stdout.decode(), finished.stderr.decode()


def test_the_command_streams_what_it_reports(llama, table):
    options = ("--seed", 1, "--max-tokens", 30)
    result = json.loads(run(llama, "hello", "--json", *options)[0])
    assert {"prompt", "text", "token_ids", "drafted", "accepted", "seconds"} <= set(result)
    text, notices = run(llama, *options, stdin="hello")
    assert text == result["text"] + "\n"
    assert "Draft: lookup" in notices
    assert "tokens per target pass" in notices
    lines = run(llama, "--prompts", table, "--json", *options)[0].splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == PROMPTS
    assert "Give a PROMPT" in run(llama, status=2)[1]
    assert "config.json" in run(table.parent, "hello", status=2)[1]


def test_the_fast_path_does_without_torch(llama):
    program = "import sys; from fairdraw.language import *; "
    program += f"generate(load_model({str(llama)!r}, device='cpu'), 'hi', max_tokens=2); "
    printed = subprocess.check_output(
        [sys.executable, "-c", program + "print('torch' in sys.modules)"]
    )
    assert printed.strip() == b"False"


def test_a_killed_command_loses_no_finished_row(llama, tmp_path):
    table, out = tmp_path / "prompts.csv", tmp_path / "out.jsonl"
    pl.DataFrame({"prompt": [f"number {row}" for row in range(400)]}).write_csv(table)
    arguments = (llama, "--prompts", table, "--out", out, "--max-tokens", 20)
    with subprocess.Popen(command(*arguments)) as process:
        while process.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") > 3):
            time.sleep(0.005)
        process.kill()
    finished = [json.loads(line) for line in out.read_bytes().split(b"\n")[:-1]]
    assert 3 < len(finished) < 400
    run(*arguments, "--resume")
    written = pl.read_ndjson(out)
    assert written["row"].to_list() == list(range(400))
    assert all(written["seconds"][each["row"]] == each["seconds"] for each in finished)


def test_a_table_of_prompts_alone(llama, tmp_path):
    (tmp_path / "alone.csv").write_text("prompt\nthe fox\nthe dog\n")
    generate_table(llama, tmp_path / "alone.csv", tmp_path / "alone.parquet", max_tokens=2)
    assert pl.read_parquet(tmp_path / "alone.parquet")["prompt"].to_list() == ["the fox", "the dog"]
