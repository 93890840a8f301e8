"""Turning tokens into text as they come, in whole characters and up to a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_UNFINISHED = "\ufffd"
_LEAD_IN = 8


class TextStream:
    """Text that is given out is final: whatever might begin a stop string is held back.

    A token's text can depend on the one before, as a leading space does. `before` holds the tokens
    that this text continues, if it does.
    """

    def __init__(self, decode: Decode, stop: Sequence[str], before: Sequence[int] = ()) -> None:
        self._decode, self._stop = decode, stop
        endings = (list(before[-size:]) for size in range(1, _LEAD_IN + 1))
        whole = (each for each in endings if (text := decode(each)) and _UNFINISHED not in text)
        # Only a window is decoded: the last tokens that made whole characters, and those since.
        self._window = next(whole, [])
        self._settled, self._read = len(self._window), len(decode(self._window))
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded.rstrip(_UNFINISHED)
        text, new = self._held + whole[self._read :], len(whole) > self._read
        self._read = max(self._read, len(whole))
        if new and whole == decoded:
            del self._window[: self._settled]
            self._settled, self._read = len(self._window), len(self._decode(self._window))

        if found := [place for stop in self._stop if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        doubtful = (
            place
            for place in range(len(text))
            if any(stop.startswith(text[place:]) for stop in self._stop)
        )
        final = next(doubtful, len(text))
        self._held = text[final:]
        return text[:final]

    def close(self) -> str:
        """What was held back. The bytes of an unfinished character are dropped."""
        held, self._held = self._held, ""
        return held


def token_texts(decode: Decode, tokens: Sequence[int], before: Sequence[int] = ()) -> list[str]:
    """The text of each token. A character that several share goes to the last of them."""
    return [*map(TextStream(decode, (), before).push, tokens)]
