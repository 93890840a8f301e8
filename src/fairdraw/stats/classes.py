"""Class names as people type them: which are the same, and which of two is counted."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import product

from fairdraw.errors import UserError
from fairdraw.files.layout import MISSING
from fairdraw.files.names import listing, natural_key, shared_start

MAX_CLASSES = 1000

_PAIRS = """
    1/0 true/false t/f yes/no y/n pass/fail passed/failed positive/negative pos/neg right/wrong
    correct/incorrect good/bad success/failure accept/reject accepted/rejected valid/invalid
    relevant/irrelevant present/absent label_1/label_0 +/- ✓/✗ ja/nein wahr/falsch oui/non vrai/faux
    sí/no verdadero/falso 是/否 真/假 对/错 正确/错误 正面/负面 正面/負面 积极/消极 好评/差评
    通过/不通过 通过/未通过 合格/不合格
"""
_POLARITY = {word: 1 - side for pair in _PAIRS.split() for side, word in enumerate(pair.split("/"))}
# These mean "no value" beside yes and no, and may be real classes beside other words.
_PERHAPS_MISSING = ("none", "-")


def is_null(value: object) -> bool:
    """None, NaN, or one of pandas' like values. A text never is."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")


def fold(value: object) -> str:
    """The same for spellings of one class, and empty for a missing value."""
    if is_null(value):
        return ""
    text = unicodedata.normalize("NFKC", str(value)).strip().removeprefix("'").casefold()
    text = text.removesuffix(".0").removesuffix(",0").rstrip(".。")
    return "" if text in MISSING and text not in _PERHAPS_MISSING else text


def polarity(value: object) -> int | None:
    """1 for such words as yes and pass, and 0 for their opposites."""
    return _POLARITY.get(fold(value))


class Classes:
    """The classes among some spellings. With `is_pair`, they are a no and a yes, in that order."""

    def __init__(self, spellings: Iterable[object]) -> None:
        found: dict[str, str] = {}
        for spelling in spellings:
            found.setdefault(fold(spelling), str(spelling).strip().removesuffix(".0"))
        found.pop("", None)
        sure = {key: name for key, name in found.items() if key not in _PERHAPS_MISSING}
        self.is_pair = bool(sure) and all(key in _POLARITY for key in sure)
        if self.is_pair:
            found = found if "+" in found and "none" not in found else sure
            self._codes = {key: _POLARITY[key] for key in found}
            sides = {self._codes[key]: name for key, name in reversed(found.items())}
            self.names = [sides.get(side) or f"not {sides[1 - side]}" for side in (0, 1)]
        else:
            keys = sorted(found, key=natural_key)
            self._codes = {key: code for code, key in enumerate(keys)}
            self.names = [found[key] for key in keys]
        if len(self.names) > MAX_CLASSES:
            raise UserError(
                f"There are over {MAX_CLASSES:,} classes, such as {listing(self.names, 4)}. Check "
                "that the labels and predictions are numbers, or names of classes."
            )

    def code(self, value: object) -> float:
        """The index of a class, or NaN for a missing value."""
        return self._codes.get(fold(value), math.nan)

    def choose(self, name: object) -> int:
        code = polarity(name) if self.is_pair else self._codes.get(fold(name))
        if code is None:
            raise UserError(f"There is no class {name!r}. Choose from: {listing(self.names)}.")
        return code

    def require_shared(self, labels: Iterable[object], predictions: Iterable[object]) -> None:
        ours, theirs = ({fold(each) for each in side} - {""} for side in (labels, predictions))
        if not self.is_pair and min(len(ours), len(theirs)) > 1 and not ours & theirs:
            raise UserError(
                f"The labels ({listing(sorted(ours), 5)}) and the predictions "
                f"({listing(sorted(theirs), 5)}) share no class. Name the classes alike."
            )


def classes_of_columns(columns: Sequence[str], labels: Iterable[object]) -> list[str]:
    """The class that each column of probabilities is for: `p_cat` is for the label `Cat`."""
    wanted = list(labels)
    head, tail = (shared_start([name[::way] for name in columns]) for way in (1, -1))
    for start, cut in product(range(head, -1, -1), range(tail, -1, -1)):
        classes = Classes(names := [name[start : len(name) - cut] for name in columns])
        joint = Classes([*names, *wanted])
        if len(classes.names) == len(joint.names) == len(columns) and all(map(fold, names)):
            return names
    raise UserError(
        f"The columns {listing(columns)} do not name all the classes of the labels "
        f"({listing(Classes(wanted).names)}). Give one for each class, named like p_CLASS."
    )
