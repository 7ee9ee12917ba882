"""What the client makes of streams with known timings."""

import pytest
from pytest import approx

from homeserve.loadgen.sample import PlannedRequest
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import measure_speed
from homeserve.values.errors import HomeserveError, UsageError
from tests.support.scripted_server import CUT, URL, Reply, ScriptedServer, chunk, simulate, usage

REQUEST = PlannedRequest(({"role": "user", "content": "Hello"},), 8, "voice")


def use(scripted, action, url=URL, **options):
    async def run():
        async with Server(url, **options) as server:
            return await action(server)

    return simulate(scripted, run())


def time_reply(*script, **reply):
    return use(
        ScriptedServer([Reply(list(script), **reply)]), lambda server: server.send(REQUEST), timeout_s=60
    )


def test_times_follow_vllms_definitions():
    sample = time_reply(
        (0.5, chunk("a")),
        (0.1, chunk("b")),
        (0.7, chunk("c")),
        (0.1, chunk("d", "length")),
        (0, usage(12, 4, timings={"queue_s": 0.25, "pauses": 1})),
    )
    assert (sample.outcome, sample.finish_reason) == ("completed", "length")
    assert (sample.ttft_s, sample.completion_s, sample.tpot_s) == approx((0.5, 1.4, 0.3))
    assert sample.itl_s == approx([0.1, 0.7, 0.1])
    assert sample.longest_pause_s == approx(0.7)
    assert (sample.prompt_tokens, sample.output_tokens, sample.queue_s, sample.pauses) == (12, 4, 0.25, 1)


def test_several_tokens_in_one_chunk_make_one_gap_and_are_counted_from_usage():
    sample = time_reply((1, chunk("a")), (0.8, chunk("b c d e", "stop")), (0, usage(5, 5)))
    assert sample.itl_s == approx([0.8])
    assert (sample.output_tokens, sample.tpot_s) == (5, approx(0.2))


def test_roles_and_keep_alives_are_no_first_token_but_reasoning_is():
    sample = time_reply(
        (0.1, chunk(delta={"role": "assistant", "content": ""})),
        (1, b": keep-alive\r\n\r\n"),
        (1, chunk(delta={"reasoning_content": "hm"})),
        (1, chunk("yes", "stop")),
    )
    assert sample.ttft_s == approx(2.1)


def test_events_may_be_split_anywhere_and_hold_unicode_line_breaks():
    event = 'data:{"choices":[{"delta":{"content":"a\u2028é"},"finish_reason":"stop"}]}\r\n\r\n'.encode()
    sample = time_reply(*((0.01, event[at : at + 1]) for at in range(len(event))))
    assert (sample.outcome, sample.itl_s) == ("completed", [])


def test_what_a_server_does_not_report_is_missing():
    sample = time_reply((1, chunk("a")), (1, chunk("b", "stop", timings={"predicted_ms": 3})))
    assert sample.completed
    assert {sample.output_tokens, sample.tpot_s, sample.queue_s, sample.pauses, sample.cached_tokens} == {
        None
    }


@pytest.mark.parametrize(
    ("ending", "outcome", "words"),
    [
        ((1, CUT), "failed", "connection broke"),
        ((1, chunk("b")), "failed", "ended before the reply was finished"),
        ((1, {"error": {"message": "engine \x1b[31mdied"}}), "failed", "engine  [31mdied"),
        ((1, b"data: <html>\n\n"), "failed", "no chat chunk"),
        ((1, {"choices": "many"}), "failed", "no chat chunk"),
        ((61, chunk("b", "stop")), "timed_out", "within 60 s"),
    ],
)
def test_a_stream_that_does_not_finish_is_not_completed(ending, outcome, words):
    sample = time_reply((1, chunk("a")), ending)
    assert sample.outcome == outcome
    assert words in sample.error


@pytest.mark.parametrize(
    ("status", "body", "outcome", "error"),
    [
        (429, {"error": {"message": "queue full"}}, "rejected", "queue full"),
        (503, {"error": "busy"}, "rejected", "busy"),
        (400, {"error": {"message": "too long"}}, "rejected", "too long"),
        (502, b"<html>", "failed", "HTTP 502 Scripted."),
    ],
)
def test_refusals_are_told_from_failures(status, body, outcome, error):
    sample = time_reply(status=status, body=body)
    assert (sample.outcome, sample.status, sample.error) == (outcome, status, error)


@pytest.mark.parametrize("url", [URL, f"{URL}/v1/", f"{URL}/v1/chat/completions", "127.0.0.1:9"])
def test_any_usual_spelling_of_the_url_reaches_the_route(url):
    async def ask(server):
        await server.connect()
        return await server.send(REQUEST)

    scripted = ScriptedServer()
    assert use(scripted, ask, url).completed
    assert (scripted.bodies[0]["model"], scripted.bodies[0]["class"]) == ("scripted", "voice")


def test_a_server_with_several_models_needs_one_named():
    with pytest.raises(UsageError, match="--model: small, large"):
        use(ScriptedServer(models=("small", "large")), Server.connect)


def test_probing_finds_speeds_and_token_size():
    scripted = ScriptedServer(prompt_token_s=0.004, reply_token_s=lambda _: 0.02)
    speed = use(scripted, lambda server: measure_speed(server, 2000))
    assert speed.estimator.characters_per_token == approx(4, rel=0.01)
    assert speed.estimator.template_tokens == approx(10, abs=1)
    assert (speed.prefill_tokens_per_s, speed.decode_tokens_per_s) == approx((250, 50), rel=0.03)
    assert speed.prefill_s(4000) == approx(16, rel=0.1)


def test_probing_copes_with_a_strict_server_and_a_small_context():
    scripted = ScriptedServer(strict=True, context=100)
    assert use(scripted, measure_speed).estimator.characters_per_token == approx(4, rel=0.05)
    assert "ignore_eos" not in scripted.bodies[-1]


def test_a_server_that_cannot_chat_is_named_with_its_own_words():
    scripted = ScriptedServer([Reply(status=404, body={"error": "model 'x' not found"})])
    with pytest.raises(HomeserveError, match=r"model 'x' not found.*--model"):
        use(scripted, measure_speed)
