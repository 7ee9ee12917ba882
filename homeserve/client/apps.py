"""Set-up instructions for each supported app. Field and variable names are the app's own."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import yaml

from homeserve.values.jobs import RequestClass

PLACEHOLDER_KEY = "none"
"""A dummy key, for apps that insist on one when the daemon needs none."""


@dataclass(frozen=True, slots=True)
class Connection:
    url: str
    key: str | None
    model: str
    context_tokens: int
    embedder: str | None = None
    """The running daemon's first embedding model."""
    reranker: str | None = None

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def keyed_url(self) -> str:
        """The URL with the key in its path, for an app that cannot send one in a header."""
        return f"{self.url}/k/{self.key}" if self.key else self.url

    @property
    def some_key(self) -> str:
        return self.key or PLACEHOLDER_KEY


@dataclass(frozen=True, slots=True)
class Instruction:
    where: str
    settings: dict[str, str] = field(default_factory=dict)
    is_environment: bool = False
    file_text: str = ""
    """Text to paste into a file as it is."""

    def lines_to_type(self) -> list[str]:
        width = max(map(len, self.settings), default=0)
        settings = [
            f"  {name}={value}" if self.is_environment else f"  {name:<{width}}  {value}"
            for name, value in self.settings.items()
        ]
        # A file's lines are not indented, since that would change what YAML means.
        return [*settings, *(["", *self.file_text.splitlines()] if self.file_text else [])]


def as_yaml(settings: object) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).strip()


@dataclass(frozen=True, slots=True)
class App:
    title: str
    steps: Callable[[Connection], list[Instruction]]
    # The rights to give a new key for this app.
    default_class: RequestClass | None = None
    highest_class: RequestClass | None = None
    front_end: bool = False
    truncate: bool = False
    least_context_tokens: int = 0
    """The smallest context that leaves room to work in beside the app's own prompt."""


def _home_assistant(server: Connection) -> list[Instruction]:
    return [
        Instruction(
            "Settings > Devices & services > Add integration > llama.cpp (2026.8 or later):",
            {"URL": server.openai_url, "API key": server.some_key},
        ),
        Instruction("Or, in the Ollama integration:", {"URL": server.keyed_url}),
        Instruction(
            "Then choose the model of each (a key with --highest-class voice is offered these names):",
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
            "Its built-in tools add over 6,000 tokens to every chat. To save them, turn off Builtin Tools "
            "among the model's capabilities in its admin settings."
        ),
        Instruction(
            "With a --front-end key, each person gets a fair share and a cache of their own. With "
            "--truncate, a chat that outgrows the context forgets its oldest turns and goes on. --new-key "
            "gives both."
        ),
        *_open_webui_embeddings(server),
    ]


def _open_webui_embeddings(server: Connection) -> Iterator[Instruction]:
    if server.embedder:
        environment = {
            "RAG_EMBEDDING_ENGINE": "openai",
            "RAG_EMBEDDING_MODEL": server.embedder,
            "RAG_OPENAI_API_BASE_URL": server.openai_url,
            "RAG_OPENAI_API_KEY": server.some_key,
            # Left alone, it sends each chunk of a file as a request of its own, all at once.
            "RAG_EMBEDDING_BATCH_SIZE": "32",
            "RAG_EMBEDDING_CONCURRENT_REQUESTS": "4",
        }
        where = "To embed its documents here too, add these, and index again any that it already has:"
        yield Instruction(where, environment, is_environment=True)
    if server.reranker:
        environment = {
            "ENABLE_RAG_HYBRID_SEARCH": "true",
            "RAG_RERANKING_ENGINE": "external",
            "RAG_RERANKING_MODEL": server.reranker,
            "RAG_EXTERNAL_RERANKER_URL": f"{server.openai_url}/rerank",
            "RAG_EXTERNAL_RERANKER_API_KEY": server.some_key,
        }
        yield Instruction("To rerank what its searches find:", environment, is_environment=True)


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
        _paperless_embeddings(server),
    ]


def _paperless_embeddings(server: Connection) -> Instruction:
    prefix = "PAPERLESS_AI_LLM_EMBEDDING"
    if not server.embedder:
        return Instruction(
            "Document chat also needs embeddings. Run `homeserve pull all-minilm` and then this again, with "
            "the daemon running, or let it make its own:",
            {f"{prefix}_BACKEND": "huggingface"},
            is_environment=True,
        )
    environment = {
        f"{prefix}_BACKEND": "openai-like",
        f"{prefix}_ENDPOINT": server.openai_url,
        f"{prefix}_API_KEY": server.some_key,
        f"{prefix}_MODEL": server.embedder,
    }
    return Instruction("For document chat:", environment, is_environment=True)


