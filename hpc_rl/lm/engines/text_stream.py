"""The text of tokens that arrive one at a time, and the stop strings in it."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

# Held tokens are decoded again with each new one, so their number needs a limit. This many in a row
# with no text come only from a broken model.
_MAX_HELD_TOKENS = 32


class TextStream:
    """Decodes tokens one at a time. `before` are earlier tokens, which only give context.

    A token's text depends on the token before it, and may be half a character. `DecodeStream` of
    `tokenizers` does this only for fast tokenizers, and never shows the text that it holds back,
    which `StopFinder` and the end of a stream need.
    """

    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._before = list(before)
        self._held: list[int] = []
        # The text of the tokens that are held back, which later ones may change.
        self.rest = ""

    def add(self, token: int) -> str:
        """Returns the text that no later token can change."""
        self._held.append(token)
        piece = self._decode(self._before + self._held)[len(self._decode(self._before)) :]
        is_unsure = not piece or piece.endswith("\N{REPLACEMENT CHARACTER}")
        if is_unsure and len(self._held) < _MAX_HELD_TOKENS:
            self.rest = piece
            return ""
        self._before, self._held, self.rest = self._held if piece else self._before, [], ""
        return piece


class StopFinder:
    """Finds the token that completes one of the stop strings."""

    def __init__(self, stop: Sequence[str], text: TextStream) -> None:
        self.found = False
        self._stop = stop
        self._text = text
        # The end of the text so far, as long as the longest stop string.
        self._tail = ""
        self._reach = max(map(len, stop), default=0)

    def add(self, token: int) -> bool:
        """Returns whether a stop string has now been completed."""
        if self._stop:
            certain = self._tail + self._text.add(token)
            # A token may complete the string and go on with half of another character.
            self.found = any(each in certain + self._text.rest for each in self._stop)
            self._tail = certain[-self._reach :]
        return self.found
