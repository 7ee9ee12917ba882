"""Refuse, from its header, an embedder or a reranker that llama.cpp would run with wrong results."""

from homeserve.models.errors import ModelError
from homeserve.models.header import SCORING_TENSORS, Header

_POOLER_FAMILIES = ("bert", "jina-bert-v2")


def check_embedder(name: str, header: Header) -> None:
    if not header.get("pooling_type"):
        raise ModelError(
            f"{name} does not say how its tokens' vectors are pooled into one. Download a newer GGUF of it."
        )


def check_reranker(name: str, header: Header) -> None:
    if problem := _reranker_problem(header):
        raise ModelError(f"{name} {problem} Choose another reranker, such as bge-reranker-v2-m3.")


def _reranker_problem(header: Header) -> str | None:
    head = {tensor.name: tensor for tensor in header.tensors if tensor.name in SCORING_TENSORS}
    if not head:
        return "was converted without the layer that gives the scores."
    if header.architecture in _POOLER_FAMILIES and len(head) < len(SCORING_TENSORS):
        return "was converted without BERT's pooler, so it would put documents in the wrong order."
    if header.get("attention.causal") is not False:
        if "tokenizer.chat_template.rerank" not in header.metadata:
            return "lacks the prompt that it was trained to score with."
    elif (output := head.get("cls.output.weight")) and output.shape[1:] not in ((), (1,)):
        return f"sorts texts into {output.shape[1]} classes, and gives no single score."
    return None
