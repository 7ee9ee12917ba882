"""Can this engine run this model on this box, and was that ever proven?"""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from homeserve.config.settings import Proof, Settings
from homeserve.doctor.engine import check_engine, check_mesa
from homeserve.doctor.findings import Finding, failure, note, ok, warning
from homeserve.doctor.running import RESTART
from homeserve.engine.model_file import ModelFile
from homeserve.engine.tokenizing import Tokenizer
from homeserve.hardware import read_machine
from homeserve.hardware.build import has_engine
from homeserve.models.locate import STARTER, STARTER_NOTICE, ModelInfo, inspect_model, local_path
from homeserve.sizing.estimate import Estimate, estimate
from homeserve.sizing.planner import DEFAULT_CONTEXT_TOKENS
from homeserve.status import DaemonStatus
from homeserve.tuning.proof import describe_today, differences
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_bytes

_PROVE = "Run `homeserve setup`: it replays the worst case and records what it proved."


def check_model_on_box(
    settings: Settings, status: DaemonStatus | None, *, unseen_daemon: bool
) -> Iterator[Finding]:
    """The model, the engine, the fit and the proof. Each is checked as far as those before it allow."""
    machine = read_machine()
    model, finding = _check_model(settings)
    yield finding
    if model and status and status.model != model.name:
        yield warning("model", f"The daemon serves {status.model} instead.", RESTART)
    sized = refusal = None
    if model:
        try:
            sized = estimate(settings, model, machine, released=status.held() if status else None)
        except HomeserveError as error:
            refusal = str(error)
    engine = check_engine(settings, machine, sized)
    yield engine
    yield from check_mesa(settings, machine)
    if refusal and refusal != engine.message:
        yield failure("fit", refusal)
    if model and sized:
        yield _check_fit(sized, daemon_unmeasured=unseen_daemon or bool(status and status.state == "loading"))
        yield check_proof(settings.proof, describe_today(settings, model, sized.geometry, machine))


def _check_fit(sized: Estimate, *, daemon_unmeasured: bool) -> Finding:
    message = " ".join([sized.summary, *(text for text in sized.notes if text not in sized.planner.notes)])
    if sized.verdict == "fits":
        return ok("fit", message)
    if sized.verdict == "unknown":
        return warning("fit", message)
    if daemon_unmeasured:
        return note("fit", "Unknown until the daemon is ready and says how much of the memory is its own.")
    return failure("fit", message, *([str(advice) for advice in sized.advice] or [sized.last_resort]))


def check_proof(proof: Proof | None, today: Proof) -> Finding:
    if proof is None:
        return note("proof", "These limits have never been proven with every slot full.", _PROVE)
    if changes := differences(proof, today):
        return warning("proof", f"The limits were proven on {proof.date}, but {'; '.join(changes)}.", _PROVE)
    limits = f"{proof.slots} × {proof.context:,} tokens"
    return ok("proof", f"{limits} were proven on {proof.date}, on today's model, device and engine.")


def _check_model(settings: Settings) -> tuple[ModelInfo | None, Finding]:
    try:
        if local_path(settings.model) is None:  # The doctor must work with the network down.
            message = f"{settings.model} is not downloaded yet, so it and its fit are unchecked."
            return None, note(
                "model", message, "`homeserve serve` fetches it; `homeserve estimate` sizes it first."
            )
        model = inspect_model(settings.model)
    except HomeserveError as error:
        return None, failure("model", str(error))
    try:
        if model.path and has_engine():
            asyncio.run(_try_template(model.path, settings.chat_template))
    except HomeserveError as error:
        return model, failure("model", str(error))
    if settings.model == STARTER:
        return model, note("model", STARTER_NOTICE)
    if model.notes:
        return model, note("model", " ".join(model.notes))
    facts = f"{model.header.architecture}, {format_bytes(model.file_bytes)}"
    template = "works" if has_engine() else "is untried"
    return model, ok("model", f"{model.name} ({facts}) is whole, and its chat template {template}.")


async def _try_template(model_path: Path, template_path: Path | None) -> None:
    tokenizer = Tokenizer(ModelFile.read(model_path), DEFAULT_CONTEXT_TOKENS, template_path)
    try:
        await tokenizer.start()
    finally:
        await tokenizer.close()
