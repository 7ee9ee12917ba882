"""The scenarios at a card's pace. Each also says for what share of its time the card stood idle."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.peers import scenarios
from benchmarks.peers.card import Card
from benchmarks.peers.scenarios import CLIENTS, Figures
from benchmarks.peers.stage import Stage, require
from homeserve.loadgen.sample import PlannedRequest

HEAD_CLIENTS = (1, 4)
HEAD_SETTINGS = ("--spec-type none", *(f"--spec-type draft-mtp --spec-draft-n-max {n}" for n in range(1, 6)))
"""What llama-server's best fixed length is chosen from."""
_REPLY_TOKENS = 300
_AFTER_LOAD_S = 1.2
_SETTLED_S = 5.0
"""By this long after its load, a server should have done whatever it does at the start."""
_ACCEPTANCE_TOLERANCE = 0.07


async def write(stage: Stage, card: Card, requests: Sequence[PlannedRequest], clients: int) -> Figures:
    first, started_at_s = len(stage.replies), time.monotonic()
    written = await scenarios.drain(stage, requests, clients)
    ended_at_s = time.monotonic()
    figures = {
        "tokens_per_s": written / (ended_at_s - started_at_s),
        "idle_share": card.idle_share(started_at_s, ended_at_s),
    }
    accepted = sum(reply.accepted_tokens for reply in stage.replies[first:])
    if judged := sum(graph.judged_drafts for graph in card.graphs(started_at_s, ended_at_s)):
        acceptance = figures["acceptance"] = accepted / judged
        is_near = abs(acceptance - card.acceptance) <= _ACCEPTANCE_TOLERANCE
        require(is_near, f"{acceptance:.0%} of the head's drafts were accepted, not {card.acceptance:.0%}")
    else:
        require(accepted <= written / 100, f"{accepted} tokens were drafted, though not by the head")
    return figures | {"drafted_share": accepted / written}


async def replies(stage: Stage, card: Card) -> Figures:
    """One reply soon after the load. Then, once the server has settled, one for each of 1 to 8 clients."""

    async def write_for(clients: int, title: str) -> Figures:
        requests = [stage.request("chat", 30, _REPLY_TOKENS) for _ in range(clients)]
        figures = await write(stage, card, requests, clients)
        return {f"{name}_{title}": figures[name] for name in ("tokens_per_s", "idle_share")}

    settling = asyncio.create_task(asyncio.sleep(_SETTLED_S))
    await asyncio.sleep(_AFTER_LOAD_S)
    figures = await write_for(1, "after_load")
    await settling
    for clients in CLIENTS:
        figures |= await write_for(clients, f"at_{clients}")
    return figures


async def document(stage: Stage, card: Card) -> Figures:
    """Two chats are streaming, a 24,000-token document arrives, and half a second later a voice command."""
    await asyncio.sleep(_SETTLED_S)
    chats = [stage.send(stage.request("chat", 30, 2000)) for _ in range(2)]
    letter, figures = await scenarios.interrupt(stage, chats, 24_000)
    return figures | {
        "idle_share": card.idle_share(letter.sent_at_s, letter.sent_at_s + letter.first_token_s)
    }


def stories(stage: Stage, count: int) -> list[PlannedRequest]:
    """Prompts of different lengths, since a card with a head chooses its text by the prompt's length."""
    prompts = (f"Tell a{' long' * n} story." for n in range(count))
    return [
        replace(stage.request("chat", 20, _REPLY_TOKENS), messages=({"role": "user", "content": prompt},))
        for prompt in prompts
    ]


async def prose_with_head(stage: Stage, card: Card, clients: int, *, settle: bool = True) -> Figures:
    """Each client gets two replies, after one reply that lets the server settle and is not timed."""
    first, *timed = stories(stage, 1 + 2 * clients)
    if settle:
        await asyncio.gather(scenarios.drain(stage, [first], 1), asyncio.sleep(_SETTLED_S))
    return await write(stage, card, timed, clients)
