import csv
import gzip
import json

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.files import tables
from fairdraw.files.datasets import read_dataset
from fairdraw.files.numbers import as_numbers
from fairdraw.files.tables import find_column, scan_table

CLEAN = "x,y,kind\n1.5,2000,a\n-3.25,4,b\n5,1234567.5,a\n"
VALUES = [[1.5, 2000], [-3.25, 4], [5, 1234567.5]]


@pytest.fixture
def save(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


SAVED_FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace(",a", ",forêt d'été").encode("cp1252"),
    "title": "Results\n" + CLEAN,
    "title and gap": "Results,,\n,,\n" + CLEAN,
    "details": "Exported,2024-05-01\nRows,3\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "fence": f"```csv\n{CLEAN}```\n",
    "empty rows": CLEAN.replace("a\n", "a\n\n  \n,,\n"),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace(" b", ' "b, c"'),
    "inches": CLEAN.replace(",b", ',5" nail'),
    "decimal commas": "x;y;kind\n1,5;2.000;a\n-3,25;4;b\n5;1.234.567,5;a\n",
    "thousands": 'x,y,kind\n1.5,"2,000",a\n−3.25,4,b\n5,"1,234,567.5",a\n',
    "spaced thousands": "x;y;kind\n1,5;2 000;a\n-3,25;4;b\n5;1\u202f234\u202f567,5;a\n",
    "pandas index": ",x,y\n7,1.5,2000\n2,-3.25,4\n4,5,1234567.5\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(save, form):
    data = read_dataset(save(SAVED_FORMS[form], "my [1] table.CSV"))
    assert (data.columns, data.examples.tolist()) == (("x", "y"), VALUES)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("5.1,3.5,setosa\n4.9,3,setosa\n", [[5.1, 3.5], [4.9, 3]]),
        ("1,NA\n3,4\n5,6\n", [[3, 4], [5, 6]]),
        ("# x y\n1e-1  2\n3 4\n", [[0.1, 2], [3, 4]]),
        ("0,1\n0.5,1.5\n2.5,3.5\n", [[0.5, 1.5], [2.5, 3.5]]),
        ("land,2019,2020\na,1,2\nb,3,4\n", [[1, 2], [3, 4]]),
        ("x\n1,5\n2,25\n", [[1.5], [2.25]]),
        ("x\n1,5\n2,25\n\n\n", [[1.5], [2.25]]),
        ("7\n8\n", [[7], [8]]),
        ("a,,c\n1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("a,a,*,^a.*$\n1,2,3,4\n", [[1, 2, 3, 4]]),
        ('"a" "b"\n1 2\n3 4\n', [[1, 2], [3, 4]]),
    ],
)
def test_a_header_is_told_from_data(save, text, values):
    assert read_dataset(save(text)).examples.tolist() == values


