"""Does the estimate match the worker's real peak, and is it quick?

    python -m benchmarks.sizing [starter] [1b] [speed] [--slots N] [--context N] [--folder DIR]

With no part named it runs all three. It runs on the CPU, prints one JSON object, and exits with 1 if a target
is missed. The 1B model has Llama 3.2 1B's layers, random weights and the starter's tokenizer; `--folder`
keeps it between runs.
"""

import argparse
import asyncio
import itertools
import json
import logging
import random
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.footprint import peak_mb, seconds_to_run
from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.models.header import read_header
from homeserve.models.locate import ModelInfo, fetch_model, inspect_model
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.search import grid
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, Owner, Prompt, Sampling
from tests.support.boxes import estimate
from tests.support.engine import running_engine
from tests.support.shaped import SHAPES, write_shape

DEFAULT_CONTEXT_TOKENS = {"starter": 2048, "1b": 512}
REPLY_TOKENS = 8
RUNS = 5


async def fill_every_slot(
    path: Path, model: ModelInfo, params: EngineParams, settings: Settings
) -> tuple[float, int]:
    """Return the worker's peak resident bytes, and how many cells of the pool were filled."""
    async with running_engine(path, params=params, settings=dict(settings)) as engine:
        draw = random.Random(0)
        tokens = range(100, model.header.vocabulary_size)
        open_requests = [
            engine.run(
                Job(
                    f"slot-{slot}",
                    Prompt(tuple(draw.choices(tokens, k=params.context_tokens - REPLY_TOKENS))),
                    Owner(f"owner-{slot}"),
                    "document",
                    sampling=Sampling(ignore_eos=True),
                )
            )
            for slot in range(params.slots)
        ]
        for request in open_requests:
            while await request.read():
                pass
        status = engine.status()
        peak_bytes = peak_mb(psutil.Process(status.worker_pid)) * 1e6
        return peak_bytes, params.pool_tokens - status.pool.free_tokens


def compare_with_peak(path: Path, slots: int, context_tokens: int) -> dict[str, float]:
    limits = {"slots": slots, "context": context_tokens, "queue_wait_s": 3600}
    settings = Settings.model_validate({"device": "cpu", "limits": limits})
    model = inspect_model(str(path))
    predicted = estimate(settings, model)
    peak_bytes, filled_tokens = asyncio.run(fill_every_slot(path, model, predicted.params, settings))
    error_bytes, allowed_bytes = predicted.plan.total_bytes - peak_bytes, max(0.05 * peak_bytes, 100 * MIB)
    return {
        "slots": slots,
        "context_tokens": context_tokens,
        "filled_tokens": filled_tokens,
        "predicted_mib": round(predicted.plan.total_bytes / MIB),
        "peak_mib": round(peak_bytes / MIB),
        "error_percent": round(100 * error_bytes / peak_bytes, 1),
        "met": abs(error_bytes) <= allowed_bytes and filled_tokens >= 0.98 * slots * context_tokens,
    }


def write_large_vocabulary(path: Path) -> Path:
    """Qwen3 0.6B's shape, no weights, and a made-up BPE vocabulary of its real size: 151,936 tokens."""
    words = (
        "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    tokens = list(itertools.islice(words, SHAPES["qwen3-0.6b"]["vocab_size"]))
    vocabulary = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "token_type": [1] * len(tokens),
        "merges": [f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1],
    }
    logging.getLogger("gguf").setLevel(logging.ERROR)  # it warns that we replace the tokenizer "none"
    return write_shape("qwen3-0.6b", path, metadata={f"tokenizer.ggml.{k}": v for k, v in vocabulary.items()})


def median_s(action: Callable[[], object]) -> float:
    def once() -> float:
        started_at = time.perf_counter()
        action()
        return time.perf_counter() - started_at

    return round(statistics.median(once() for _ in range(RUNS)), 3)


def measure_speed(folder: Path) -> dict[str, float]:
    path = write_large_vocabulary(folder / "large-vocabulary.gguf")
    model, settings = inspect_model(str(path)), Settings(device="cpu")
    planner = estimate(settings, model).planner
    if not planner.loads:
        sys.exit(f"Without its dry run the command would look too quick: {planner.notes}")
    command = [sys.executable, "-m", "homeserve", "estimate", str(path), "--slots", "2", "--context", "2k"]
    times = {
        "header_s": median_s(lambda: read_header(path)),
        "command_s": median_s(lambda: seconds_to_run(command)),
        "start_up_check_s": median_s(lambda: estimate(settings, model, quick=True).params),
        "keystroke_s": median_s(lambda: (Estimate(planner, settings).plan, grid(planner, settings))),
    }
    return times | {"met": times["header_s"] < 0.3 and times["command_s"] < 2}


def model_for(part: str, folder: Path) -> Path:
    starter, shaped = fetch_model("starter"), folder / "llama-3.2-1b.gguf"
    if part == "1b" and not shaped.exists():
        write_shape("llama-3.2-1b", shaped.with_suffix(".part"), starter).rename(shaped)
    return starter if part == "starter" else shaped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--context", type=int)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    known = (*DEFAULT_CONTEXT_TOKENS, "speed")
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(known)}")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for part in arguments.parts or known:
            if part == "speed":
                results[part] = measure_speed(folder)
            else:
                context_tokens = arguments.context or DEFAULT_CONTEXT_TOKENS[part]
                results[part] = compare_with_peak(model_for(part, folder), arguments.slots, context_tokens)
    print(json.dumps(results, indent=2))
    sys.exit(not all(result["met"] for result in results.values()))


if __name__ == "__main__":
    main()
