"""What the worker's loop does while the device computes, and what it must have done before."""

import pytest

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


@pytest.mark.parametrize(
    ("asynchronous", "order"),
    [(True, ["launch", "report", "learn", "wait"]), (False, ["learn", "report", "launch", "wait"])],
    ids=["GPU", "CPU"],
)
def test_a_gpu_is_started_first_and_a_cpu_holds_no_token_back(asynchronous, order):
    bench = Bench(asynchronous=asynchronous)
    bench.submit("ana", 20, 50)
    bench.step(10)
    events = watch(bench)
    bench.step()
    assert [kind for kind, _ in events] == order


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
