"""Embeddings and reranking through a real daemon, held against BERT in numpy."""

import asyncio
import json
import os
import resource
import signal
from urllib.parse import urlsplit

import numpy as np
import ollama
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.access import KeyStore, Rights
from homeserve.history.store import read_records
from tests.daemon.conftest import scripted_daemon
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import CHAT, endless, saying, send_input, unread_request

TEXTS = ["The boiler was serviced in March.", "Zoë's café opens at 7:30 — 早安!", "", "word " * 700]
QUERIES = {
    "How many people live in Berlin?": [
        "Berlin is well known for its museums.",
        "New York City is famous for the Metropolitan Museum of Art.",
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    ],
    "when was the boiler serviced": [
        "The plumber came on 3 March and serviced the boiler.",
        "When the kettle boils, pour the water over the tea.",
        "Our car was serviced last June.",
        "The boiler is in the cellar.",
    ],
}


@pytest.fixture(scope="module")
def house(talker, embedder_model, reranker_model, tmp_path_factory):
    """It starts under the usual soft limit of 1,024 open files."""
    folder = tmp_path_factory.mktemp("embeddings")
    causal = write_shape(
        "tiny-dense", folder / "causal.gguf", Vocabulary(), metadata={"llama.pooling_type": 3}
    )
    models = {
        "search": {"model": str(embedder_model), "aliases": ["all-minilm"]},
        "rerank": str(reranker_model),
        "causal": {"model": str(causal), "limits": {"context": 256}},
    }
    settings = {"models": models, "limits": {"context": 8192, "queue_length": 2}}
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with scripted_daemon(talker, folder, settings, step_s=0.01) as daemon:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 4096), hard), hard))
            yield daemon
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def embed(daemon, texts, model="search", **fields):
    response = daemon.http.post("/api/embed", json={"model": model, "input": texts, **fields})
    return np.array(response.raise_for_status().json()["embeddings"])


def status_of(daemon, name):
    return next(model for model in daemon.status()["models"] if model["name"] == name)


def test_vectors_are_the_references_in_both_dialects(house, openai_for, ollama_for, embedder_reference):
    reference = np.array([embedder_reference.embed(text) for text in TEXTS])
    reply = openai_for(house).embeddings.create(model="All-MiniLM:latest", input=TEXTS)  # asks for base64
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == sum(min(len(embedder_reference.tokenize(t)) + 2, 512) for t in TEXTS)
    client = ollama_for(house)
    for vectors in ([item.embedding for item in reply.data], client.embed("search", TEXTS).embeddings):
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
        assert min((np.array(vectors) * reference).sum(axis=1)) >= 0.995
    unscaled = np.array(client.embeddings("search", TEXTS[0]).embedding)
    assert np.linalg.norm(unscaled) > 2 and unscaled @ reference[0] / np.linalg.norm(unscaled) >= 0.995


def test_base64_is_really_sent_and_fewer_dimensions_are_scaled_again(house):
    asked = {"model": "search", "input": "a", "encoding_format": "base64", "dimensions": 3}
    assert len(house.http.post("/v1/embeddings", json=asked).json()["data"][0]["embedding"]) == 16
    whole, short = embed(house, "a", dimensions=384)[0], embed(house, "a", dimensions=64)[0]
    assert len(whole) == 384 and short == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-5)


def test_a_model_with_a_cache_gives_each_text_its_own_vector_whatever_shares_its_pass(house):
    texts = ["one", "two two", "x" * 900, "one"]
    together = embed(house, texts, "causal", truncate=True)
    alone = np.concatenate([embed(house, text, "causal", truncate=True) for text in texts])
    assert min((together * alone).sum(axis=1)) > 0.999 > together[0] @ together[1]


