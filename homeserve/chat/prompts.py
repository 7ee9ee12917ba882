"""Turn a chat, raw or fill-in-the-middle request into its tokens, its grammar and its reply format."""

from collections.abc import Sequence
from dataclasses import replace

from homeserve.chat.chat_prompts import ChatPrompter
from homeserve.chat.constraints import answer_schema, reply_grammar, strict_schemas
from homeserve.chat.reply import Prepared, ReplyFormat
from homeserve.chat.requests import AnsweredChat, ChatRequest, InfillRequest, RawRequest, TextRequest
from homeserve.chat.stops import checked_stops
from homeserve.chat.template import ChatTemplate
from homeserve.chat.truncation import ContextLimit, reply_room_tokens
from homeserve.chat.vocabulary import Encoder, Vocabulary, map_strings, valid_unicode
from homeserve.values.errors import RequestError
from homeserve.values.jobs import NextTurn, Prompt

# The text around the cursor changes at every keystroke and must be recomputed, so it is kept short.
_CURSOR_WINDOW_TOKENS = 2048
_SUFFIX_SHARE = 1 / 4
# Text beyond this is cut before it is tokenized, so that a huge file costs no more than a large one.
_MOST_CHARS_PER_TOKEN = 16
_SNIPPET_RULE = "\n\n--- snippet ---\n\n"


class Prompter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        context_tokens: int,
        template: ChatTemplate,
        tool_template: ChatTemplate | None = None,
    ) -> None:
        """`tool_template` is the second template that some models have, for conversations with tools."""
        templates = (template, tool_template or template)
        self._vocabulary = vocabulary
        self._encoder = Encoder(
            vocabulary, [text for each in templates for text in (each.source, *each.markers)]
        )
        self._limit = ContextLimit(context_tokens, self._encoder)
        self._infill = InfillPrompter(vocabulary, self._encoder)
        self._chat, self._tool_chat = (
            ChatPrompter(each, vocabulary, self._encoder, self._limit) for each in templates
        )

    def prepare(self, request: TextRequest) -> Prepared:
        match request := map_strings(request, valid_unicode):
            case ChatRequest():
                return self._chat_prompter(request).prepare(request)
            case InfillRequest():
                return self._prepare_infill(request)
            case RawRequest():
                return self._prepare_raw(request)

    def count(self, request: ChatRequest) -> int:
        """Count the tokens of the whole conversation, whether or not it fits."""
        return self._chat_prompter(request).count(map_strings(request, valid_unicode))

    def next_turn(self, chat: AnsweredChat) -> NextTurn:
        return self._chat_prompter(chat.request).next_turn(map_strings(chat, valid_unicode))

    def _chat_prompter(self, request: ChatRequest) -> ChatPrompter:
        return self._tool_chat if request.tools and request.tool_choice != "none" else self._chat

    def _prepare_infill(self, request: InfillRequest) -> Prepared:
        room_tokens = self._limit.tokens - reply_room_tokens(self._limit.tokens, request.reply_tokens)
        tokens, cut = self._infill.cut_to_fit(request, room_tokens)
        reply = ReplyFormat(checked_stops(request.stop), least_indent=request.least_indent)
        nameless = self._vocabulary.file_token is None and any(file.name for file in request.files)
        ignored = ("input_extra.filename",) if nameless else ()
        return Prepared(self._raw_prompt(tokens), reply_format=reply, truncated=cut, ignored=ignored)

    def _prepare_raw(self, request: RawRequest) -> Prepared:
        if not isinstance(request.prompt, str):
            tokens = self._given_tokens(request.prompt)
        elif request.suffix or (request.suffix is not None and self._vocabulary.fill_in_middle):
            self._limit.check_sample(request.prompt + request.suffix)
            tokens = self._infill.whole(request.prompt, request.suffix)
        else:
            self._limit.check_sample(request.prompt)
            tokens = self._encoder.encode_prompt(request.prompt)
        if not tokens:
            if self._vocabulary.bos is None:
                raise RequestError("The prompt is empty. Send some text.", param="prompt")
            tokens = [self._vocabulary.bos]
        self._limit.check(len(tokens))
        reply = ReplyFormat(checked_stops(request.stop), schema=answer_schema(request.schema))
        if request.strict:
            reply = replace(reply, strict=strict_schemas(request.schema))
        grammar = None if reply.schema is None else reply_grammar(reply, self._vocabulary.tags())
        return Prepared(self._raw_prompt(tokens), grammar, reply)

    def _raw_prompt(self, tokens: list[int]) -> Prompt:
        return Prompt(tuple(tokens), public_tokens=int(tokens[0] == self._vocabulary.bos))

    def _given_tokens(self, tokens: Sequence[int]) -> list[int]:
        size = self._vocabulary.size
        if (bad := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise RequestError(f"There is no token {bad}: ids run from 0 to {size - 1:,}.", param="prompt")
        return self._encoder.with_one_bos(list(tokens))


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
        return self._encoder.encode(self._encoder.escape(text), continuing=True)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]
