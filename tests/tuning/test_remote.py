"""Measuring a server that is not ours, and the tables and files made from a result."""

import csv
import io
import re

import pytest
from pytest import approx

from homeserve.config.settings import Settings
from homeserve.loadgen.server import Server
from homeserve.loadgen.workload import Workload
from homeserve.tui.roles import screen_console
from homeserve.tuning.objective import ReplayOptions
from homeserve.tuning.remote import RemoteReplay
from homeserve.tuning.report.html import html_report
from homeserve.tuning.report.tables import raw_timings
from homeserve.tuning.report.terminal import draw_result
from homeserve.values.errors import UsageError
from tests.support.scripted_server import URL, ScriptedServer, simulate

KIND = {"class": "voice", "prompt_tokens": 40, "reply_tokens": 5}


def replay(scripted, quick=True, levels=(1, 2, 4, 8), **workload):
    options = ReplayOptions(Workload(**{"name": "test", "requests": [KIND], **workload}), levels, quick)
    return simulate(scripted, RemoteReplay(Server(URL), Settings(), options).run())


@pytest.fixture(scope="module")
def one_slot():
    scripted = ScriptedServer(models=("<b>model</b>",), slots=1, reply_token_s=lambda _: 0.1)
    return scripted, replay(scripted)


def test_every_level_runs_whatever_it_misses(one_slot):
    _, result = one_slot
    assert [level.concurrency for level in result.levels] == [1, 2, 4, 8]
    assert [level.output_tokens_per_s for level in result.levels] == approx([10] * 4, rel=0.02)
    assert (result.levels[3].breaches[0].rule, result.recommendation) == ("first_token", None)
    assert "may have fewer slots" in " ".join(result.notes)


def test_no_level_finds_an_earlier_prompt_in_the_cache(one_slot):
    prompts = [body["messages"][-1]["content"] for body in one_slot[0].bodies if body["max_tokens"] == 5]
    assert len(set(prompts)) == len(prompts) == 64


def test_the_table_fits_80_columns_and_marks_what_is_missing_or_thin(one_slot):
    console = screen_console("dark")
    lines = console.render_lines(draw_result(one_slot[1]), console.options.update_width(80))
    text = "\n".join("".join(segment.text for segment in line) for line in lines)
    assert re.search(
        r"^ +4 +1\.6/1\.6\* +0\.10/0\.10\* +0\.10/0\.10\* +– +2\.0/2\.0\*", text, re.MULTILINE
    ), text
    assert "Level 8: The p95 first token of voice requests" in text


def test_the_report_is_self_contained_and_a_servers_words_stay_text(one_slot):
    page = html_report(one_slot[1])
    assert page.count("<svg") == 4 + 4
    assert "&lt;b&gt;model" in page
    assert not re.search(r"<b>|<script|src=|href=|url\(|@import", page)


def test_raw_timings_have_a_row_for_each_request(one_slot):
    rows = list(csv.DictReader(io.StringIO(raw_timings(one_slot[1]))))
    assert len(rows) == 64
    assert (float(rows[0]["tpot_s"]), rows[0]["queue_s"]) == (approx(0.1), "")


@pytest.mark.parametrize(
    ("text", "cell"),
    [("=1+1", "'=1+1"), ("\t@SUM(A1)", "'@SUM(A1)"), ("-2", "'-2"), ("a\x1b[2J\r\n=b, c", "a [2J  =b, c")],
)
def test_text_in_the_raw_timings_stays_text(one_slot, text, cell):
    result, fields = one_slot[1].model_copy(deep=True), ("name", "error", "finish_reason")
    result.levels[0].samples[0] = result.levels[0].samples[0].model_copy(update=dict.fromkeys(fields, text))
    row = next(csv.DictReader(io.StringIO(raw_timings(result))))
    assert [row[field] for field in fields] == [cell] * 3


def test_a_server_that_fails_every_request_still_gets_a_report():
    result = replay(
        ScriptedServer(dies_above_tokens=400), levels=(1, 8), requests=[{**KIND, "prompt_tokens": 900}]
    )
    assert [(level.failed, level.goodput, level.ttft_s) for level in result.levels] == [(16, 0, None)] * 2
    assert "did not complete" in html_report(result)


def test_timed_arrivals_grow_with_the_level():
    result = replay(ScriptedServer(), levels=(1, 4), arrivals="timed", rate_per_minute=30)
    assert result.levels[0].samples[-1].sent_s == approx(4 * result.levels[1].samples[-1].sent_s)
    assert result.workload.rate_per_minute == 30


def test_homeserve_also_reports_its_cache():
    result = replay(ScriptedServer(is_homeserve=True, reply_token_s=lambda _: 0.1), levels=(1, 4))
    assert [level.peak_kv_tokens for level in result.levels] == approx([50, 200], rel=0.1)


def test_filling_an_unknown_context_asks_for_its_size():
    with pytest.raises(UsageError, match="--context"):
        replay(ScriptedServer(), quick=False, requests=[{**KIND, "fill_context": True}])
