"""Who gets a long chat trimmed, and how they are told."""

import json

from homeserve.access import KeyStore, Rights

HEADER = "x-homeserve-dropped-messages"
TURNS = [
    {"role": role, "content": f"Turn {number}. " + "x" * 30}
    for number in range(12)
    for role in ("user", "assistant")
]
MESSAGES = [{"role": "system", "content": "Be brief."}, *TURNS, {"role": "user", "content": "And now?"}]
CHAT = {"messages": MESSAGES, "max_tokens": 8, "stream": False}


def test_each_dialect_and_key_has_its_rule_and_the_owner_is_told(start):
    short = start(reply="Fine.")
    store = KeyStore(short.state_dir)
    plain, trimming = store.add("agent", Rights()), store.add("webui", Rights(truncate=True))
    cases = [
        ("/api/chat", plain, {}, True),
        ("/api/chat", plain, {"stream": True}, True),
        ("/api/chat", trimming, {"truncate": False}, False),
        ("/v1/chat/completions", plain, {}, False),
        ("/v1/chat/completions", plain, {"truncate": True}, True),
        ("/v1/chat/completions", trimming, {}, True),
        ("/v1/chat/completions", trimming, {"truncate": False}, False),
        ("/v1/messages", plain, {}, False),
        ("/v1/messages", trimming, {}, True),
        ("/v1/responses", plain, {"input": MESSAGES, "truncation": "auto"}, True),
        ("/v1/responses", trimming, {"input": MESSAGES, "truncation": "disabled"}, False),
    ]
    for route, key, fields, trims in cases:
        reply = short.http.post(route, json=CHAT | fields, headers={"X-Api-Key": key})
        if not trims:
            assert (reply.status_code, "context_length_exceeded" in reply.text) == (400, True), (
                route,
                fields,
            )
            continue
        kept = [turn for turn in TURNS if f"{turn['role']}:{turn['content']}" in short.prompt()]
        dropped = int(reply.headers[HEADER])
        assert 0 < dropped == len(TURNS) - len(kept), (route, fields)
        assert "Be brief." in short.prompt() and "And now?" in short.prompt()
    short.wait_for(lambda: f"its {dropped} oldest messages dropped" in short.log())

    short.stop()  # which writes the last of the history
    findings = json.loads(short.run("doctor", "--json").stdout)["findings"]
    (told,) = [finding["message"] for finding in findings if finding["check"] == "trimming"]
    assert told.startswith("6 of 11 requests") and "agent, webui" in told


def test_a_context_stops_growing_once_its_chat_is_trimmed(daemon):
    daemon.script(reply="Fine.")
    context, sizes, trimmed = [], [], False
    for number in range(16):
        request = {"prompt": f"Turn {number}. " + "x" * 700, "context": context, "stream": False}
        reply = daemon.http.post("/api/generate", json=request).raise_for_status()
        context, trimmed = reply.json()["context"], trimmed or HEADER in reply.headers
        sizes.append(len(context))
    assert trimmed and 3 * max(sizes) < 6144 and "Turn 14." in daemon.prompt()