def _karakeep(server: Connection) -> list[Instruction]:
    environment = {
        "OPENAI_BASE_URL": server.openai_url,
        "OPENAI_API_KEY": server.some_key,
        "INFERENCE_TEXT_MODEL": f"{server.model}:background",
        "INFERENCE_JOB_TIMEOUT_SEC": "300",
    }
    return [
        Instruction("In its environment:", environment, is_environment=True),
        Instruction("Its own timeout of 30 s loses jobs on a busy box. Images need a model that can see."),
    ]


def _frigate(server: Connection) -> list[Instruction]:
    provider = {
        "provider": "llamacpp",
        "base_url": server.keyed_url,
        "model": server.model,
        "roles": ["descriptions", "chat"],
    }
    return [
        Instruction("In its config.yml:", file_text=as_yaml({"genai": {"homeserve": provider}})),
        Instruction(
            "Descriptions need a model that can see pictures; Frigate only logs a refusal. It asks homeserve "
            "for the context, and sends as many frames as fit."
        ),
    ]


def _codex(server: Connection) -> list[Instruction]:
    lines = [
        f"model = {json.dumps(f'{server.model}:code', ensure_ascii=False)}",
        'model_provider = "homeserve"',
        f"model_context_window = {server.context_tokens}",
        'web_search = "disabled"',
        "",
        "[model_providers.homeserve]",
        'name = "homeserve"',
        f'base_url = "{server.openai_url}"',
        'wire_api = "responses"',
        f'http_headers = {{ Authorization = "Bearer {server.some_key}" }}',
    ]
    return [Instruction("At the top of ~/.codex/config.toml:", file_text="\n".join(lines))]


def _anthropic(server: Connection) -> list[Instruction]:
    for_claude_code = {
        "ANTHROPIC_MODEL": f"{server.model}:code",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context_tokens),
        # Claude Code reserves this much of the context. With its default it would compact at once.
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(32_000, server.context_tokens // 8)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return [
        Instruction(
            "In its environment:",
            {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": server.some_key},
            is_environment=True,
        ),
        Instruction("For Claude Code, add:", for_claude_code, is_environment=True),
        Instruction("Claude Code compacts well before the context is full, so give it 64k if that fits."),
    ]


def _continue(server: Connection) -> list[Instruction]:
    model = {
        "name": server.model,
        "provider": "openai",
        "model": server.model,
        "apiBase": server.openai_url,
        "apiKey": server.some_key,
        "roles": ["chat", "edit", "apply", "autocomplete"],
        "capabilities": ["tool_use"],
        "defaultCompletionOptions": {
            "contextLength": server.context_tokens,
            "maxTokens": min(4096, server.context_tokens // 4),  # reserved out of the context
        },
    }
    return [
        Instruction("In ~/.continue/config.yaml:", file_text=as_yaml({"models": [model]})),
        Instruction(
            "Autocomplete needs a code model with fill-in tokens. Continue guesses those from the model's "
            "name, so the name must say its family, as qwen2.5-coder does."
        ),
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
        Instruction("In place of Ollama's address:", {"OLLAMA_HOST": server.keyed_url}, is_environment=True),
        _model_step(server),
    ]


def _model_step(server: Connection) -> Instruction:
    return Instruction(
        "Use a name that `homeserve models` lists. End it in :voice, :code, :document or :background to "
        "choose a class, or send the header. Allow a timeout of several minutes for long prompts.",
        {"Model": server.model, "Header": "X-Homeserve-Class: chat"},
    )


APPS = {
    "home-assistant": App(
        "Home Assistant", _home_assistant, highest_class="voice", least_context_tokens=8192
    ),
    "open-webui": App(
        "Open WebUI",
        _open_webui,
        highest_class="chat",
        front_end=True,
        truncate=True,
        least_context_tokens=16_384,
    ),
    "paperless": App("Paperless-ngx", _paperless, default_class="document", highest_class="document"),
    "karakeep": App("Karakeep", _karakeep, default_class="background", highest_class="background"),
    "codex": App("Codex", _codex, default_class="code", highest_class="code", least_context_tokens=32_768),
    "anthropic": App(
        "Claude Code, or any client of Anthropic's API", _anthropic, least_context_tokens=32_768
    ),
    "continue": App("Continue", _continue, highest_class="chat"),
    "frigate": App("Frigate", _frigate, default_class="document", highest_class="document"),
    "openai": App("Any client of OpenAI's API", _openai),
    "ollama": App("Any client of Ollama's API", _ollama),
}
