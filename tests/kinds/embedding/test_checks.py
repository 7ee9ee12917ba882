"""Files that llama.cpp would run, and give wrong results for."""

from dataclasses import replace

import pytest

from homeserve.kinds.table import KINDS
from homeserve.models.errors import ModelError
from homeserve.models.header import read_header


def without(header, *names):
    return replace(header, tensors=tuple(tensor for tensor in header.tensors if tensor.name not in names))


def test_each_is_refused_with_its_reason(embedder_model, reranker_model):
    embedder, reranker = read_header(embedder_model), read_header(reranker_model)
    three_classes = (
        replace(t, shape=(384, 3)) if t.name == "cls.output.weight" else t for t in reranker.tensors
    )
    for header, reason in (
        (without(reranker, "cls.weight"), "without BERT's pooler"),
        (without(reranker, "cls.weight", "cls.output.weight"), "without the layer that gives the scores"),
        (replace(reranker, tensors=tuple(three_classes)), "3 classes"),
        (
            replace(reranker, metadata={**reranker.metadata, "bert.attention.causal": True}),
            "lacks the prompt",
        ),
        (replace(embedder, metadata={**embedder.metadata, "bert.pooling_type": 0}), "pooled"),
    ):
        with pytest.raises(ModelError, match=reason):
            KINDS[header.kind].check("it", header)
