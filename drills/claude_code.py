"""The real Claude Code completes a turn with a tool call, set up as `homeserve connect anthropic` says."""

from pathlib import Path

from drills.apps import expect, served
from drills.coding_agents import ANSWER, NOTE, QUESTION, daemon_that_reads_the_note, main, run_agent
from tests.support.wire import written_call


def drill(command: Path, home: Path) -> None:
    call = written_call("Read", file_path=str(home / "work" / NOTE))
    with daemon_that_reads_the_note("anthropic", home, call) as (daemon, told):
        steps = (step["settings"] for step in told["steps"] if step["is_environment"])
        variables = {name: value for settings in steps for name, value in settings.items()}
        said = run_agent([command, "--print"], home, QUESTION, variables)
        expect(said.strip() == ANSWER, "Claude Code read the file, and its text reached the model")
        first, second = served(daemon)
        expect(
            second.timings.cached_tokens >= first.prompt_tokens, "the second request found the first cached"
        )


if __name__ == "__main__":
    main(drill, __doc__)
