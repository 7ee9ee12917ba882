import pytest

from homeserve.config.units import GIB
from homeserve.hardware import Machine
from homeserve.tui.top.hardware_panel import draw_box
from homeserve.tui.top.recent import draw_latency
from homeserve.tui.top.requests import draw_requests
from homeserve.tui.top.speed import Speed, draw_digest
from homeserve.tui.top.status_lines import draw_report
from homeserve.tui.top.timeline import Timeline
from homeserve.values.status import EngineTotals
from tests.support.boxes import box, card
from tests.support.readings import make_status, make_steps, make_view
from tests.support.records import make_record, make_rejection


def words(lines):
    return [" ".join(line.plain.replace("━", "").replace("─", "").split()) for line in lines]


def test_slots_come_in_order_then_the_paused_then_the_longest_waiting():
    waiting = {"phase": "waiting", "slot": None, "output_tokens": 0, "computed_tokens": 0}
    views = [
        make_view("a", owner="late", age_s=2, **waiting),
        make_view("b", owner="early", age_s=75, **waiting),
        make_view("c", owner="tagger", request_class="background", phase="paused", slot=None),
        make_view(
            "d",
            owner="scans",
            phase="prefill",
            slot=2,
            computed_tokens=50,
            output_tokens=0,
            tokens_per_s=None,
        ),
        make_view("e"),
    ]
    assert words(draw_requests(make_status(views, slots=3), None, 76, 10))[1:] == [
        "1 kitchen chat writing 100% 200 10 20.0 1.5 s",
        "2 free",
        "3 scans chat reading 25% 200 1.5 s",
        "– tagger background paused 100% 200 10 1.5 s",
        "– early chat queued 200 1m 15s",
        "– late chat queued 200 2.0 s",
    ]


def test_people_behind_one_app_are_told_apart_in_a_narrow_column():
    owners = ["open-webui/anna", "open-webui/bartholomew-jones", "tv/ben", "a-key-with-a-long-name"]
    views = [make_view(owner, owner=owner, slot=slot) for slot, owner in enumerate(owners)]
    shown = [line.split()[1] for line in words(draw_requests(make_status(views), None, 76, 7))[1:5]]
    assert shown == ["open-w…/anna", "…/bartholom…", "tv/ben", "a-key-with-…"]


@pytest.mark.parametrize("selected", [0, 7, 29])
def test_a_long_queue_scrolls_to_the_selected_request(selected):
    views = [make_view(str(n), owner=f"<{n}>", phase="waiting", slot=None, age_s=100 - n) for n in range(30)]
    lines = draw_requests(make_status(views), str(selected), 76, 7)
    (marked,) = [line for line in lines if any(span.style == "selected" for span in line.spans)]
    assert f"<{selected}>" in marked.plain
    assert len(lines) == 7 and "more" in lines[-1].plain


def test_the_timeline_shows_a_join_a_pause_and_a_leave():
    timeline = Timeline()
    timeline.add(make_status(running=1, steps=make_steps("A ", "aB", "ab")))
    timeline.add(make_status(running=1, steps=make_steps("ab", "aC", "ac", "a ", "aB", " b", first=3)))
    assert [line.plain for line in timeline.draw(2, 12, 2)] == ["1 ··●━━━━━━·", "2 ···●━●━·●━"]


def test_a_request_that_sits_out_a_step_is_waiting_and_has_not_left():
    timeline = Timeline()
    timeline.add(make_status([make_view("b", slot=1)], steps=make_steps("aB", "a ", " B", "a ")))
    assert [line.plain for line in timeline.draw(2, 6, 2)] == ["1 ●━╌━", "2 ●╌▒╌"]


def test_the_last_request_is_seen_to_leave():
    timeline = Timeline()
    for _ in range(3):
        timeline.add(make_status(steps=make_steps("A", "a")))
    assert timeline.draw(1, 6, 1)[0].plain == "1 ●━··"


def test_a_join_stays_in_view_after_a_thousand_alike_steps():
    timeline = Timeline()
    timeline.add(make_status([make_view("a")], steps=make_steps("A", *"a" * 1000)))
    assert "●━━ kitchen ━━" in timeline.draw(1, 76, 1)[0].plain
    assert "●" not in timeline.draw(1, 20, 1)[0].plain


def test_the_timeline_goes_on_when_a_new_daemon_counts_from_one():
    timeline = Timeline()
    timeline.add(make_status(running=1, steps=make_steps("a", first=900)))
    timeline.add(make_status(running=1, steps=make_steps("B", "b")))
    assert timeline.draw(1, 5, 1)[0].plain == "1 ●●━"


def test_speed_follows_the_totals_and_is_never_negative_after_a_restart():
    speed, rates = Speed(), []
    for uptime_s, tokens in [(10, 500), (12, 600), (1, 0), (2, 30)]:
        speed.add(make_status(uptime_s=uptime_s, totals=EngineTotals(output_tokens=tokens)))
        rates.append(speed.output_tokens_per_s)
    assert rates == [0, 50, 0, 30]


def test_a_card_shows_its_readings_and_a_missing_one_blanks_only_itself():
    readings = {"used_bytes": 9 * GIB, "load_percent": 87, "temperature_c": 64}
    shown = [
        words(draw_box(make_status(hardware=box(card(power_w=w, **readings))), 37, 6)) for w in (142, None)
    ]
    assert shown[0][:4] == [
        "KV 28.2k tok free",
        "1,200 active 3,400 cached",
        "VRAM 9.0/12.0 GiB",
        "GPU 87% 64°C 142 W",
    ]
    assert shown[1][3] == "GPU 87% 64°C –"


@pytest.mark.parametrize(
    ("hardware", "line"),
    [
        (box(), "GPU none found: running on the CPU"),
        (box(card(0, problem="It fell off the bus.")), "GPU its driver does not answer"),
        (Machine(), "GPU no readings"),
    ],
)
def test_the_states_without_a_working_card(hardware, line):
    assert line in words(draw_box(make_status(hardware=hardware), 37, 6))


def test_latency_is_judged_against_each_class_s_own_target():
    records = [make_record(request_class=name, prefill_s=2.0) for name in ("voice", "chat")]
    status = make_status(records=records)
    assert words(draw_latency(status, 76))[2:] == [
        "voice 1 2.0 s 2.0 s ✗ 1.0 s 50 ms 50 ms ✓ 200 ms 0%",
        "chat 1 2.0 s 2.0 s ✓ 3.0 s 50 ms 50 ms ✓ 200 ms 100%",
    ]
    assert words(draw_digest(status, 35))[0] == "1st token 2.0 s ✗ of 1.0 s voice"


def test_nothing_from_outside_reaches_the_terminal_as_a_control_character():
    name = "a\x1b[2J\x9b\u202e\nb"
    records = [make_rejection(name, owner_label=name)]
    hardware = box(card(name=name))
    status = make_status([make_view(owner=name)], records, name, model=name, hardware=hardware)
    timeline = Timeline()
    timeline.add(status.model_copy(update={"steps": make_steps(*"a" * 900)}))
    lines = [*draw_report(status, 100), *draw_box(status, 60, 20), *timeline.draw(1, 80, 1)]
    assert sum("[2J" in line.plain for line in lines) == 7
    assert all(line.plain.isprintable() for line in lines)
