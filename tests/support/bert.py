"""BERT in numpy, from a publisher's own files: what the engine's vectors and scores are held against.

It shares nothing with the converter or llama.cpp, not even the tokenizer.

    embedder_reference.embed("text")                 mean pooling, unit length
    reranker_reference.score("query", "document")    the raw logit
"""

import json
import math
import re
import string
import unicodedata

import numpy as np
from gguf.utility import SafetensorsLocal

IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")
erf = np.vectorize(math.erf, otypes=[np.float32])


def split_words(text):
    """Lower case without accents; punctuation marks and Chinese characters are words of their own."""
    spaced = ""
    for character in unicodedata.normalize("NFD", "".join(map(str.lower, text))):
        category = unicodedata.category(character)
        if category[0] == "P" or character in string.punctuation or IDEOGRAPH.match(character):
            spaced += f" {character} "
        elif character in "\t\n\r" or (category not in ("Mn", "Cc", "Cf", "Co") and character != "\ufffd"):
            spaced += character
    return spaced.split()


class Bert:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_bytes())
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        self.ids, self.longest_word = tokenizer["vocab"], tokenizer["max_input_chars_per_word"]
        self.weights = {
            name.removeprefix("bert."): np.asarray(tensor.mmap_bytes()).view(np.float32).reshape(tensor.shape)
            for name, tensor in SafetensorsLocal(folder / "model.safetensors").tensors.items()
            if tensor.dtype == "F32"
        }

    def tokenize(self, text):
        """Without [CLS] and [SEP]."""
        return [token for word in split_words(text) for token in self._word_pieces(word)]

    def embed(self, text, max_tokens=512):
        """The publisher's pipeline cuts at 256 tokens, though the model has 512 positions."""
        tokens = [self.ids["[CLS]"], *self.tokenize(text)[: max_tokens - 2], self.ids["[SEP]"]]
        mean = self._encode(tokens, [0] * len(tokens)).mean(axis=0)
        return mean / np.linalg.norm(mean)

    def score(self, query, document):
        first = [self.ids["[CLS]"], *self.tokenize(query), self.ids["[SEP]"]]
        second = [*self.tokenize(document), self.ids["[SEP]"]]
        hidden = self._encode(first + second, [0] * len(first) + [1] * len(second))
        return float(self._linear("classifier", np.tanh(self._linear("pooler.dense", hidden[0])))[0])

    def _word_pieces(self, word):
        pieces, mark = [], ""
        while word:
            end = next((n for n in range(len(word), 0, -1) if mark + word[:n] in self.ids), None)
            if end is None or len(word) > self.longest_word:
                return [self.ids["[UNK]"]]
            pieces.append(self.ids[mark + word[:end]])
            word, mark = word[end:], "##"
        return pieces

    def _encode(self, tokens, segments):
        rows = {"word": tokens, "token_type": segments, "position": np.arange(len(tokens))}
        x = sum(self.weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in rows.items())
        x = self._norm("embeddings", x)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            attended = self._linear(f"{layer}.attention.output.dense", self._attend(layer, x))
            x = self._norm(f"{layer}.attention.output", x + attended)
            inner = self._linear(f"{layer}.intermediate.dense", x)
            inner *= (1 + erf(inner / math.sqrt(2))) / 2
            x = self._norm(f"{layer}.output", x + self._linear(f"{layer}.output.dense", inner))
        return x

    def _attend(self, layer, x):
        by_head = (len(x), self.config["num_attention_heads"], -1)
        q, k, v = (
            self._linear(f"{layer}.attention.self.{name}", x).reshape(by_head).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (shares / shares.sum(axis=-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)

    def _linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _norm(self, name, x):
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self.config["layer_norm_eps"])
        scaled = (x - x.mean(axis=-1, keepdims=True)) / spread
        return scaled * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]
