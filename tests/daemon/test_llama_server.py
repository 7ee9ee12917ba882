"""llama-server's own routes, as the editors' plug-ins and Frigate call them."""

from contextlib import ExitStack

from tests.support.daemon import running_daemon
from tests.support.wire import chunks_of, endless, saying, unread_request, wait_for_phases

CURSOR = {
    "input_prefix": "def double(n):\n",
    "prompt": "    return ",
    "input_suffix": "\nprint(double(2))\n",
    "input_extra": [{"filename": "half.py", "text": "def half(n): ...\n", "time": 1}],
    "n_predict": 128,
    "samplers": ["top_k", "top_p", "infill"],
    "id_slot": 0,
    "n_cmpl": 3,
}


def infill(daemon, **fields):
    return daemon.http.post("/infill", json=CURSOR | fields).raise_for_status()


def test_infill_puts_the_cursors_line_before_the_gap_and_stops_at_the_indent(daemon):
    daemon.script(reply="n * 2\n    # twice\ndef other")
    response = infill(daemon, n_indent=4)
    assert response.text.startswith('{"content":"n * 2\\n    # twice')  # llama.vim allows no space here
    assert "def other" not in response.text and response.headers["x-homeserve-class"] == "code"
    assert response.json()["generation_settings"]["n_ctx"] == 6144
    gap = "<|fim_prefix|>def double(n):\n    return <|fim_suffix|>\nprint(double(2))\n<|fim_middle|>"
    assert daemon.prompt().endswith(gap) and "def half" in daemon.prompt()


def test_a_warm_up_is_background_work_that_the_next_keystroke_finds_cached(daemon):
    daemon.script(reply="n * 2")
    extra = [{"text": "# A long file.\n" * 20}]
    warm_up = infill(daemon, input_extra=extra, input_prefix="", input_suffix="", prompt="", n_predict=0)
    assert (warm_up.json()["content"], warm_up.headers["x-homeserve-class"]) == ("", "background")
    wanted = ["content", "timings/cache_n", "truncated"]
    reply = infill(daemon, input_extra=extra, response_fields=[*wanted, "no/such"]).json()
    assert list(reply) == wanted and reply["timings/cache_n"] > len(extra[0]["text"])


def test_a_vast_file_is_cut_and_never_refused(daemon):
    assert infill(daemon, input_prefix="x = 1\n" * 50_000, n_predict=1).json()["truncated"]


def test_past_its_time_a_reply_ends_with_its_line(daemon):
    daemon.script(reply="n * 2\n    more\n")
    assert infill(daemon, t_max_predict_ms=0.001).json()["content"] == "n * 2\n"
    assert infill(daemon, t_max_predict_ms=60_000).json()["content"] == "n * 2\n    more\n"


def test_a_busy_server_has_nothing_to_suggest(slow):
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(unread_request(slow, endless(model="any:code")))
        wait_for_phases(slow, "decode", "decode", "waiting", "waiting")
        response = infill(slow)
    assert (response.json()["content"], response.headers["x-homeserve-refused"]) == ("", "queue_full")
    assert response.json()["generation_settings"]["n_ctx"] == 8192


def test_continue_streams_a_finished_prompt(daemon):
    daemon.script(reply="n * 2;END")
    request = {"prompt": "<|fim_prefix|>a<|fim_middle|>", "stream": True, "stop": ["END"]}
    chunks, _ = chunks_of(daemon.http.post("/completion", json=request).text)
    assert "".join(chunk["content"] for chunk in chunks) == "n * 2;"
    assert [chunks[-1][name] for name in ("stop", "stopping_word", "tokens_evaluated")] == [True, "END", 4]
    refusal = daemon.http.post("/completion", json={"prompt": "x" * 7000}).json()["error"]
    assert "exceeds the available context size (6144 tokens)" in refusal["message"]
    assert (refusal["code"], refusal["n_ctx"]) == ("context_length_exceeded", 6144)


def test_discovery(daemon):
    props = daemon.http.get("/props", params={"model": "talker"}).json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (6144, 4)
    assert props["chat_template_caps"]["supports_tools"] and not props["modalities"]["vision"]
    assert daemon.http.get("/models").json() == daemon.http.get("/v1/models").json()
    assert daemon.http.get("/v1/health").json()["status"] == "ok"
    assert daemon.http.post("/chat/completions", json=saying("Hi", max_tokens=1)).json()["choices"]
    assert "Ollama is running" in daemon.http.get("/").text


def test_an_editor_that_names_no_model_gets_one_that_can_fill_in(
    tiny_dense, talker, embedder_model, tmp_path
):
    models = {"coder": {"model": str(talker), "limits": {"context": 512}}, "search": str(embedder_model)}
    with running_daemon(tiny_dense, tmp_path, {"models": models}) as daemon:
        assert infill(daemon, n_predict=1).json()["model"] == "coder"
        assert "fill-in" in daemon.http.post("/infill", json=CURSOR | {"model": "tiny-dense"}).text
        assert "EMBEDDING_MODEL=search" in daemon.run("connect", "paperless").stdout
