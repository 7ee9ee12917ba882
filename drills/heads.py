"""Our heads draft the tokens that llama-server's do, from the same files: python -m drills.heads LLAMA_SERVER

llama-server writes a reply and logs each draft. Our worker is then made to write the same reply, and the
two drafts are compared wherever both drafted after the same text.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx

from drills.apps import expect
from homeserve.tuning.launcher import free_port
from homeserve.values.engine import RECENT_TOKENS
from tests.support.drafting import DRAFT_TOKENS, PAIRS, SPOKEN_SAMPLING, Pair, Worker, write_pair
from tests.support.engine import job, words
from tests.support.waiting import wait_for

REPLY_TOKENS = 300
PROMPT_TOKENS = (5, RECENT_TOKENS + 2, 1200)
TIE = 0.05
"""Rounding may settle a guess either way if llama-server's two likeliest are within this probability."""
_CANDIDATE = re.compile(r"draft candidate +([01]), pos +(\d+): +(\d+) \( *([\d.]+)\)")


class Guess(NamedTuple):
    token: int
    lead: float
    """How much likelier it was than the next."""


def their_drafts(
    program: Path, pair: Pair, prompt: tuple[int, ...]
) -> tuple[list[int], dict[int, list[Guess]]]:
    """A fresh llama-server's reply, and its drafts by the length of the text before them."""
    port, log = free_port(), pair.model.with_suffix(".log")
    kind = "draft-eagle3" if pair.name == "eagle3" else "draft-mtp"
    flags = f"--port {port} -c 2048 -np 1 -t 1 -v --spec-type {kind} --spec-draft-n-max {DRAFT_TOKENS}"
    # Where it splits a prompt, as it does for a checkpoint, it pairs one token with the wrong EAGLE-3 row.
    flags += " --ctx-checkpoints 0"
    files = ["-m", str(pair.model), *(["-md", str(pair.drafter)] if pair.drafter else [])]
    sampling = ("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias")
    body = {key: getattr(SPOKEN_SAMPLING, key) for key in sampling}
    body |= {"prompt": prompt, "n_predict": REPLY_TOKENS, "return_tokens": True}
    with (
        log.open("w") as output,
        subprocess.Popen([program, *files, *flags.split()], stderr=output) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            wait_for(lambda: "listening on" in log.read_text(errors="replace") or server.poll() is not None)
            expect(server.poll() is None, f"llama-server loads {pair.name}")
            reply: list[int] = client.post("/completion", json=body).raise_for_status().json()["tokens"]
        finally:
            server.terminate()
    return reply, _read_drafts(log.read_text(errors="replace"), prompt, reply)


def _read_drafts(log: str, prompt: tuple[int, ...], reply: list[int]) -> dict[int, list[Guess]]:
    """Each draft comes after the accepted part of the last and one token more."""
    found = _CANDIDATE.findall(log)
    rounds: list[list[Guess]] = []
    for (_, depth, token, best), (_, _, _, second) in zip(found[::2], found[1::2], strict=True):
        if depth == "0":
            rounds.append([])
        rounds[-1].append(Guess(int(token), float(best) - float(second)))
    drafts, written = {}, 1
    for draft in rounds:
        drafts[len(prompt) + written] = draft
        wrong = (at for at, guess in enumerate(draft) if [guess.token] != reply[written + at :][:1])
        written += next(wrong, len(draft)) + 1
    return drafts


def our_drafts(
    pair: Pair, prompt: tuple[int, ...], reply: list[int], misplaced: bool
) -> dict[int, list[int]]:
    worker = Worker(pair.model, pair.params())
    worker.dictate(reply)
    if misplaced:
        worker.misplace_hidden_rows()
    worker.run(job(prompt, len(reply)))
    return {len(text): draft for text, draft in worker.drafts}


def compare(theirs: dict[int, list[Guess]], ours: dict[int, list[int]]) -> tuple[int, int, int]:
    """How many drafts are the same, how many part at a tie, and how many differ."""
    leads = [
        next(
            (guess.lead for guess, token in zip(theirs[at], ours[at], strict=False) if guess.token != token),
            None,
        )
        for at in theirs.keys() & ours.keys()
    ]
    same, tied = leads.count(None), sum(lead is not None and lead <= TIE for lead in leads)
    return same, tied, len(leads) - same - tied


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare our heads' drafts with llama-server's.")
    parser.add_argument("llama_server", type=Path)
    program = parser.parse_args().llama_server
    with tempfile.TemporaryDirectory() as folder:
        for pair in (write_pair(name, Path(folder)) for name in PAIRS):
            for length in PROMPT_TOKENS:
                reply, theirs = their_drafts(program, pair, prompt := words(length, 1))
                same, tied, differing = compare(theirs, our_drafts(pair, prompt, reply, misplaced=False))
                print(f"{pair.name} after {length} tokens: {same} the same, {tied} tied, {differing} differ")
                if length != PROMPT_TOKENS[-1] or pair.name == "gemma4":
                    expect(not differing and same > 0.9 * len(theirs), "our drafts are llama-server's")
                if length == PROMPT_TOKENS[0]:
                    same, _, differing = compare(theirs, our_drafts(pair, prompt, reply, misplaced=True))
                    expect(differing > same / 3, f"with hidden rows one token late, {differing} differ")


if __name__ == "__main__":
    main()
