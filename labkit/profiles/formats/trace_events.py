"""The events of a Chrome trace, one at a time: all at once they take ten times the file's size."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from labkit.errors import InputError
from labkit.text_files import quoted

Event = dict[str, Any]

MAX_BYTES = 2**30

_CHUNK_CHARS, _TAIL_CHARS = 2**18, 2**12
_BETWEEN_EVENTS = re.compile(r"\}\s*,\s*\{")
# A value that ends or fails this near the end of what has been read may go on in the next chunk.
_LONGEST_TOKEN_CHARS = len("-Infinity")
_START = re.compile(r'\s*(\[\s*([{\]]|$)|\{\s*(["}]|$))')  # a folded stack may begin "[unknown]"
# Writers that append events leave a comma after the last, and a killed one may leave zeros.
_GAP = re.compile(r"[\s,\0]*")


def is_json(head: str) -> bool:
    return _START.match(head) is not None


class _CutOff(Exception):
    pass


class Events:
    """From a bare array, or an object with `traceEvents`. The attributes are set at the end."""

    def __init__(self, stream: TextIO) -> None:
        self.cut_off = False
        self.speedscope: dict[str, Any] = {}  # the keys of that format, which has no such events
        self._stream = stream
        self._text, self._at, self._lines_before = "", 0, 0
        self._decode = json.JSONDecoder(strict=False).raw_decode  # names may hold raw tabs

    def __iter__(self) -> Iterator[Event]:
        try:
            yield from self._array() if self._peek() == "[" else self._object()
        except _CutOff:
            self.cut_off = True
            return
        try:
            self._peek()
        except _CutOff:
            return
        raise self._damage("more follows the end of the trace", self._at)

    def _object(self) -> Iterator[Event]:
        self._at += 1
        found = False
        while self._peek() != "}":
            key = self._value()
            if self._peek() != ":":
                raise self._damage("a colon is missing", self._at)
            self._at += 1
            if self._peek() == "[" and key == "traceEvents":
                found = True
                yield from self._array()
            elif key in ("shared", "profiles"):
                self.speedscope[key] = self._value()
            else:
                self._value()
        self._at += 1
        if not found and "profiles" not in self.speedscope:
            raise InputError("it is JSON, but has no list of traceEvents or speedscope's profiles")

    def _array(self) -> Iterator[Event]:
        self._at += 1
        tried = None
        while self._peek() != "]":
            events = []
            if tried is not self._text:
                tried, events = self._text, self._whole_events()
            for event in events or [self._value()]:
                if type(event) is not dict:
                    raise InputError(f"one of its events is not an object: {quoted(event)}")
                yield event
        self._at += 1

    def _whole_events(self) -> list[Any]:
        """Nearly all the chunk's events in one call, which is twice as fast as one by one.

        If the guess at an event's end is wrong, what comes before it does not parse as a list.
        """
        tail = _BETWEEN_EVENTS.search(self._text, max(self._at, len(self._text) - _TAIL_CHARS))
        if tail is not None:
            with contextlib.suppress(ValueError, RecursionError):
                events, end = self._decode(text := f"[{self._text[self._at : tail.start() + 1]}]")
                if end == len(text):
                    self._at = tail.start() + 1
                    return events
        return []

    def _peek(self) -> str:
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_on():
                raise _CutOff

    def _value(self) -> Any:
        while True:
            near_end = len(self._text) - _LONGEST_TOKEN_CHARS
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = len(self._text.rstrip("\0\n ")) - _LONGEST_TOKEN_CHARS
                if error.pos < near_end and not error.msg.startswith("Unterminated string"):
                    raise self._damage(error.msg.removesuffix(" at").lower(), error.pos) from None
                if not self._read_on():
                    raise _CutOff from None
            except RecursionError:
                raise self._damage("it nests too deeply", self._at) from None
            except ValueError:
                raise self._damage("a number is too long", self._at) from None
            else:
                if end < near_end or not self._read_on():
                    self._at = end
                    return value

    def _read_on(self) -> bool:
        # At least as much again, so that a huge value is not parsed once for every chunk.
        more = self._stream.read(max(_CHUNK_CHARS, len(self._text) - self._at))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _damage(self, cause: str, at: int) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return InputError(f"its JSON is damaged on line {line}: {cause}")
