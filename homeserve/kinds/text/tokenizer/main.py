"""The child process that holds the model's vocabulary, and no weights. It answers one question at a time."""

import ctypes
from pathlib import Path

import llama_cpp
import numpy as np
from jinja2 import TemplateSyntaxError

from homeserve.chat.prompts import Prompter
from homeserve.chat.requests import AnsweredChat
from homeserve.chat.schemas.validation import check_reply, compile_failure, unusable_schema
from homeserve.chat.template import CHATML, ChatTemplate
from homeserve.chat.vocabulary import Vocabulary
from homeserve.kinds.text.tokenizer.protocol import (
    CheckGrammar,
    CountTokens,
    LoadVocabulary,
    ModelTraits,
    Question,
    ValidateReply,
)
from homeserve.kinds.text.worker.grammar import GrammarConstraint, GrammarError
from homeserve.llama.native.library import Pointer
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import ll_tokenizer
from homeserve.process.channel import answer_questions
from homeserve.values.engine import Placement
from homeserve.values.errors import ConfigError, HomeserveError

_NO_TOKEN = -1


def read_vocabulary(vocab: Pointer) -> Vocabulary:
    def tokenize(text: str) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(vocab, data, len(data), tokens, room, False, True)
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def spelling(token: int) -> str:
        return (
            ""
            if token == _NO_TOKEN
            else llama_cpp.llama_vocab_get_text(vocab, token).decode(errors="replace")
        )

    def optional(token: int) -> int | None:
        return None if token == _NO_TOKEN else token

    size = llama_cpp.llama_vocab_n_tokens(vocab)
    control, added = {}, {}
    for token in range(size):
        kind = llama_cpp.llama_vocab_get_attr(vocab, token)
        if kind & (llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN):
            control[spelling(token)] = token
        elif kind & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED and spelling(token):
            added[spelling(token)] = token
    piece = ctypes.create_string_buffer(256)
    llama_cpp.llama_token_to_piece(vocab, tokenize("a")[0], piece, len(piece), 0, False)
    bos = llama_cpp.llama_vocab_bos(vocab)
    prefix, suffix = llama_cpp.llama_vocab_fim_pre(vocab), llama_cpp.llama_vocab_fim_suf(vocab)
    gap = (prefix, suffix, llama_cpp.llama_vocab_fim_mid(vocab))
    return Vocabulary(
        size,
        tokenize,
        control,
        added,
        bos=optional(bos),
        adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
        adds_space=piece.value.startswith(b" "),
        bos_text=spelling(bos),
        eos_text=spelling(llama_cpp.llama_vocab_eos(vocab)),
        fill_in_middle=None if _NO_TOKEN in gap else gap,
        repository_token=optional(llama_cpp.llama_vocab_fim_rep(vocab)),
        file_token=optional(llama_cpp.llama_vocab_fim_sep(vocab)),
    )


def _template(source: str, origin: Path, vocabulary: Vocabulary) -> ChatTemplate:
    try:
        return ChatTemplate(source, {"bos_token": vocabulary.bos_text, "eos_token": vocabulary.eos_text})
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error.message}"
    except Exception as error:
        problem = f"on a sample chat, {error}"
    raise ConfigError(
        f"The chat template in {origin} does not work: {problem.rstrip('.')}. "
        "Set `chat_template` to a file that holds a working Jinja template."
    )


class VocabularyAnswerer:
    def __init__(self, load: LoadVocabulary) -> None:
        load.model.verify()
        model = load_model(load.model.path, Placement(), vocab_only=True)
        load.model.verify()
        self._vocab = llama_cpp.llama_model_get_vocab(model)
        if llama_cpp.llama_vocab_type(self._vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise HomeserveError(
                f"{load.model.path} has no vocabulary, so it cannot read text. Choose another model."
            )
        vocabulary = read_vocabulary(self._vocab)
        self._vocabulary_size = vocabulary.size
        self._for_grammars = ll_tokenizer(self._vocab)

        def built_in(name: bytes | None) -> str:
            return (llama_cpp.llama_model_chat_template(model, name) or b"").decode(errors="replace")

        origin, source = load.override or (load.model.path, built_in(None) or CHATML)
        template = tool_template = _template(source, origin, vocabulary)
        if not load.override and (for_tools := built_in(b"tool_use")):
            tool_template = _template(for_tools, origin, vocabulary)
        self._prompter = Prompter(vocabulary, load.context_tokens, template, tool_template)
        self.greeting: object = ModelTraits(
            vocabulary_size=vocabulary.size,
            template=source,
            thinks=template.thought is not None,
            rewrites_turns=template.rewrites_turns or tool_template.rewrites_turns,
            fills_in_middle=vocabulary.fill_in_middle is not None,
            tool_syntax=tool_template.syntax.name,
        )

    def answer(self, question: Question) -> object:
        match question:
            case CheckGrammar():
                self._check(question)
            case ValidateReply(values):
                check_reply(values)
            case CountTokens(request):
                return self._prompter.count(request)
            case AnsweredChat():
                return self._prompter.next_turn(question)
            case _:
                return self._prompter.prepare(question)
        return True

    def _check(self, question: CheckGrammar) -> None:
        """Takes the worker's own first step, since some grammars only fail there."""
        try:
            GrammarConstraint(self._for_grammars, question.grammar).mask(
                np.zeros(self._vocabulary_size, np.float32)
            )
        except GrammarError as error:
            parts = [(None, question.schema or {}), *question.tools.items()]
            failures = (compile_failure(schema, tool) for tool, schema in parts)
            raise next(filter(None, failures), unusable_schema(str(error))) from None


def main() -> None:
    answer_questions(VocabularyAnswerer)
