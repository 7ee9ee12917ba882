"""What the worker's loop does while the device computes, and what it must have done before."""

import pytest

from homeserve.scheduler.costs import StepCosts
from tests.support.fake_runner import Bench


def watch(bench):
    """Record the reports, launches and lessons of the cost model, in their order."""
    events = []

    def record(owner, method, describe):
        original = getattr(owner, method)

        def recording(*arguments):
            events.append(describe(*arguments))
            return original(*arguments)

        setattr(owner, method, recording)

    record(bench, "send", lambda report: ("report", set(report.next_requests)))
    record(bench.runner, "launch", lambda chunks: ("launch", {chunk.request_id for chunk in chunks}))
    record(bench.runner, "wait", lambda chunks: ("wait", None))
    record(bench.runner.costs, "observe", lambda *_: ("learn", None))
    return events


def test_a_gpu_is_started_before_the_report_is_sent():
    bench = Bench(asynchronous=True)
    bench.submit("ana", 20, 50)
    bench.step(10)
    events = watch(bench)
    bench.step()
    assert [kind for kind, _ in events] == ["launch", "report", "learn", "wait"]


@pytest.mark.parametrize(
    ("step_s", "wakings"), [(0.005, range(5, 12)), (0.06, range(51, 55))], ids=["quick", "slow"]
)
def test_a_cpu_gathers_reports_for_at_most_50_ms_and_never_holds_a_first_token(step_s, wakings):
    bench = Bench(cost_s=lambda *_: step_s, costs=StepCosts(step_s, step_s / 100))
    delays_s, sent_s = [], set()

    def send(report):
        sent_s.add(bench.now_s)
        tokens = [token for change in report.changes for token in getattr(change, "tokens", ())]
        delays_s.extend([bench.now_s - report.at_s] * len(tokens))

    bench.send = send
    bench.submit("ana", 20, 50)
    while len(delays_s) < 50:
        bench.loop.step()
    assert delays_s[0] == delays_s[-1] == 0
    assert max(delays_s) < 0.05
    assert len(sent_s) in wakings


def test_the_engine_always_knows_who_is_in_a_step_that_could_kill_the_worker():
    bench = Bench(slots=3, asynchronous=True)
    events = watch(bench)
    for name, reply in (("ana", 30), ("ben", 5), ("cat", 12), ("dan", 9)):
        bench.submit(name, 700, reply)
        bench.step(3)
    bench.run()
    suspects, steps = None, set()
    for kind, names in events:
        if kind == "report":
            suspects = names
        elif kind == "launch":
            assert names == suspects
            steps.add(frozenset(names))
    assert len(steps) > 4
