"""What to type into editors and coding agents."""

import json

from homeserve.client.instructions import Connection, Instruction, as_yaml


def codex(server: Connection) -> list[Instruction]:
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


def anthropic(server: Connection) -> list[Instruction]:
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


def continue_dev(server: Connection) -> list[Instruction]:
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
