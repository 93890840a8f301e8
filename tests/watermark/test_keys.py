import hmac
import json
import os
import struct

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.watermark import detect, load_key
from fairdraw.watermark.evidence import score_tokens
from fairdraw.watermark.scores import AesScores

SECRET = bytes(range(32))
ids = st.integers(0, 2**18)


def word_as_documented(context, token):
    first, second = (
        algorithms.AES(hmac.digest(SECRET, b"fairdraw watermark " + name, "sha256"))
        for name in (b"context", b"stream")
    )
    message = struct.pack(f"<{len(context)}I", *context) + bytes(-4 * len(context) % 16)
    tag = Cipher(first, modes.CBC(bytes(16))).encryptor().update(message)[-16:]
    stream = Cipher(second, modes.CTR(tag[:12] + bytes(4))).encryptor().update(bytes(4 * token + 4))
    return int.from_bytes(stream[-4:], "little")


@given(st.lists(ids, min_size=1, max_size=16), ids, st.integers(1, 32))
def test_scores_follow_the_documented_construction(context, token, layers):
    scores, wanted = AesScores(SECRET, layers, len(context)), word_as_documented(context, token)
    assert scores.at(np.uint32([context]), np.uint32([token]))[0] == wanted % 2**layers
    assert scores.every(context, token + 1)[-1] == wanted % 2**layers


@pytest.mark.parametrize(
    ("context", "token", "word"),
    [
        ([0, 0, 0, 0], 0, 0xC50FF359),
        ([1, 2, 3, 4], 49151, 0xEF3AB0F6),
        ([151935], 7, 0x83B8FB24),
        ([9, 8, 7, 6, 5, 4], 1000, 0x2B90A57A),
    ],
)
def test_scores_never_change(context, token, word):
    assert (
        AesScores(SECRET, 32, len(context)).at(np.uint32([context]), np.uint32([token]))[0] == word
    )


def test_a_text_marked_with_a_version_1_key_is_still_found(key_file):
    marked = "OICBWNLHWFTRBAWMLDAAGQWDMTVYJKHMLTFSOGPZHCQJFNUEENIWMAFYVJNFQLISUIEZND"
    assert detect(marked, key_file).p_value < 1e-20


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=30), min_size=1, max_size=4), st.integers(1, 5)
)
def test_each_context_of_a_text_is_scored_once(texts, width):
    scores = AesScores(SECRET, 32, width)
    for text, scored in zip(texts, score_tokens(scores, texts), strict=True):
        firsts = {}
        for place in range(width, len(text)):
            firsts.setdefault(tuple(text[place - width : place]), place)
        assert scored.places.tolist() == list(firsts.values())
        assert scored.words.tolist() == [
            word_as_documented(c, text[at]) for c, at in firsts.items()
        ]


def test_a_saved_key_is_private_and_whole(key, tmp_path):
    (new := key.renewed()).save(path := tmp_path / "key")
    secret = json.loads(path.read_text())["secret"]
    assert len(bytes.fromhex(secret)) == 32
    assert os.name != "posix" or path.stat().st_mode & 0o777 == 0o600
    assert load_key(path).fingerprint == new.fingerprint != key.fingerprint
    assert secret[:8] not in repr(new) + repr(new.scores)
    with pytest.raises(UserError, match="--force"):
        key.save(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not a whole fairdraw key"),
        (lambda text: text.replace('"secret": "00', '"secret": "10'), "edited or damaged"),
        (lambda text: text.replace('"layers": 30', '"layers": 20'), "edited or damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade"),
        (lambda text: "[]", "not a whole fairdraw key"),
    ],
)
def test_a_damaged_key_is_refused_without_showing_it(key_file, tmp_path, damage, message):
    (tmp_path / "key").write_text(damage(key_file.read_text()))
    with pytest.raises(UserError, match=message) as caught:
        load_key(tmp_path / "key")
    assert SECRET.hex()[4:20] not in str(caught.value)
    assert caught.value.__context__ is None
