"""SmolLM2-135M drafts for SmolLM2-360M: python -m drills.draft_model

The small one is too slow to pay on a CPU, so one daemon is made to take every draft, and shows that they fit.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from drills.apps import expect
from homeserve.models.locate import fetch_model
from homeserve.models.remote import build_recipe
from tests.support.daemon import running_daemon
from tests.support.real_models import SMOLLM2_360M

QUESTIONS = ("Why is the sky blue?", "How do I boil an egg?", "Write a Python function that reverses a list.")


def answers(speculation: object, *, every_draft: bool = False) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        (script := Path(name, "script.json")).write_text(json.dumps({"free_drafts": every_draft}))
        settings = {"speculation": speculation, "limits": {"slots": 1}}
        worker, variables = "tests.support.fake_worker", {"FAKE_WORKER": str(script)}
        with running_daemon(build_recipe(SMOLLM2_360M), Path(name), settings, worker, variables) as daemon:
            bodies = (
                {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 96}
                for question in QUESTIONS
            )
            return [
                daemon.http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status().json()
                for body in bodies
            ]


def main() -> None:
    drafter = {"draft_model": str(fetch_model("starter"))}
    runs = {"off": answers("off"), "by cost": answers(drafter), "all": answers(drafter, every_draft=True)}
    accepted_share = {}
    for name, replies in runs.items():
        written, seconds, drafted, accepted = (
            sum(reply["timings"][field] for reply in replies)
            for field in ("predicted_n", "decode_s", "drafted_tokens", "accepted_tokens")
        )
        same = sum(
            mine["choices"] == plain["choices"] for mine, plain in zip(replies, runs["off"], strict=True)
        )
        accepted_share[name] = accepted / written
        print(
            f"{name}: {written / seconds:.1f} tokens a second, {accepted} of {drafted} drafts accepted, "
            f"{same} of {len(replies)} replies as with none"
        )
    expect(accepted_share["all"] > 0.4, "the small model wrote much of the large one's replies")


if __name__ == "__main__":
    main()
