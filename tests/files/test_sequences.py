import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.files.sequences import Pairs, kind_of, read_corpus, read_pairs
from fairdraw.files.symbols import (
    UNKNOWN,
    build_symbols,
    describe_symbols,
    fit_symbols,
    usual_vocabulary,
)

PROSE = "First, a line.\nThen, in 1599, another; and more.\n\n模型读的是词元。 <unk> [MASK]\n" * 30


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("play.txt", PROSE, "text"),
        ("notes.MD", "1 2\n3 4\n", "text"),
        ("points.txt", "1.5 2\n3 4\n5 6\n", None),
        ("birds.txt", "kind\tmass\nowl\t900\ntit\t18\n", None),
        ("column.txt", "x\n1.5\n2.5\n", None),
        ("pairs.txt", "source\ttarget\ncat\tK AE T\n", "pairs"),
        ("pairs.csv", "Words\n\nSource;Target\ncat;K AE T\ndog;D AO G\n", "pairs"),
        ("texts.jsonl", '{"text": "One.", "id": 1}\n', "text"),
        ("iris.csv", "width,target\n1.5,0\n", None),
    ],
)
def test_the_kind_of_data_follows_from_its_content(tmp_path, name, content, kind):
    (tmp_path / name).write_text(content, "utf-8")
    assert kind_of(tmp_path / name) == kind


def test_a_folder_of_captioned_images_is_no_corpus(tmp_path):
    for name in ("b.txt", "a.txt"):
        (tmp_path / name).write_bytes(f"\ufeff{name}\r\n".encode())
    assert (kind_of(tmp_path), read_corpus(tmp_path).text) == ("text", "a.txt\n\nb.txt")
    (tmp_path / "a.png").touch()
    assert kind_of(tmp_path) is None
    (tmp_path / "a.png").rename(tmp_path / "data.csv")
    (tmp_path / "b.txt").unlink()
    assert kind_of(tmp_path) is None  # nor is a table with its notes


def test_pairs_keep_words_that_look_missing_and_pass_over_empty_ones(tmp_path):
    (path := tmp_path / "words.tsv").write_text(
        "source\ttarget\nnan\tN AE N\nnull\t N AH L \nx\t\n"
    )
    assert read_pairs(path) == Pairs(["nan", "null"], ["N AE N", "N AH L"])
    assert read_pairs(path, ["target", "source"]).targets == ["nan", "null"]
    (path := tmp_path / "lists.jsonl").write_text('{"source": 12, "target": ["one", "two"]}\n')
    assert read_pairs(path) == Pairs(["12"], ["one two"])
    with pytest.raises(UserError, match="no column 'text'"):
        read_corpus(path)


def test_cut_and_endless_files_are_refused(tmp_path):
    (path := tmp_path / "cut.txt.gz").write_bytes(gzip.compress(PROSE.encode())[:-20])
    with pytest.raises(UserError, match="cut short"):
        read_corpus(path)
    for name, size, message in (("a.txt", 5e9, "over the limit"), ("a.csv", 1.1e8, "has a line")):
        with (tmp_path / name).open("wb") as file:
            file.truncate(int(size))
        with pytest.raises(UserError, match=message):
            read_corpus(tmp_path / name)


SYMBOLS = [build_symbols(describe_symbols(fit_symbols([PROSE], x))) for x in ("characters", "50")]


@given(st.lists(st.text(PROSE + "☃\t\ufffd"), min_size=1, max_size=3), st.sampled_from(SYMBOLS))
def test_tokens_give_their_text_back_but_for_unseen_characters(texts, symbols):
    rows, start = symbols.encode(texts), 0
    for text, length in zip(texts, rows.lengths, strict=True):
        tokens, start = rows.tokens[start : start + length].tolist(), start + length
        assert symbols.decode(tokens) == "".join(x if x in PROSE else UNKNOWN for x in text)


def test_subwords_are_shorter_and_each_is_whole_characters():
    characters, subwords = SYMBOLS
    assert len(subwords.encode([PROSE]).tokens) < len(characters.encode([PROSE]).tokens) / 2
    assert all(subwords.decode([token]) in PROSE for token in range(1, len(subwords)))


def test_each_side_of_a_pair_gets_the_vocabulary_that_suits_it():
    assert usual_vocabulary(["K AE T", "T AE K"] * 50) == "words"
    assert usual_vocabulary([f"word{n}" for n in range(100)]) == "characters"
    assert (
        usual_vocabulary([f"A longer sentence, which has the number {n}." for n in range(100)])
        == "subwords"
    )
