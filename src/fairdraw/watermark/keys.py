"""Watermark keys, and the file that holds one."""

import base64
import hashlib
import json
import logging
import os
import secrets
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from fairdraw.errors import UserError, require_between
from fairdraw.files.atomic import atomic_path, refuse_overwrite
from fairdraw.files.hub import read_model_json, text_model_folder
from fairdraw.files.tokenizer import Tokenizer, Vocabulary
from fairdraw.watermark.scores import AesScores, Scores, TableScores

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]

FORMAT, VERSION = "fairdraw key", 1
DEFAULT_LAYERS, DEFAULT_WIDTH = 30, 4
MAX_WIDTH = 16
_MAX_BYTES = 1 << 27


class Key:
    """A secret with its settings and a copy of its tokenizer. Printing it shows no secret."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._matching: WeakSet[Vocabulary] = WeakSet()
        self.model: str = fields["model"]
        self.scheme: str = fields["scheme"]
        width = fields["context_width"]
        self.scores: Scores
        if self.scheme == "transformers":
            table = np.frombuffer(_unpack(fields["table"]), np.uint8)
            self.scores = TableScores(fields["secret"], table, width)
        else:
            self.scores = AesScores(bytes.fromhex(fields["secret"]), fields["layers"], width)

    @cached_property
    def fingerprint(self) -> str:
        """Tells keys apart, and a damaged file from a sound one."""
        return _fingerprint(self._fields)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_json(_unpack(self._fields["tokenizer"]).decode())

    def __repr__(self) -> str:
        return f"Key({self.fingerprint})"

    def renewed(self, secret: bytes | None = None) -> "Key":
        """A key with these settings and another secret; by default, a new one."""
        self.require_own("Drawing other keys")
        key = Key(self._fields | {"secret": (secret or secrets.token_bytes(32)).hex()})
        key.vocabulary = self.vocabulary
        return key

    def require_own(self, purpose: str) -> None:
        if self.scheme == "transformers":
            raise UserError(
                f"{purpose} needs scores that are independent between contexts, which those of "
                "transformers are not. With this key, use the text-only test."
            )

    def require_for(self, model: str, tokenizer: Vocabulary) -> None:
        if tokenizer not in self._matching and not tokenizer.matches(self.vocabulary):
            raise UserError(
                f"The key is for the tokenizer of {self.model}, and {model} has another. Choose "
                "a model with that tokenizer, or make a key for this one with `fairdraw keygen`."
            )
        self._matching.add(tokenizer)

    def save(self, path: Source, force: bool = False) -> None:
        """Write a file that only its owner can read."""
        _check_output(Path(path), force)
        header = {"format": FORMAT, "version": VERSION, "fingerprint": self.fingerprint}
        with atomic_path(Path(path)) as staged:
            staged.touch(mode=0o600)
            staged.write_text(json.dumps(header | self._fields, indent=1) + "\n", encoding="ascii")


def _check_output(path: Path, force: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file for the key.")
    refuse_overwrite(path, force)


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def _fingerprint(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def _new_key(model: Source, fields: dict[str, Any], out: Source | None, force: bool) -> Key:
    if out is not None:
        _check_output(Path(out), force)
    # The copy keeps marked texts detectable if the model changes or disappears.
    tokenizer = Tokenizer(text_model_folder(name := os.fspath(model), weights=False))
    key = Key(fields | {"model": name, "tokenizer": _pack(tokenizer.to_json().encode())})
    if out is not None:
        key.save(out, force)
    return key


def keygen(
    model: Source,
    out: Source | None = None,
    *,
    layers: int | None = None,
    context_width: int | None = None,
    force: bool = False,
) -> Key:
    """A new key for every model with the tokenizer of `model`, saved at `out` if that is given.

    Args:
        layers: More layers give a stronger mark, and less varied answers to one prompt.
        context_width: The tokens that decide the next one's scores. Fewer survive edits better,
            and repeat more often.
    """
    require_between("--layers", layers, 1, 32)
    require_between("--context-width", context_width, 1, MAX_WIDTH)
    fields = {"scheme": "aes-256-ctr", "secret": secrets.token_hex(32)}
    sizes = {"layers": layers or DEFAULT_LAYERS, "context_width": context_width or DEFAULT_WIDTH}
    return _new_key(model, fields | sizes, out, force)


def key_from_transformers(
    model: Source,
    config: Any,
    out: Source | None = None,
    *,
    device: str = "cpu",
    force: bool = False,
) -> Key:
    """The key with the scores of a `SynthIDTextWatermarkingConfig`.

    Args:
        config: The object, or a JSON file of it or of a generation config that holds it.
        device: Where the texts were marked: transformers draws other scores on a GPU.
    """
    from transformers import SynthIDTextWatermarkingConfig

    if isinstance(config, str | os.PathLike):
        path = Path(config).resolve(strict=True)
        config = read_model_json(str(path.parent), [path.name]) or {}
        config = config.get("watermarking_config", config)
    try:
        if isinstance(config, dict):
            config = SynthIDTextWatermarkingConfig(**config)
        config.validate()
        layer_keys, width = [int(each) for each in config.keys], config.ngram_len - 1
        table = config.construct_processor(1, device).sampling_table.byte().numpy(force=True)
    except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError):
        raise UserError(  # without the cause, whose text may hold the secret
            "transformers cannot use that as a SynthIDTextWatermarkingConfig, with `keys` and "
            f"`ngram_len`, on the device {device!r}. Check both."
        ) from None
    require_between("The number of keys", len(layer_keys), 1, 64)
    require_between("ngram_len", width + 1, 2, MAX_WIDTH + 1)
    fields = {"scheme": "transformers", "secret": layer_keys, "table": _pack(table.tobytes())}
    return _new_key(model, fields | {"layers": len(layer_keys), "context_width": width}, out, force)


def load_key(path: Source) -> Key:
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"There is no key file {path}. Make one with `fairdraw keygen`.")
    try:
        fields = json.loads(path.read_bytes()) if path.stat().st_size < _MAX_BYTES else None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
        raise UserError(f"{path} is not a whole fairdraw key. Check the path, or restore the file.")
    if isinstance(version := fields.pop("version", None), int) and version > VERSION:
        raise UserError(f"{path} has the newer format version {version}. Upgrade fairdraw.")
    # A changed secret would otherwise find no evidence in any text, in silence.
    if fields.pop("fingerprint", None) != _fingerprint(fields):
        raise UserError(f"{path} has been edited or damaged. Restore it from a copy.")
    if os.name == "posix" and path.stat().st_mode & 0o044:
        log.warning("Others can read the key %s. Run chmod 600 on it.", path)
    return Key(fields)


def as_key(key: Key | Source) -> Key:
    return key if isinstance(key, Key) else load_key(key)
