"""Labels of any type as indices into class names."""

import logging
import unicodedata

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files.names import listing, natural_key

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000


def index_classes(labels: np.ndarray) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Int64 indices and naturally ordered names. One class alone counts as none."""
    values, inverse = np.unique(labels, return_inverse=True)
    if len(values) > min(MAX_CLASSES, max(100, len(labels) // 2)):
        raise UserError(
            f"The labels give {len(values):,} classes for {len(labels):,} examples. Classes need "
            f"two examples each on average, and at most {MAX_CLASSES:,} are allowed. "
            "Use other labels, or pass --no-classes."
        )
    texts = [_class_name(value) for value in values.tolist()]
    names = sorted(set(texts), key=natural_key)
    if len(names) < 2:
        log.info("Every example has the same label, so there are no classes.")
        return None, ()
    log.info("%d classes: %s.", len(names), listing(names))
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(
            unicodedata.normalize("NFKC", name).casefold().rstrip("."), name
        )
        if other != name:
            log.warning("%r and %r are two classes. If they are one, spell it alike.", other, name)
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[text] for text in texts], np.int64)[inverse], tuple(names)


def _class_name(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    # macOS stores accents as separate characters, which nobody types after --class.
    return unicodedata.normalize("NFC", text)
