"""Refuse, from its header, an embedder or a reranker that llama.cpp would run with wrong results."""

from homeserve.models.errors import ModelError
from homeserve.models.header import SCORING_TENSORS, Header

_POOLER_FAMILIES = ("bert", "jina-bert-v2")
_ANOTHER_RERANKER = "Choose another reranker, such as bge-reranker-v2-m3."


def check_embedder(name: str, header: Header) -> None:
    if problem := _reranker_problem(header) if header.kind == "reranking" else _embedder_problem(header):
        raise ModelError(f"{name} {problem}")


def _embedder_problem(header: Header) -> str | None:
    if header.get("pooling_type"):
        return None
    return "does not say how its tokens' vectors are pooled into one. Download a newer GGUF of it."


def _reranker_problem(header: Header) -> str | None:
    head = {tensor.name: tensor for tensor in header.tensors if tensor.name in SCORING_TENSORS}
    if not head:
        return f"was converted without the layer that gives the scores. {_ANOTHER_RERANKER}"
    if header.architecture in _POOLER_FAMILIES and len(head) < len(SCORING_TENSORS):
        return (
            "was converted without BERT's pooler, so it would put documents in the wrong order. "
            f"{_ANOTHER_RERANKER}"
        )
    if header.get("attention.causal") is not False:
        if "tokenizer.chat_template.rerank" not in header.metadata:
            return f"lacks the prompt that it was trained to score with. {_ANOTHER_RERANKER}"
    elif (output := head.get("cls.output.weight")) and output.shape[1:] not in ((), (1,)):
        return f"sorts texts into {output.shape[1]} classes, and gives no single score. {_ANOTHER_RERANKER}"
    return None