def test_documents_are_ranked_as_the_reference_ranks_them(house, reranker_reference):
    for query, documents in QUERIES.items():
        body = house.http.post("/v1/rerank", json={"model": "rerank", "query": query, "documents": documents})
        results, logits = body.json()["results"], [reranker_reference.score(query, d) for d in documents]
        assert [result["index"] for result in results] == list(np.argsort(logits)[::-1])
        scores = np.array([result["relevance_score"] for result in results])
        assert np.log(scores / (1 - scores)) == pytest.approx(sorted(logits, reverse=True), abs=0.1)
    wrapped = [{"text": document} for document in ("filler " * 2000, *documents)]
    asked = {"query": query, "documents": wrapped, "top_n": 1, "return_documents": True}
    (best,) = house.http.post("/v1/reranking", json=asked).json()["data"]
    assert (best["index"], best["document"]["text"]) == (1, documents[0])


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        (
            "/v1/embeddings",
            {"model": "text-embedding-3-small", "input": "a"},
            404,
            "Ask for causal or search",
        ),
        ("/api/embed", {"input": "a"}, 404, "Ask for causal"),
        ("/api/embed", {"model": "talker", "input": "a"}, 400, "is a chat model"),
        ("/v1/rerank", {"model": "search", "query": "a", "documents": ["b"]}, 400, "Ask for rerank"),
        (CHAT, saying("a", model="search"), 400, "cannot write answers"),
        ("/v1/embeddings", {"model": "search", "input": "a", "dimensions": 1536}, 400, "vectors have 384"),
        ("/v1/embeddings", {"model": "causal", "input": "x" * 300}, 400, "raise its `limits.context` to"),
        ("/api/embed", {"model": "causal", "input": ["a", "x" * 300]}, 400, "Input 1 is longer"),
        ("/api/embeddings", {"model": "causal", "prompt": "x" * 300}, 400, "send `truncate: true`"),
        ("/api/embed", {"model": "search", "prompt": "a"}, 400, "reads `input`, not `prompt`"),
        ("/v1/embeddings", {"model": "search", "input": [9906]}, 400, "token ids"),
        ("/v1/embeddings", {"model": "search", "input": []}, 400, "`input`"),
        ("/v1/embeddings", {"model": "search", "input": ["a", 5]}, 400, "`input[1]`"),
        ("/v1/embeddings", {"model": "search", "input": ["a"] * 50_000}, 413, "smaller batches"),
        ("/api/embed", {"model": "search", "input": TEXTS, "truncate": False}, 400, "Input 3 is longer"),
    ],
)
def test_a_refusal_names_the_cure(house, route, body, status, words):
    response = house.http.post(route, json=body)
    assert response.status_code == status and words in response.text


def test_what_is_cut_is_named(house):
    def cut(route, **body):
        return (
            house.http.post(route, json=body).raise_for_status().headers.get("x-homeserve-truncated-inputs")
        )

    assert cut("/v1/embeddings", model="search", input=TEXTS) == "3"
    assert cut("/v1/embeddings", model="search", input=TEXTS[:3]) is None
    assert cut("/v1/rerank", query="a", documents=[TEXTS[3], "b"]) == "0"
    assert cut("/api/embeddings", model="causal", prompt="x" * 300, truncate=True) == "0"
    assert cut("/api/embed", model="causal", input=["x" * 300] * 103, truncate=True).endswith(
        "99, and 3 more"
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("embedding-token-ids", "check_embedding_ctx_length"),
        ("embeddings-input-empty-vector", "reads `prompt`"),
    ],
)
def test_an_input_that_would_get_a_useless_vector_is_refused(house, name, words):
    response = send_input(house.http, name)
    assert response.status_code == 400 and words in response.text


@pytest.mark.parametrize(("name", "tokens"), [("hangul-vectors-collide", 13), ("long-word-vector", 9)])
def test_an_input_that_llama_cpp_misreads_gets_the_publishers_vector(house, embedder_reference, name, tokens):
    response = send_input(house.http, name)
    texts = np.atleast_1d(json.loads(response.request.content)["input"])
    for text, item in zip(texts, response.json()["data"], strict=True):
        assert embedder_reference.embed(text) @ item["embedding"] > 0.999
    assert response.json()["usage"]["prompt_tokens"] == tokens


