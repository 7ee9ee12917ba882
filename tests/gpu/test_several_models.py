"""An embedder and a reranker beside a chat model on the device, and two chat models on one lender."""

import math

import pytest

from tests.support.daemon import running_daemon

pytestmark = pytest.mark.gpu

QUERY, TEXT = "when was the boiler serviced", "The plumber came on 3 March and serviced the boiler."


def test_embedders_take_the_card_and_agree_with_their_references(
    one_device, tiny_dense, embedder_model, reranker_model, embedder_reference, reranker_reference, tmp_path
):
    """They never take a lent device, which serves one process at a time."""
    models = {"search": str(embedder_model), "rerank": str(reranker_model)}
    settings = {"models": models, "supervision": {"hang_s": 300}, **one_device.settings()}
    with running_daemon(tiny_dense, tmp_path, settings) as daemon:
        embedded = daemon.http.post("/api/embed", json={"model": "search", "input": [QUERY, TEXT]}).json()
        ranked = daemon.http.post("/v1/rerank", json={"query": QUERY, "documents": [TEXT]}).json()
        _, *further = daemon.status()["models"]
    for text, vector in zip((QUERY, TEXT), embedded["embeddings"], strict=True):
        assert embedder_reference.embed(text) @ vector >= 0.995
    score = ranked["results"][0]["relevance_score"]
    assert math.log(score / (1 - score)) == pytest.approx(reranker_reference.score(QUERY, TEXT), abs=0.2)
    for model in further:
        on_cards = [held for held in model["allocations"] if held["device"] != "CPU"]
        assert any(held["weights_bytes"] for held in on_cards) == one_device.card


def test_two_chat_models_take_turns_at_one_lender(tiny_dense, tiny_hybrid, lender, tmp_path):
    borrowing = {"gpu": {"remote": [lender.address]}}
    coder = {"model": str(tiny_hybrid), "limits": {"slots": 1, "context": 256}, **borrowing}
    settings = {"models": {"coder": coder}, "swapping": {"least_stay_s": 0}, **borrowing}
    with running_daemon(tiny_dense, tmp_path, settings) as daemon:
        for name, states in (("coder", ["sleeping", "ready"]), ("tiny-dense", ["ready", "sleeping"])):
            daemon.http.post(
                "/v1/completions", json={"model": name, "prompt": "a", "max_tokens": 2}
            ).raise_for_status()
            assert [model["state"] for model in daemon.status()["models"]] == states
