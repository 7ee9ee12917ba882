"""What to type into each of the household's apps. Field and variable names are each app's own."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from homeserve.values.jobs import RequestClass

PLACEHOLDER_KEY = "none"
"""For apps that insist on a key when the daemon wants none."""


@dataclass(frozen=True, slots=True)
class Connection:
    url: str
    key: str | None
    model: str
    context_tokens: int

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def ollama_url(self) -> str:
        """With the key in its path, since many of Ollama's clients cannot send one."""
        return f"{self.url}/k/{self.key}" if self.key else self.url

    @property
    def some_key(self) -> str:
        return self.key or PLACEHOLDER_KEY


@dataclass(frozen=True, slots=True)
class Instruction:
    where: str
    settings: dict[str, str] = field(default_factory=dict)
    is_environment: bool = False


@dataclass(frozen=True, slots=True)
class App:
    title: str
    steps: Callable[[Connection], list[Instruction]]
    # The rights that suit its key.
    default_class: RequestClass | None = None
    highest_class: RequestClass | None = None
    front_end: bool = False


def _home_assistant(server: Connection) -> list[Instruction]:
    return [
        Instruction(
            "Settings > Devices & services > Add integration > llama.cpp (2026.8 or later):",
            {"URL": server.openai_url, "API key": server.some_key},
        ),
        Instruction("Or, in the Ollama integration:", {"URL": server.ollama_url}),
        Instruction(
            "Then choose the model of each:",
            {"Conversation agent": f"{server.model}:voice", "AI task": f"{server.model}:document"},
        ),
        Instruction(
            "It needs no headers or timeouts. Its prompt lists every exposed entity, and must fit in "
            f"{server.context_tokens:,} tokens: expose fewer, or raise limits.context."
        ),
    ]


def _open_webui(server: Connection) -> list[Instruction]:
    environment = {
        "OPENAI_API_BASE_URL": server.openai_url,
        "OPENAI_API_KEY": server.some_key,
        "DEFAULT_MODELS": server.model,
        "ENABLE_FORWARD_USER_INFO_HEADERS": "true",
        "AIOHTTP_CLIENT_TIMEOUT": "900",
    }
    connection = {
        "URL": server.openai_url,
        "Key": server.some_key,
        "Headers": json.dumps({"X-OpenWebUI-Task": "{{TASK}}"}),
    }
    return [
        Instruction("In its environment:", environment, is_environment=True),
        Instruction(
            "Once it has run, it keeps connections in its own database. Set them in Admin Panel > Settings > "
            "Connections > OpenAI API. The header (0.10 or later) marks titles and tags as background work:",
            connection,
        ),
        Instruction(
            "Its built-in tools add over 6,000 tokens to every chat, and a conversation here holds "
            f"{server.context_tokens:,}. Raise limits.context, or turn off Builtin Tools among the model's "
            "capabilities in its admin settings."
        ),
        Instruction("With a --front-end key, each person gets a fair share and a cache of their own."),
    ]


def _paperless(server: Connection) -> list[Instruction]:
    environment = {
        "PAPERLESS_AI_ENABLED": "true",
        "PAPERLESS_AI_LLM_BACKEND": "openai-like",
        "PAPERLESS_AI_LLM_ENDPOINT": server.openai_url,
        "PAPERLESS_AI_LLM_API_KEY": server.some_key,
        "PAPERLESS_AI_LLM_MODEL": f"{server.model}:document",
        "PAPERLESS_AI_LLM_CONTEXT_SIZE": str(server.context_tokens),
        "PAPERLESS_AI_LLM_REQUEST_TIMEOUT": "300",
    }
    return [
        Instruction("In its environment (3.0 or later):", environment, is_environment=True),
        Instruction(
            "Document chat also needs embeddings, which homeserve does not offer. Use its own:",
            {"PAPERLESS_AI_LLM_EMBEDDING_BACKEND": "huggingface"},
            is_environment=True,
        ),
    ]


def _karakeep(server: Connection) -> list[Instruction]:
    environment = {
        "OPENAI_BASE_URL": server.openai_url,
        "OPENAI_API_KEY": server.some_key,
        "INFERENCE_TEXT_MODEL": f"{server.model}:background",
        "INFERENCE_JOB_TIMEOUT_SEC": "300",
    }
    return [
        Instruction("In its environment:", environment, is_environment=True),
        Instruction("Its own timeout of 30 s loses jobs on a busy box. Image bookmarks get no tags."),
    ]


def _openai(server: Connection) -> list[Instruction]:
    return [
        Instruction(
            "In its environment:",
            {"OPENAI_BASE_URL": server.openai_url, "OPENAI_API_KEY": server.some_key},
            is_environment=True,
        ),
        _model_step(server),
    ]


def _ollama(server: Connection) -> list[Instruction]:
    return [
        Instruction("In place of Ollama's address:", {"OLLAMA_HOST": server.ollama_url}, is_environment=True),
        _model_step(server),
    ]


def _model_step(server: Connection) -> Instruction:
    return Instruction(
        "Any model name works. End it in :voice, :code, :document or :background to choose a class, or send "
        "the header. Allow a timeout of several minutes for long prompts.",
        {"Model": server.model, "Header": "X-Homeserve-Class: chat"},
    )


APPS = {
    "home-assistant": App("Home Assistant", _home_assistant),
    "open-webui": App("Open WebUI", _open_webui, highest_class="chat", front_end=True),
    "paperless": App("Paperless-ngx", _paperless, default_class="document", highest_class="document"),
    "karakeep": App("Karakeep", _karakeep, default_class="background", highest_class="background"),
    "openai": App("Any client of OpenAI's API", _openai),
    "ollama": App("Any client of Ollama's API", _ollama),
}