def test_top_k_is_top_n(house):
    response = send_input(house.http, "rerank-top-k-ignored")
    assert [result["index"] for result in response.json()["results"]] == [1]
    assert "x-homeserve-ignored" not in response.headers


ROUTES = {
    "/v1/embeddings": {"model": "search", "input": ["a kettle", TEXTS[3]]},
    "/api/embed": {"model": "search", "input": ["a kettle", TEXTS[3]]},
    "/api/embeddings": {"model": "search", "prompt": TEXTS[3]},
    "/v1/rerank": {"query": "kettle", "documents": ["a kettle", {"text": TEXTS[3]}]},
}
# From OpenAI, Ollama, Cohere, Voyage, Jina, vLLM and TEI. No value is the default.
FIELDS = {
    **dict.fromkeys(("dimensions", "output_dimension", "max_tokens_per_doc", "truncate_prompt_tokens"), 8),
    **dict.fromkeys(("top_n", "top_k"), 1),
    **dict.fromkeys(("truncate", "truncation", "normalize", "normalized"), False),
    **dict.fromkeys(("return_documents", "return_text", "raw_scores", "late_chunking"), True),
    **dict.fromkeys(("input", "prompt", "query", "user", "input_type", "task", "instruction"), "a teapot"),
    **{name: ["a teapot"] for name in ("documents", "texts", "images", "rank_fields")},
    "encoding_format": "base64",
    "keep_alive": "5m",
    "options": {"num_ctx": 64},
}


def short(body):
    """Without the long text, for speed."""
    return json.loads(json.dumps(body).replace(TEXTS[3], "the boiler"))


@settings(max_examples=100)
@given(
    st.sampled_from(list(ROUTES)),
    st.sampled_from(list(FIELDS)) | st.from_regex("x_[a-z]{1,8}", fullmatch=True),
    st.booleans(),
)
def test_every_field_takes_effect_or_is_named_or_is_refused(house, route, name, capital):
    def outcome(body):
        response = house.http.post(route, json=body)
        return response, {key: value for key, value in response.json().items() if "duration" not in key}

    usual = ROUTES[route] if name in ("truncate", "truncation") else short(ROUTES[route])
    key = name.capitalize() if capital else name
    (plain, expected), (response, answer) = (
        outcome(usual),
        outcome(usual | {key: FIELDS.get(name, "a teapot")}),
    )
    assert plain.status_code == 200 and "x-homeserve-ignored" not in plain.headers
    if response.status_code == 200:
        assert (answer != expected) != (name in response.headers.get("x-homeserve-ignored", "").lower())
    else:
        assert response.status_code == 400 and name.replace("truncation", "truncate") in response.text


@pytest.mark.parametrize(
    "item", [{"text": "a", "title": "Bins"}, {"image": "a"}, {"text": ["a"]}, ["a"], 5, None]
)
def test_no_part_of_an_input_is_lost_in_silence(house, item):
    for route, field in (("/v1/rerank", "documents"), ("/v1/embeddings", "input"), ("/api/embed", "input")):
        response = house.http.post(route, json=ROUTES[route] | {field: ["a", item]})
        refused = response.status_code == 400 and f"`{field}[1]" in response.text
        assert refused or response.headers["x-homeserve-ignored"] == "documents.title"


