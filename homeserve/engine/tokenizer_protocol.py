"""What the daemon and a tokenizer child say to each other."""

from dataclasses import dataclass
from pathlib import Path

from homeserve.chat.requests import ChatRequest, TextRequest
from homeserve.engine.model_file import ModelFile


@dataclass(frozen=True, slots=True)
class LoadVocabulary:
    """The first message. It is answered with ModelTraits or a HomeserveError."""

    model: ModelFile
    context_tokens: int
    override: tuple[Path, str] | None
    """A template to use in place of the model's own, and the file it came from."""
    warm_grammars: bool = False
    """Get ready for a first grammar while idle, which takes a second with a large vocabulary."""


@dataclass(frozen=True, slots=True)
class ModelTraits:
    vocabulary_size: int
    template: str
    thinks: bool
    fills_in_middle: bool


@dataclass(frozen=True, slots=True)
class CheckGrammar:
    grammar: str


@dataclass(frozen=True, slots=True)
class CountTokens:
    request: ChatRequest


Question = TextRequest | CheckGrammar | CountTokens
"""Answered with Prepared, True or a number, or with a RequestError."""
