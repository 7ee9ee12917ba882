"""Ends a reply at a stop string without letting any part of it through."""

from homeserve.chat.scanner import first_match, settled_length
from homeserve.values.errors import RequestError
from homeserve.values.jobs import MAX_STOP_CHARS, MAX_STOPS


def checked_stops(stops: tuple[str, ...]) -> tuple[str, ...]:
    stops = tuple(dict.fromkeys(stop for stop in stops if stop))
    longest = max(map(len, stops), default=0)
    if len(stops) > MAX_STOPS or longest > MAX_STOP_CHARS:
        raise RequestError(
            f"There are {len(stops):,} stop strings, the longest of {longest:,} characters; "
            f"the limit is {MAX_STOPS} of {MAX_STOP_CHARS} characters. Send fewer or shorter ones.",
            param="stop",
        )
    return stops


class StopFilter:
    def __init__(self, stops: tuple[str, ...], least_indent: int = 0) -> None:
        self._stops = stops
        self._indent = _IndentFilter(least_indent) if least_indent > 0 else None
        self._held = ""
        self.stop_string: str | None = None
        self.hit = False

    def feed(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if self._indent:
            text = self._indent.feed(text)
            self.hit = self._indent.hit
        if not self._stops:
            return text
        text = self._held + text
        if match := first_match(text, self._stops):
            self.hit, self.stop_string, self._held = True, match[1], ""
            return text[: match[0]]
        settled = len(text) if self.hit else settled_length(text, self._stops)
        self._held = text[settled:]
        return text[:settled]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class _IndentFilter:
    """Ends a code completion at the first non-blank line that is indented less than `least_indent`."""

    def __init__(self, least_indent: int) -> None:
        self._least_indent = least_indent
        self._indent = least_indent  # the first line continues at the cursor, so it always passes
        self.hit = False

    def feed(self, text: str) -> str:
        for index, character in enumerate(text):
            if character in "\r\n":
                self._indent = 0
            elif character in " \t":
                self._indent += 1
            elif self._indent < self._least_indent:
                self.hit = True
                return text[:index]
        return text