def test_a_files_chunks_sent_at_once_all_succeed_and_wait_for_a_voice_command(house):
    url, chunks = urlsplit(house.url), [f"chunk {n % 10}" for n in range(1000)]
    keys = KeyStore(house.state_dir)
    house.write_config({"listen": {"keyless_addresses": ["127.0.0.1"]}})
    house.write_config({"classes": {"voice": {"reply_tokens": 8000}}})
    key = keys.add("webui", Rights(max_concurrent=2))
    house.reload()
    expected = embed(house, chunks[:10])

    async def send(text):
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        body = json.dumps({"model": "search", "input": [text]})
        head = f"POST /k/{key}/api/embed HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        answer = await reader.read()
        writer.close()
        return json.loads(answer[answer.index(b"{") : answer.rindex(b"}") + 1])["embeddings"][0]

    def gives_way(sent):
        """On a busy machine the chunks take so long to arrive that the starved embedder gets a turn."""
        search, answered = status_of(house, "search"), sum(each.done() for each in sent)
        stopped = psutil.Process(search["worker_pid"]).status() == psutil.STATUS_STOPPED
        return stopped and search["waiting"] > 0 and search["waiting"] + answered >= 900

    async def flood():
        with unread_request(house, endless(model="talker:voice")):
            house.wait_for(lambda: house.status()["running"])
            sent = [asyncio.create_task(send(chunk)) for chunk in chunks]
            while not gives_way(sent):
                assert not all(each.done() for each in sent), "the embedder did not give way"
                await asyncio.sleep(0.05)
            assert len(house.status()["requests"]) <= 1
        return await asyncio.gather(*sent)

    vectors = np.array(asyncio.run(flood()))
    assert min((vectors * np.tile(expected, (100, 1))).sum(axis=1)) > 0.999
    assert house.whole_log().count("\n") < 100


def test_a_killed_embedder_costs_nobody_their_vectors(house, threads):
    texts = [f"line {n} " * 40 for n in range(120)]
    steps = status_of(house, "search")["totals"]["steps"]
    asked = threads.submit(embed, house, texts)
    for _ in range(2):
        pid = house.wait_for(lambda steps=steps: _pid_after(status_of(house, "search"), steps))
        os.kill(pid, signal.SIGKILL)
        house.wait_for(lambda pid=pid: status_of(house, "search")["worker_pid"] != pid)
        steps = status_of(house, "search")["totals"]["steps"]
    assert min((asked.result()[-5:] * embed(house, texts[-5:])).sum(axis=1)) > 0.999
    assert status_of(house, "search")["totals"]["restarts"] == 2


def test_a_hung_embedder_is_replaced(house):
    expected, hung = embed(house, TEXTS[:1]), status_of(house, "search")["worker_pid"]
    house.write_config({"supervision": {"hang_s": 1}})
    house.reload()
    os.kill(hung, signal.SIGSTOP)
    assert embed(house, TEXTS[:1]) == pytest.approx(expected, abs=1e-4)
    assert not psutil.pid_exists(hung) and house.http.get("/health").is_success
    house.wait_for_log("The embedder made no progress")
    house.write_config({"supervision": {"hang_s": 30}})
    house.reload()


def _pid_after(status, steps):
    return status["totals"]["steps"] > steps and status["worker_pid"]


def test_an_embedder_is_listed_unloaded_loaded_and_recorded_like_any_model(house, ollama_for, openai_for):
    client = ollama_for(house)
    assert client.show("all-minilm").capabilities == ["embedding"]
    assert {"search", "all-minilm", "rerank"} <= {model.id for model in openai_for(house).models.list()}
    unloading = {"model": "causal", "keep_alive": 0}
    house.admin.post("/api/generate", json=unloading).raise_for_status()
    assert "causal:latest" not in [model.model for model in client.ps().models]
    assert client.embed("causal", "").embeddings == []
    assert "causal:latest" in [model.model for model in client.ps().models]

    assert house.admin.post("/api/embed", json=unloading | {"input": "a"}).json()["embeddings"]
    house.wait_for(lambda: "causal:latest" not in [model.model for model in client.ps().models])
    client.embed("causal", "a")

    with pytest.raises(ollama.ResponseError):
        client.embed("nomic-embed-text", "a")
    house.wait_for(lambda: read_records(house.state_dir, chat=False)[-1].reason == "model_not_found")
    assert ("causal", "embedding") in {(r.model, r.kind) for r in read_records(house.state_dir, chat=False)}
    assert house.status()["recent"]["requests"] < 10
    assert 'homeserve:engine_state{model_name="causal",state="ready"} 1.0' in house.admin.get("/metrics").text
