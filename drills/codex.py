"""The real Codex CLI completes a turn with a tool call, set up as `homeserve connect codex` says."""

import json
from pathlib import Path
from typing import Any

from drills.apps import expect, served
from drills.coding_agents import ANSWER, NOTE, QUESTION, daemon_that_reads_the_note, main, run_agent
from tests.support.wire import written_call


def run_codex(command: Path, home: Path, prompt: str) -> list[dict[str, Any]]:
    lines = run_agent([command, "exec", "--json", "--skip-git-repo-check", "-"], home, prompt).splitlines()
    return [json.loads(line) for line in lines]


def drill(command: Path, home: Path) -> None:
    call = written_call("exec_command", cmd=f"cat {NOTE}")
    with daemon_that_reads_the_note("codex", home, call) as (daemon, told):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(told["steps"][0]["file_text"])
        events = run_codex(command, home, QUESTION)
        items = {event["item"]["type"]: event["item"] for event in events if "item" in event}
        expect(items["command_execution"]["exit_code"] == 0, "Codex ran the command")
        expect(items["agent_message"]["text"] == ANSWER, "its output reached the model")
        expect(events[-1]["type"] == "turn.completed", "the turn completed")
        *_, last = run_codex(command, home, "Far too long. " * 10_000)
        expect("context window" in last["error"]["message"], "Codex knew an overflow for what it was")
        first, second = served(daemon, refused="context_length_exceeded")
        expect(
            second.timings.cached_tokens >= first.prompt_tokens, "the second request found the first cached"
        )


if __name__ == "__main__":
    main(drill, __doc__)
