"""Prepares requests in child processes, since a user's text can crash or hang a tokenizer.

There are three, so that slow work never stands in front of a voice command: one for ordinary requests,
and two that exist only while they are in use, for large prompts and for compiling grammars.
"""

import asyncio
import pickle
from pathlib import Path

from homeserve.chat.reply import Prepared
from homeserve.chat.requests import ChatRequest, Request
from homeserve.config.yaml_text import decode
from homeserve.engine.lane import Lane
from homeserve.engine.tokenizer_messages import CheckGrammar, Load, ModelTraits
from homeserve.values.errors import ConfigError, RequestError

_LARGE_BYTES = 96 * 1024
_LARGE_MESSAGES = 256  # Some templates take time in the square of this.
_IDLE_S = 600
_MAX_TEMPLATE_BYTES = 1024**2


class Tokenizer:
    info: ModelTraits
    """Known once `start` has returned."""

    def __init__(
        self,
        model_path: Path,
        context_tokens: int,
        template_path: Path | None = None,
        *,
        deadline_s: float = 20,
        idle_s: float = _IDLE_S,
        child_module: str = "homeserve.engine.tokenizer",
    ) -> None:
        override = (template_path, _read_template(template_path)) if template_path else None
        load = Load(model_path, context_tokens, override)
        self._ordinary = Lane(child_module, load, "Reading this prompt", deadline_s, None)
        self._large = Lane(child_module, load, "Reading this prompt", 3 * deadline_s, idle_s)
        self._grammars = Lane(child_module, load, "Compiling this schema", deadline_s, idle_s)

    @property
    def busy(self) -> bool:
        """Whether an ordinary request is being prepared, which takes milliseconds."""
        return self._ordinary.askers > 0

    async def start(self) -> None:
        """Raises HomeserveError if the model's vocabulary or the template is unusable."""
        self.info = await self._ordinary.start()

    async def prepare(self, request: Request) -> Prepared:
        """Raises RequestError."""
        try:
            question = await asyncio.to_thread(pickle.dumps, request)
        except RecursionError:
            raise RequestError("This request is nested too deeply. Flatten its schemas.") from None
        many_messages = isinstance(request, ChatRequest) and len(request.messages) > _LARGE_MESSAGES
        lane = self._large if many_messages or len(question) > _LARGE_BYTES else self._ordinary
        prepared: Prepared = await lane.ask(question)
        if prepared.grammar:
            await self._grammars.ask(pickle.dumps(CheckGrammar(prepared.grammar)))
        return prepared

    async def close(self) -> None:
        await asyncio.gather(self._ordinary.close(), self._large.close(), self._grammars.close())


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
