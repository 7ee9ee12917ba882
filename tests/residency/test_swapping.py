"""What to load and unload: for any one moment, and for a household played out over time."""

from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.config.settings import Swapping
from homeserve.residency.swapping import ModelState, plan_swap

VOICE, CHAT, BACKGROUND = 0, 1, 4
RULES = Swapping(least_stay_s=10, longest_wait_s=60, return_after_s=120)
ROOM = {"card": 10, "ram": 10}


def model(size, presence="loaded", priority=None, **facts):
    return ModelState({"card": size}, presence, priority, **{"stayed_s": 500, **facts})


def swap_of(*models):
    return plan_swap(models, ROOM, RULES, VOICE)


def fit(models):
    return all(sum(each.needs.get(name, 0) for each in models) <= size for name, size in ROOM.items())


def test_the_idle_go_before_the_busy_and_the_default_last():
    default, stale, fresh = model(3, default=True, idle_s=900), model(3, idle_s=50), model(3, idle_s=5)
    assert swap_of(default, stale, fresh, model(4, "unloaded", CHAT)).unload == [stale]
    assert swap_of(default, model(3, priority=BACKGROUND), model(7, "unloaded", CHAT)).unload == [default]


def test_a_busy_model_drains_until_the_wait_is_too_long():
    busy = model(8, priority=CHAT)
    patient = swap_of(busy, model(8, "unloaded", BACKGROUND, waited_s=59))
    assert (patient.unload, patient.drain) == ([], {busy: BACKGROUND})
    assert swap_of(busy, model(8, "unloaded", BACKGROUND, waited_s=60)).unload == [busy]


def test_the_default_comes_back_once_the_other_has_been_idle():
    default = model(8, "unloaded", default=True, expected=True)
    assert not swap_of(default, model(8, idle_s=119)).unload
    assert swap_of(default, model(8, idle_s=120)).unload
    assert swap_of(default).load == [default]
    assert not swap_of(model(8, "unloaded", expected=True), model(8, idle_s=900)).unload


seconds = st.sampled_from([0, 5, 10, 59, 60, 500])
needs = st.fixed_dictionaries({"card": st.integers(0, 10), "ram": st.integers(0, 10)})
moments = st.lists(
    st.builds(
        ModelState,
        needs,
        st.sampled_from(["unloaded", "unloaded", "loading", "loaded", "loaded", "unloading"]),
        st.sampled_from([None, VOICE, CHAT, BACKGROUND]),
        *[seconds] * 3,
        *[st.booleans()] * 3,
    ),
    max_size=5,
).map(lambda models: _possible(models))


def _possible(models):
    kept = []
    for each in models:
        if fit([other for other in (*kept, each) if other.presence != "unloaded"]):
            kept.append(each)
    return kept


@given(moments)
@settings(max_examples=400)
def test_any_moment(models):
    swap = swap_of(*models)
    holding = [each for each in models if each.presence != "unloaded"]
    waiting = [each for each in models if each.presence == "unloaded" and each.priority is not None]
    voice_waits = any(each.priority == VOICE for each in waiting)

    assert fit([*holding, *swap.load]), "memory that is still being freed is not handed out"
    assert all(each in waiting or (each.expected and each.presence == "unloaded") for each in swap.load)
    assert all(each.presence in ("loading", "loaded") and each.priority != VOICE for each in swap.unload)
    if not voice_waits:
        assert all(each.presence == "loaded" and each.stayed_s >= 10 for each in swap.unload)
        assert not any(each.catching_up and each.priority is not None for each in swap.unload)
    if not waiting:
        assert not swap.drain and all(each.priority is None and each.idle_s >= 120 for each in swap.unload)

    staying = [each for each in (*holding, *swap.load) if each.presence != "unloading"]
    spared = [each for each in staying if each not in swap.unload]
    if swap.unload:
        wanted = [each for each in models if each.presence == "unloaded" and each not in swap.load]
        earlier = [each for each in spared if each not in swap.load]
        assert any(fit([*earlier, each]) for each in wanted), "somebody gains by it"
    speakers = [each for each in models if each.priority == VOICE]
    if len(speakers) == 1 and voice_waits:
        assert fit({*spared, *speakers}), "a voice command waits for no other model"


@dataclass
class Played:
    size: int
    default: bool
    presence: str = "unloaded"
    since_s: int = 0
    used_s: int = 0
    wanted_s: int | None = None
    expected: bool = False
    catching_up: bool = False
    drain_from: int | None = None
    begun: list = field(default_factory=list)
    waiting: list = field(default_factory=list)
    """Each [priority, seconds of work left]."""

    def admitted(self):
        return [job for job in self.waiting if self.drain_from is None or job[0] < self.drain_from]

    def state(self, now_s):
        priority = min((job[0] for job in (*self.begun, *self.admitted())), default=None)
        wanted = priority is not None and self.presence in ("unloading", "unloaded")
        self.wanted_s = (now_s if self.wanted_s is None else self.wanted_s) if wanted else None
        waited_s = now_s - self.wanted_s if wanted else 0
        times = waited_s, now_s - self.since_s, now_s - self.used_s
        flags = self.default, self.expected, self.catching_up
        return ModelState({"card": self.size}, self.presence, priority, *times, *flags)


LOAD_S = 3
arrivals = st.tuples(
    st.integers(0, 200), st.integers(0, 2), st.integers(CHAT, BACKGROUND), st.integers(1, 150)
)


@given(st.tuples(*[st.integers(3, 10)] * 3), st.lists(arrivals, max_size=8))
@settings(max_examples=40)
def test_over_time_every_request_ends_within_its_bound_and_the_default_is_back(sizes, requests):
    house = [Played(size, index == 0, expected=index == 0) for index, size in enumerate(sizes)]
    longest_wait_s, now_s, last_work_s = 0, 0, 200
    while now_s < last_work_s + RULES.return_after_s + 10:
        now_s += 1
        assert now_s < 5000, "they are swapping for ever"
        for _, index, priority, work_s in (request for request in requests if request[0] == now_s - 1):
            house[index].waiting.append([priority, work_s])
        states = {each.state(now_s): each for each in house}
        longest_wait_s = max(longest_wait_s, *(state.waited_s for state in states))
        swap = swap_of(*states)
        for state, each in states.items():
            each.drain_from = swap.drain.get(state)
            if state in swap.load:
                each.presence, each.since_s, each.expected = "loading", now_s, False
            elif state in swap.unload:
                each.presence, each.expected, each.catching_up = "unloading", each.default, bool(each.begun)
            elif each.presence == "unloading":
                each.presence = "unloaded"
            elif each.presence == "loading" and now_s - each.since_s >= LOAD_S:
                each.presence, each.since_s, each.used_s = "loaded", now_s, now_s
            elif each.presence == "loaded":
                admitted = each.admitted()
                each.waiting = [job for job in each.waiting if job not in admitted]
                each.begun = [[priority, s - 1] for priority, s in (*each.begun, *admitted) if s > 1]
                each.catching_up = False
            if each.begun or each.waiting:
                each.used_s, last_work_s = now_s, max(last_work_s, now_s)
    # Each of the two others may be ahead of it in the line, and then has its load and its least stay.
    assert longest_wait_s <= RULES.longest_wait_s + 2 * (2 + LOAD_S + RULES.least_stay_s) + 2
    assert house[0].presence == "loaded"
