"""The child process that holds the model's vocabulary, and no weights. It answers one question at a time."""

from pathlib import Path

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
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import LlamaVocab
from homeserve.process.channel import answer_questions
from homeserve.values.engine import Placement
from homeserve.values.errors import ConfigError, HomeserveError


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
        vocab = LlamaVocab(load_model(load.model.path, Placement(), vocab_only=True))
        load.model.verify()
        if not vocab.reads_text:
            raise HomeserveError(
                f"{load.model.path} has no vocabulary, so it cannot read text. Choose another model."
            )
        vocabulary = vocab.for_prompts()
        self._vocabulary_size = vocabulary.size
        self._for_grammars = vocab.for_grammars()
        origin, source = load.override or (load.model.path, vocab.template() or CHATML)
        template = tool_template = _template(source, origin, vocabulary)
        if not load.override and (for_tools := vocab.template(b"tool_use")):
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
        """Compile the grammar and compute its first mask, since some grammars fail only then."""
        try:
            GrammarConstraint(self._for_grammars, question.grammar).mask(
                np.zeros(self._vocabulary_size, np.float32)
            )
        except GrammarError as error:
            parts = [(None, question.schema or {}), *question.tools.items()]
            failures = (compile_failure(schema, tool) for tool, schema in parts)
            raise next(filter(None, failures), unusable_schema(str(error))) from None


if __name__ == "__main__":
    answer_questions(VocabularyAnswerer)
