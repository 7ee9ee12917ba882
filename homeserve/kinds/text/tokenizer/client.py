"""Prepare requests in child processes, since a user's text can crash or hang a tokenizer.

There are three, so that slow work never stands in front of a voice command. Starting one takes a second or
two, so two stand ready: one for whatever is quick or urgent, and one for long prompts and floods. The third
exists only while in use, for the grammars that are large or that find the second busy.
"""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from homeserve.chat.reply import Prepared
from homeserve.chat.requests import AnsweredChat, ChatRequest, TextRequest
from homeserve.chat.strict import StrictValue
from homeserve.config.yaml_text import decode
from homeserve.kinds.text.tokenizer.protocol import (
    CheckGrammar,
    CountTokens,
    LoadVocabulary,
    ModelTraits,
    ValidateReply,
)
from homeserve.models.model_file import ModelFile
from homeserve.process.child import ChildError
from homeserve.process.executor import ExecutorSpec, SubprocessExecutor
from homeserve.process.semaphore import Ticket
from homeserve.values.errors import ConfigError, HomeserveError
from homeserve.values.jobs import QUICK_GRAMMAR_CHARACTERS, NextTurn

_QUICK_BYTES, _QUICK_BYTES_IF_URGENT = 32 * 1024, 256 * 1024
# Rendering time is quadratic in the messages for some templates.
_QUICK_MESSAGES = 256
_QUICK_BACKLOG = 8
_IDLE_S = 1800
_MAX_TEMPLATE_BYTES = 1024**2


class Tokenizer:
    def __init__(
        self,
        model: ModelFile,
        context_tokens: int,
        template_path: Path | None = None,
        *,
        deadline_s: float = 20,
        idle_s: float = _IDLE_S,
        child_module: str = "homeserve.kinds.text.tokenizer",
    ) -> None:
        self._path = model.path
        override = (template_path, _read_template(template_path)) if template_path else None
        load = LoadVocabulary(model, context_tokens, override)
        quick = ExecutorSpec(child_module, "tokenizer", "Reading this prompt", deadline_s / 8)
        grammars = replace(quick, task="Compiling this schema", deadline_s=deadline_s / 4)
        self._quick = SubprocessExecutor(replace(quick, low_priority=False), load)
        self._slow = SubprocessExecutor(replace(quick, deadline_s=deadline_s / 2), load)
        self._spare = SubprocessExecutor(replace(grammars, idle_s=idle_s), load)

    @property
    def busy(self) -> bool:
        """Whether a quick request is being prepared, which takes milliseconds."""
        return bool(self._quick.semaphore)

    @property
    def failure(self) -> HomeserveError | None:
        """Why one of the two permanent children cannot be loaded, or None."""
        return self._quick.worker.failure or self._slow.worker.failure

    async def start(self) -> ModelTraits:
        """Start the two permanent children. Raises HomeserveError for a bad vocabulary or template."""
        try:
            traits: Sequence[ModelTraits] = await asyncio.gather(self._quick.start(), self._slow.start())
        except ChildError as error:
            raise HomeserveError(
                f"Reading the vocabulary and chat template of {self._path} failed. {error} "
                "Download the file again, choose another model or set `chat_template`."
            ) from None
        return traits[0]

    async def prepare(
        self, request: TextRequest, ticket: Ticket | None = None, *, urgent: bool = False
    ) -> Prepared:
        """Render and tokenize a request, and check its grammar. The ticket's size is that of its body."""
        ticket = ticket or Ticket()
        prepared: Prepared = await self._executor_for(request, ticket, urgent).ask(request, ticket)
        if grammar := prepared.grammar:
            small = len(grammar) <= QUICK_GRAMMAR_CHARACTERS
            executor = self._quick if urgent and small else self._executor_for_schemas(small)
            reply = prepared.reply_format
            await executor.ask(CheckGrammar(grammar, reply.schema, reply.tools), ticket)
        return prepared

    async def validate(self, values: Sequence[StrictValue], ticket: Ticket) -> None:
        """Check a reply against its strict schemas, or raise RequestError. Their patterns may run long."""
        await self._executor_for_schemas(small=True).ask(ValidateReply(values), ticket)

    async def count(self, request: ChatRequest, ticket: Ticket) -> int:
        """Count the prompt's tokens, whether or not they fit the context. Raises RequestError."""
        tokens: int = await self._executor_for(request, ticket, False).ask(CountTokens(request), ticket)
        return tokens

    async def next_turn(self, chat: AnsweredChat) -> NextTurn:
        """Tokenize the start of a chat's next prompt. Nobody waits for it, so it has the lowest priority."""
        next_turn: NextTurn = await self._slow.ask(chat, Ticket(priority=sys.maxsize))
        return next_turn

    def retry(self) -> None:
        """Load a failed child again now, without waiting for its backoff."""
        for executor in self._quick, self._slow:
            executor.worker.retry()

    async def close(self) -> None:
        await asyncio.gather(self._quick.close(), self._slow.close(), self._spare.close())

    def _executor_for(self, request: TextRequest, ticket: Ticket, urgent: bool) -> SubprocessExecutor:
        few = not isinstance(request, ChatRequest) or len(request.messages) <= _QUICK_MESSAGES
        small = ticket.size_bytes <= (_QUICK_BYTES_IF_URGENT if urgent else _QUICK_BYTES)
        quick = few and small and (urgent or len(self._quick.semaphore) < _QUICK_BACKLOG)
        return self._quick if quick else self._slow

    def _executor_for_schemas(self, small: bool) -> SubprocessExecutor:
        return self._slow if small and not self._slow.semaphore else self._spare


def _read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_TEMPLATE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. Correct `chat_template`, or remove it."
        ) from None
    text = decode(raw) if len(raw) <= _MAX_TEMPLATE_BYTES else None
    if text is None or "\0" in text:
        raise ConfigError(
            f"{path} is not a text file of at most 1 MiB. Point `chat_template` at a Jinja file."
        )
    return text
