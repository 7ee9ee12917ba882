"""A result's raw timings as CSV. Its columns are public: add at the end, never rename."""

import csv
import io

from homeserve.loadgen.sample import Sample
from homeserve.tuning.result import ReplayResult
from homeserve.values.text import inert

_FORMULA_STARTS = ("=", "+", "-", "@")


def raw_timings(result: ReplayResult) -> str:
    """Return CSV with a row for each request of each run. Its columns are public: only add, at the end."""
    output = io.StringIO()
    names = [name for name in (*Sample.model_fields, *Sample.model_computed_fields) if name != "itl_s"]
    writer = csv.writer(output)
    writer.writerow(["play", "concurrency", *names])
    for kind, play in result.plays():
        for sample in play.samples:
            writer.writerow([kind, play.concurrency, *(_cell(getattr(sample, name)) for name in names)])
    return output.getvalue()


def _cell(value: object) -> object:
    """Make untrusted text safe for a spreadsheet: no escape codes, and nothing that reads as a formula."""
    if not isinstance(value, str):
        return value
    text = inert(value).strip()
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