def test_every_format_gives_the_same_data(save, tmp_path):
    frame = pl.DataFrame({"x": [1e-12, 1 / 8, 2.5], "t": [1.7e12 + 1, 1.7e12, 3], "k": list("aba")})
    frame.write_csv(tmp_path / "t.csv")
    frame.write_ndjson(tmp_path / "t.jsonl")
    frame.write_parquet(tmp_path / "t.parquet")
    save(gzip.compress(frame.write_csv().encode()), "t.csv.gz")
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        book.add_worksheet("blank")
        sheet = book.add_worksheet("data")
        sheet.write(1, 1, "A title")
        for row, cells in enumerate([frame.columns, (), *frame.rows()], start=3):
            sheet.write_row(row, 1, cells)
    for path in tmp_path.iterdir():
        data = read_dataset(path, labels="K")
        assert data.examples.dtype == np.float64
        assert data.examples.tolist() == frame.drop("k").to_numpy().tolist(), path.name
        assert (data.labels.tolist(), data.class_names) == ([0, 1, 0], ("a", "b"))


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_written_floats_come_back_exactly(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("floats") / "t.csv"
    path.write_text("x;y\n" + "".join(f"0,5;{value!r}\n".replace(".", ",") for value in values))
    assert read_dataset(path).examples[:, 1].tolist() == values


@given(st.lists(st.text('ab ,;"\n\t1', min_size=1), min_size=1, max_size=5))
def test_quoted_text_comes_back_exactly(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("texts") / "t.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("n", "prompt"), *enumerate(texts)])
    assert scan_table(path).collect()["prompt"].to_list() == texts


def test_text_pairs_keep_their_words_and_quotes(save):
    rows = [("nan", "null"), ('"Hi," she said', "NA "), ("one, two", "un, deux")]
    path = save("source\ttarget\n" + "".join("\t".join(row) + "\n" for row in rows), "pairs.tsv")
    assert scan_table(path).collect().rows() == rows


def test_one_column_of_sentences_is_not_split_at_commas(save):
    prompts = ["a cat, sitting", "a dog, running", "a fox, asleep", "a hen, red"]
    table = scan_table(save("\n".join(["prompt", *prompts])))
    assert table.collect().to_dict(as_series=False) == {"prompt": prompts}


def test_one_column_of_quoted_sentences_loses_its_quotes(save):
    table = scan_table(save('prompt\n"a cat, sitting"\n"a ""dog"""\nfox\n'))
    assert table.collect()["prompt"].to_list() == ["a cat, sitting", 'a "dog"', "fox"]


def test_json_lines_keep_nested_messages_and_late_keys(save):
    messages = [{"role": "user", "content": "é"}]
    records = [{"messages": messages}] * 150 + [{"messages": messages, "score": 1}]
    path = save("\n".join(map(json.dumps, records)).encode("utf-8-sig"), "chat.jsonl")
    assert scan_table(path).collect().row(-1) == (messages, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_longer_than_the_encoding_sample_is_read_whole(save, monkeypatch, encoding):
    monkeypatch.setattr(tables, "SAMPLE_BYTES", 101)
    path = save(("n,word\n" + "1,plain\n" * 50 + "2,café\n").encode(encoding))
    assert scan_table(path).collect().row(-1) == ("2", "café")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "°C", "€5", "São Paulo"])
def test_a_lone_accent_or_symbol_survives(save, encoding, word):
    table = scan_table(save(f"{word},y\n1,{word}\n2,b\n".encode(encoding))).collect()
    assert (table.columns[0], table[0, "y"]) == (word, word)


def test_a_named_column_that_is_empty_stays_and_reads_as_missing(save):
    table = scan_table(save("Human Label,score\n,1\n,2\n"))
    name = find_column(table, "human_label")
    assert table.select(as_numbers(table, name)).collect()[name].to_list() == [None, None]


def test_a_row_of_totals_is_not_an_example(save, caplog):
    data = read_dataset(save("item,x,y\n" + "a,1.5,2\n" * 10 + "Summe,15,20\n"))
    assert data.examples.tolist() == [[1.5, 2]] * 10
    assert "totals" in caplog.text


def test_nan_in_json_lines_is_missing_as_a_number_and_a_word_as_text(save):
    path = save('{"x": NaN, "word": "NaN"}\n{"x": 1.5, "word": "b"}\n', "t.jsonl")
    assert scan_table(path).collect().rows() == [(None, "NaN"), (1.5, "b")]


def test_notices_name_what_was_left_out(save, caplog):
    rows = "".join(f"{i},{7 * i},word,{'NA' if i < 2 else i / 2},{i % 3}\n" for i in range(12))
    data = read_dataset(save("n,UserID,note,x,grid\n" + rows))
    assert data.columns == ("x", "grid")
    assert len(data.examples) == 10
    for notice in ("ids: UserID, n.", "not numbers: note.", "Dropped 2 of 12 rows"):
        assert notice in caplog.text


def test_chosen_columns_keep_their_order_and_labels_follow_their_rows(save):
    path = save("id,x,class\n1,,10\n2,5,10.0\n3,6,\n4,7, 9\n")
    data = read_dataset(path, columns=["X", "id"], labels="class")
    assert data.examples.tolist() == [[5, 2], [7, 4]]
    assert (data.labels.tolist(), data.class_names) == ([1, 0], ("9", "10"))
    without = read_dataset(path, labels="class", use_classes=False)
    assert (without.columns, without.labels, len(without.examples)) == (("x",), None, 3)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", "x,y\n1,1\n2,oops\n3,3\n", {}, "row 2 of column 'y' is 'oops'"),
        ("t.csv", "x\n" + "1\n" * 2000 + "two\n", {}, "row 2001 of column 'x' is 'two'"),
        ("t.jsonl", '{"x":1}\n{"x":"a"}\n{"x":2}', {}, "row 2 of column 'x' is 'a'"),
        ("t.csv", "x,y\n1,1\n2,inf\n", {}, "row 2 of column 'y' is inf"),
        ("t.csv", "x;y\n1;1,234\n2;5\n", {}, "'1,234', where the comma could mark"),
        ("t.csv", "x;y\n1;1.5\n2;2,5\n3;3,5\n", {}, "'1.5'"),
        ("t.csv", "x,y\n1,2\n3,4\n5,6,7\n8,9\n", {}, "Line 4 .* has 3 cells"),
        ("t.csv", 'x,y\n1,2\n3,"4\n5,6\n', {}, "Line 3 .* opens a quote"),
        ("t.csv", "x,y\n1,\n,2\n", {}, "Every row has a missing value"),
        ("t.csv", "x,y\na,b\n", {}, "no column of numbers"),
        ("t.csv", "x,y\n", {}, "no rows"),
        ("t.csv", "\n\n", {}, "is empty"),
        ("t.csv", bytes(range(256)) * 4, {}, "not text"),
        ("t.csv", CLEAN, {"columns": ["z"]}, "no column 'z'. Choose from: x, y, kind"),
        ("t.csv", CLEAN, {"columns": ["kind"]}, "row 1 of column 'kind' is 'a'"),
        ("t.csv", CLEAN, {"size": (8, 8)}, "--size applies to images"),
        ("t.parquet", CLEAN, {}, "Cannot read"),
        ("t.xlsx", CLEAN, {}, "Cannot read"),
        ("t.jsonl", '{"x": 1}\n{"x": ', {}, "Line 2 .* not a valid JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(save, name, content, options, message):
    with pytest.raises(UserError, match=message):
        read_dataset(save(content, name), **options)
