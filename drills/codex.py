"""The real Codex CLI completes a turn with a tool call, set up as `homeserve connect codex` says.

It then does so under two of OpenAI's model names, each of which changes how it sends its tools.
"""

import json
from pathlib import Path
from typing import Any

from drills.apps import expect, served
from drills.coding_agents import ANSWER, NOTE, QUESTION, daemon_that_reads_the_note, main, run_agent
from tests.support.wire import written_call


def run_codex(command: Path, home: Path, prompt: str) -> list[dict[str, Any]]:
    lines = run_agent([command, "exec", "--json", "--skip-git-repo-check", "-"], home, prompt).splitlines()
    return [json.loads(line) for line in lines]


def read_the_note(command: Path, home: Path, call: str, model_line: str | None = None) -> None:
    """`model_line` takes the place of the one that `connect` prints."""
    (home / ".codex").mkdir(parents=True)
    with daemon_that_reads_the_note("codex", home, call) as (daemon, told):
        our_line, *others = told["steps"][0]["file_text"].splitlines()
        lines = [our_line if model_line is None else model_line, *others]
        (home / ".codex/config.toml").write_text("\n".join(lines))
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


def drill(command: Path, home: Path) -> None:
    call = written_call("exec_command", cmd=f"cat {NOTE}")
    read_the_note(command, home / "ours", call)
    read_the_note(command, home / "older", call, 'model = "gpt-5.5"')
    # With no name, Codex sends its tools among the messages, and has the model call them from JavaScript.
    script = f"text(await tools.exec_command({{cmd: 'cat {NOTE}'}}))"
    read_the_note(command, home / "default", written_call("exec", input=script), "")


if __name__ == "__main__":
    main(drill, __doc__)
