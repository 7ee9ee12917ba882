"""The prompt that asks a code model for the text between two others."""

from collections.abc import Sequence

from homeserve.chat.requests import InfillRequest
from homeserve.chat.vocabulary import Encoder, Vocabulary
from homeserve.values.errors import RequestError

# The text around the cursor changes at every keystroke and must be recomputed, so it is kept short.
_CURSOR_WINDOW_TOKENS = 2048
_SUFFIX_SHARE = 1 / 4
# Text beyond this is cut before it is tokenized, so that a huge file costs no more than a large one.
_MOST_CHARS_PER_TOKEN = 16
_SNIPPET_RULE = "\n\n--- snippet ---\n\n"


class InfillPrompter:
    """Builds fill-in-the-middle prompts, which ask a code model for the text at an editor's cursor."""

    def __init__(self, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self._vocabulary = vocabulary
        self._encoder = encoder

    def whole(self, prefix: str, suffix: str) -> list[int]:
        return self._assemble([], self._plain(prefix), self._plain(suffix))

    def cut_to_fit(self, request: InfillRequest, limit_tokens: int) -> tuple[list[int], bool]:
        """Keep the prefix's end, the suffix's start and the newest files. Also return whether any was cut."""
        room = max(0, limit_tokens - len(self._assemble([], [], [])))
        window = min(room, _CURSOR_WINDOW_TOKENS)
        most_chars = _MOST_CHARS_PER_TOKEN * (window + 1)
        prefix, suffix = self._plain(request.prefix[-most_chars:]), self._plain(request.suffix[:most_chars])
        kept_suffix = suffix[: max(int(window * _SUFFIX_SHARE), window - len(prefix))]
        kept_prefix = _last(prefix, window - len(kept_suffix))
        # The files' room does not depend on the text around the cursor, so they stay cached as it changes.
        files, files_cut = self._files(request, room - window)
        cut = files_cut or len(kept_prefix) + len(kept_suffix) < len(prefix) + len(suffix)
        return self._assemble(files, kept_prefix, kept_suffix), cut

    def _files(self, request: InfillRequest, room_tokens: int) -> tuple[list[int], bool]:
        repository, separator = self._vocabulary.repository_token, self._vocabulary.file_token

        def heading(name: str) -> list[int]:
            return self._plain(_SNIPPET_RULE) if separator is None else [separator, *self._plain(f"{name}\n")]

        opening = [] if repository is None else [repository, *self._plain("project\n")]
        tokens = heading("filename")
        for index, file in enumerate(reversed(request.files)):
            name = heading(file.name[:256] or "tmp")
            left = room_tokens - len(opening) - len(name) - len(tokens)
            if left <= 0:
                return (opening + tokens if index else []), True
            text = self._plain(file.text[-_MOST_CHARS_PER_TOKEN * (left + 1) :])
            tokens = name + _last(text, left) + tokens
            if len(text) > left:
                return opening + tokens, True
        return (opening + tokens if request.files else []), False

    def _assemble(self, files: Sequence[int], prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        if not self._vocabulary.fill_in_middle:
            raise RequestError(
                "This model has no fill-in-the-middle tokens. Leave out `suffix`, or serve a code model.",
                param="suffix",
            )
        before, after, middle = self._vocabulary.fill_in_middle
        return self._encoder.with_one_bos([*files, before, *prefix, after, *suffix, middle])

    def _plain(self, text: str) -> list[int]:
        return self._encoder.encode(self._encoder.seal(text), continuing=True)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]
