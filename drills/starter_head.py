"""Fit a small EAGLE-3 head to the starter, and have it draft: python -m drills.starter_head OUT.gguf

No head has been trained for the starter. This one is a linear regression on the starter's own replies, from
a token and the hidden rows before it to the next token. It is weak, but it needs no download.
"""

import argparse
from collections import Counter
from pathlib import Path

import gguf
import numpy as np

from drills.apps import expect
from homeserve.llama.native.context import Context, Rows
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import LlamaVocab
from homeserve.models.header import read_header
from homeserve.models.locate import fetch_model
from homeserve.scheduler.plan import Chunk
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Sampling
from tests.support.drafting import Worker
from tests.support.engine import job
from tests.support.shaped import eagle_for, tensors, write_shape

TOPICS = (
    "bread bees rivers sleep money trains music gardens chess rain computers history cats exercise maps tea"
)
ASKS = ("Tell me about {}.", "What should a child know about {}?", "Write a story about {}.")
UNSEEN_QUESTIONS = ("Why is the sky blue?", "How do I boil an egg?", "Tell me about the moon.")
REPLY_TOKENS = 128
RIDGE = 0.5  # for each example, on features of unit size
_COPIED_KEYS = (
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
)


def prompt_tokens(vocab: LlamaVocab, question: str) -> list[int]:
    return vocab.tokenize(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", trusted=True)


def write_replies(starter: Path, layers: list[int]) -> tuple[np.ndarray, Rows]:
    """By step and reply: the token that the starter wrote, and the inputs of these layers that led to it."""
    questions = [ask.format(topic) for ask in ASKS for topic in TOPICS.split()]
    count = len(questions)
    params = EngineParams(count, 256, 256 * count, count, step_tokens=2048, threads=2)
    model = Context(load_model(starter, params.placement), params)
    for layer in layers:
        model.keep_layer_inputs(layer)
    chunks = [
        Chunk("", n, 0, prompt_tokens(model.vocab, question), 1) for n, question in enumerate(questions)
    ]
    written, tapped = [], []
    for _ in range(REPLY_TOKENS):
        written.append([int(logits.argmax()) for logits in model.compute(chunks)])
        ends = np.cumsum([len(chunk.tokens) for chunk in chunks])
        tapped.append(np.hstack([model.layer_inputs(layer, ends[-1])[ends - 1] for layer in layers]))
        chunks = [
            each._replace(start=each.end, tokens=[token])
            for each, token in zip(chunks, written[-1], strict=True)
        ]
    return np.array(written), np.array(tapped)


def write_head(starter: Path, out: Path) -> None:
    """Each of the head's hidden values is the score of one of the commonest tokens."""
    header = read_header(starter)
    shape = eagle_for({key: header.get(key) for key in _COPIED_KEYS} | {"vocab_size": header.vocabulary_size})
    shape["attention.head_count_kv"] = shape["attention.head_count"]
    width, (_, drafted) = shape["embedding_length"], tensors("eagle3", shape)["output.weight"]
    written, tapped = write_replies(starter, shape["target_layers"])
    table = next(tensor for tensor in gguf.GGUFReader(starter).tensors if tensor.name == "token_embd.weight")
    embedded = gguf.quants.dequantize(table.data[written[:-1].ravel()], table.tensor_type)
    embedded /= np.sqrt(np.square(embedded).mean(axis=1, keepdims=True))

    features, following = np.hstack([np.concatenate(tapped[:-1]), embedded]), written[1:].ravel()
    common = [token for token, _ in Counter(following[following < drafted].tolist()).most_common(width)]
    ridge = RIDGE * len(features) * np.diag(features.var(axis=0))
    wanted = (following[:, None] == common).astype(np.float32)
    fitted = np.linalg.solve(features.T @ features + ridge, features.T @ wanted).T

    # A token reaches the head only through attention, so each attends to itself: its query is its key.
    variances, axes = np.linalg.eigh(embedded.T @ embedded / len(embedded))
    whitening = (axes / np.sqrt(variances + variances.mean() / 10)) @ axes.T
    blank, output = np.zeros((width, width)), np.zeros((drafted, width))
    output[common, range(width)] = 1
    weights = {
        "fc.weight": fitted[:, :-width],
        "blk.0.attn_q.weight": np.hstack([4 * whitening, blank]),
        "blk.0.attn_k.weight": np.hstack([whitening, blank]),
        "blk.0.attn_v.weight": np.hstack([np.eye(width), blank]),
        "blk.0.attn_output.weight": fitted[:, -width:],
        "blk.0.ffn_down.weight": np.zeros((width, shape["feed_forward_length"])),
        "output.weight": output,
    }
    write_shape(shape, out, starter, weights=lambda name, _: weights.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a small EAGLE-3 head to the starter.")
    parser.add_argument("out", type=Path)
    starter, out = fetch_model("starter"), parser.parse_args().out
    write_head(starter, out)
    params = EngineParams(3, 256, 768, 3, threads=2, draft_rows=24, draft_model=str(out), draft_kind="eagle3")
    worker, greedy = Worker(starter, params), Sampling(temperature=0)
    worker.run(
        *(job(prompt_tokens(worker.runner.vocab, each), 64, sampling=greedy) for each in UNSEEN_QUESTIONS)
    )
    accepted, drafts = worker.accepted_tokens, len(worker.drafts)
    expect(
        accepted > drafts / 10, f"on questions that it has not seen, {drafts} drafts gained {accepted} tokens"
    )


if __name__ == "__main__":
    main()
