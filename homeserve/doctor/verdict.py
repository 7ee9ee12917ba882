"""Under overload, one symptom asks for more of a limit and another for less. The owner gets one answer."""

import re
from collections.abc import Iterable, Iterator

from homeserve.doctor.findings import Finding, warning
from homeserve.doctor.symptoms import compute_fix
from homeserve.status import DaemonStatus

_SLOTS, _MEMORY = r"[^.]*`limits\.slots`", r"[^.]*`limits\.(pool|context)`"


def reconcile(findings: Iterable[Finding], status: DaemonStatus | None) -> Iterator[Finding]:
    """Remove fixes that contradict each other, such as raising and lowering the slots, and add a verdict."""
    found = list(findings)
    fixes = [fix for finding in found for fix in finding.fixes]

    def pulled_both_ways(limit: str) -> bool:
        return all(any(re.match(way + limit, fix) for fix in fixes) for way in ("Raise", "Lower"))

    dropped, verdicts = [], []
    if pulled_both_ways(_SLOTS):
        dropped.append(f"(Raise|Lower){_SLOTS}")
        verdicts.append(
            warning(
                "speed",
                "Leave `limits.slots` as it is: more would slow each reply, and fewer would lengthen the "
                "queue. At its busiest, this box is asked for more than it can compute.",
                compute_fix(status),
                "Run the background jobs at a quieter time, or cap their keys with `--max-concurrent`.",
            )
        )
    if pulled_both_ways(_MEMORY):
        dropped.append(f"Raise{_MEMORY}")
        verdicts.append(
            warning(
                "memory",
                "Conversations want more room, but memory is already short, and that comes first.",
                "Choose a smaller `model`, or a smaller quantization of it, to make room for both.",
            )
        )
    for finding in found:
        kept = (fix for fix in finding.fixes if not any(re.match(pattern, fix) for pattern in dropped))
        yield finding.model_copy(update={"fixes": tuple(kept)})
    yield from verdicts
