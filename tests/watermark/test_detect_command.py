import json
import subprocess
import sys
from html.parser import HTMLParser

import polars as pl
import pytest

from fairdraw.errors import UserError
from fairdraw.files import tokenizer
from fairdraw.files.texts import read_texts
from fairdraw.watermark import detect

TEXT = 'Première ligne; "quoted"\n第二行、汉字。\n'


def run(*arguments, status=0, stdin=""):
    command = [sys.executable, "-X", "importtime", "-m", "fairdraw", "detect", *map(str, arguments)]
    finished = subprocess.run(command, input=stdin.encode(), capture_output=True)
    notices = finished.stderr.decode()
    assert finished.returncode == status, notices
    assert not {line.split("|")[-1].strip() for line in notices.splitlines()} & {"torch", "numba"}
    return finished.stdout.decode(), notices


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.TXT").write_text(TEXT, encoding=encoding, newline=newline)
    table = pl.DataFrame({"Prompt": ["why?"], "TEXT": [TEXT]}).write_csv(separator=";")
    (tmp_path / "a.csv").write_text(table, encoding=encoding, newline=newline)
    assert [each.text for each in read_texts(tmp_path / "a.TXT")] == [TEXT]
    assert list(read_texts(tmp_path / "a.csv")) == [("row 1", TEXT, "why?")]


def test_a_folder_gives_its_texts_in_order(tmp_path):
    for name in ("10.txt", "2.md", "inner/1.txt", ".hidden/x.txt", "picture.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [each.text for each in read_texts(tmp_path)] == ["2.md", "10.txt", "inner/1.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.docx", b"PK", "not plain text"),
        ("a.bin", b"\x89PNG\0\0\0\rIHDR\0", "text"),
        ("a.csv", b"id,body\n1,x\n", "no column 'text'"),
        ("a.csv", b"id,text\n", "no texts"),
        ("a.txt", b"x" * 101, "over the limit"),
    ],
)
def test_what_is_not_a_text_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_texts(tmp_path / name, longest=100))


def test_a_long_text_is_tokenised_in_parts_to_the_same_result(key, monkeypatch):
    text = "the quick brown fox 汉字 jumps over the lazy dog " * 200
    whole = key.vocabulary.encode_plain([text, ""]), key.vocabulary.spans(text)
    monkeypatch.setattr(tokenizer, "_SECTION", 1100)
    assert [each.tolist() for each in key.vocabulary.encode_plain([text, ""])] == [
        whole[0][0].tolist(),
        [],
    ]
    assert (key.vocabulary.spans(text) == whole[1]).all()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_command_reports_each_row_and_writes_a_page(key, key_file, writer, tmp_path):
    hostile = f"<script>alert(1)</script> &amp; {TEXT}"
    rows = [writer.write(400, 0, key), hostile, None]
    pl.DataFrame({"id": [1, 2, 3], "text": rows}).write_ndjson(table := tmp_path / "texts.jsonl")
    page = tmp_path / "page.html"
    printed, notices = run(table, "--key", key_file, "--json", "--fdr", "--out", page)
    results = [json.loads(line) for line in printed.splitlines()]
    assert [each["verdict"] for each in results] == ["marked", "no evidence", "too short to tell"]
    assert results[0]["p_value"] == detect(rows[0], key).p_value
    assert results[2]["scored_tokens"] == 0
    parsed = Page(page.read_text(encoding="utf-8"))
    assert "script" not in parsed.tags
    assert hostile in parsed.text
    assert rows[0] in parsed.text
    everything = printed + notices + page.read_text(encoding="utf-8")
    assert json.loads(key_file.read_text())["secret"][:16] not in everything
    assert "human" not in printed + parsed.text
    assert "--force" in run(table, "--key", key_file, "--out", page, status=2)[1]
    assert "Add --model" in run(table, "--key", key_file, "--temperature", 1, status=2)[1]
    assert run("-", "--key", key_file, stdin=rows[0])[0].startswith("standard input: marked")
