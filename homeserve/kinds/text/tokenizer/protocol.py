"""The messages between the daemon and a tokenizer child."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from homeserve.chat.requests import AnsweredChat, ChatRequest, Schema, TextRequest
from homeserve.chat.strict import StrictValue
from homeserve.chat.syntaxes import GENERIC
from homeserve.models.model_file import ModelFile


@dataclass(frozen=True, slots=True)
class LoadVocabulary:
    """The first message. It is answered with ModelTraits or a HomeserveError."""

    model: ModelFile
    context_tokens: int
    override: tuple[Path, str] | None
    """A template to use in place of the model's own, and the file it came from."""


@dataclass(frozen=True, slots=True)
class ModelTraits:
    """What a model's vocabulary and chat template show that it can do."""

    vocabulary_size: int
    template: str
    thinks: bool
    rewrites_turns: bool
    fills_in_middle: bool
    tool_syntax: str

    @property
    def generic_tools(self) -> bool:
        return self.tool_syntax == GENERIC.name

    def describe_tools(self, model_name: str) -> str:
        """Say how the model calls tools, for the log and the doctor."""
        if not self.generic_tools:
            return f"{model_name} calls tools in its own syntax, `{self.tool_syntax}`."
        return (
            f"{model_name} is asked for tool calls in the `generic` syntax, since its chat template shows "
            "none that homeserve knows. It may ignore tools, or write its calls as text."
        )


@dataclass(frozen=True, slots=True)
class CheckGrammar:
    grammar: str
    schema: Schema | None
    tools: Mapping[str, Schema]
    """The grammar was made from these and `schema`. If it does not compile, the error names which."""


@dataclass(frozen=True, slots=True)
class ValidateReply:
    values: Sequence[StrictValue]


@dataclass(frozen=True, slots=True)
class CountTokens:
    request: ChatRequest


Question = TextRequest | CheckGrammar | ValidateReply | CountTokens | AnsweredChat
"""Any message that a tokenizer child answers: with Prepared, True, a count, NextTurn or RequestError."""
