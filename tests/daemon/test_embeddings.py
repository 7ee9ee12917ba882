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

from homeserve.access import KeyStore, Rights
from homeserve.history.store import read_records
from tests.daemon.conftest import scripted_daemon
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import CHAT, endless, saying, unread_request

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
    whole, short = embed(house, "a", dimensions=9999)[0], embed(house, "a", dimensions=64)[0]
    assert len(whole) == 384 and short == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-5)


def test_a_model_with_a_cache_gives_each_text_its_own_vector_whatever_shares_its_pass(house):
    texts = ["one", "two two", "x" * 900, "one"]
    together = embed(house, texts, "causal")
    alone = np.concatenate([embed(house, text, "causal") for text in texts])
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
        ("/v1/embeddings", {"model": "search", "input": [[9906, 1917]]}, 400, "check_embedding_ctx_length"),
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
    client.generate("causal", keep_alive=0)
    assert "causal:latest" not in [model.model for model in client.ps().models]
    assert client.embed("causal", "").embeddings == []
    assert "causal:latest" in [model.model for model in client.ps().models]

    with pytest.raises(ollama.ResponseError):
        client.embed("nomic-embed-text", "a")
    house.wait_for(lambda: read_records(house.state_dir, chat=False)[-1].reason == "model_not_found")
    assert ("causal", "embedding") in {(r.model, r.kind) for r in read_records(house.state_dir, chat=False)}
    assert house.status()["recent"]["requests"] < 10
    assert 'homeserve:engine_state{model_name="causal",state="ready"} 1.0' in house.admin.get("/metrics").text
