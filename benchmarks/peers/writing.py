"""How fast one client's replies are written, on real requests that end by themselves, at temperature 0."""

import math
from pathlib import Path
from typing import Any

import yaml

from benchmarks.peers.scenarios import Figures
from benchmarks.peers.servers import GreedyRequest
from benchmarks.peers.stage import Stage, require

REPLY_TOKENS = {"edits": 160, "structured": 160, "prose": 80}
SWEEP_SHARE = 1 / 3
DRAFT_SETTINGS = (
    "--spec-default",
    *(
        f"--spec-type {kind} --spec-{kind}-size-n {match} --spec-{kind}-size-m {draft}"
        for kind, sizes in {
            "ngram-simple": ((3, 3), (3, 7), (4, 7), (4, 15), (8, 16)),
            "ngram-map-k": ((3, 3), (4, 7), (8, 16)),
        }.items()
        for match, draft in sizes
    ),
)
"""What llama-server's best is chosen from."""


def requests(kind: str, share: float = 1.0) -> list[GreedyRequest]:
    texts = yaml.safe_load(Path(__file__).with_name("texts.yaml").read_bytes())[kind]
    return [
        GreedyRequest(
            ({"role": "user", "content": entry["text"]},),
            REPLY_TOKENS[kind],
            ignore_eos=False,
            name=kind,
            schema=_schema(entry["fields"]) if "fields" in entry else None,
        )
        for entry in texts[: math.ceil(share * len(texts))]
    ]


def _schema(fields: dict[str, str | list[str]]) -> dict[str, Any]:
    def typed(kind: str | list[str]) -> dict[str, Any]:
        if kind == "strings":
            return {"type": "array", "items": {"type": "string"}, "maxItems": 6}
        return {"type": kind} if isinstance(kind, str) else {"type": "string", "enum": kind}

    properties = {name: typed(kind) for name, kind in fields.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(fields),
        "additionalProperties": False,
    }


async def write(stage: Stage, kind: str, share: float) -> Figures:
    """Each text goes to a server once, since servers draft from their earlier replies."""
    for request in requests(kind, share):
        await stage.finish(stage.send(request))
        stage.require_no_failure()
    samples = stage.samples()
    # A reply's first token comes with the reading of its prompt, and is no part of writing.
    tokens = sum((sample.output_tokens or 1) - 1 for sample in samples)
    writing_s = sum(sample.completion_s - (sample.ttft_s or 0) for sample in samples)
    require(tokens >= 4 * len(samples), f"{len(samples)} replies held only {tokens} tokens after their first")
    return {
        "tokens_per_s": tokens / writing_s,
        "tokens": tokens,
        "reply_s": sum(sample.completion_s for sample in samples) / len(samples),
        "drafted_share": stage.drafted_share(),
    }
