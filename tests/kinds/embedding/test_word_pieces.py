"""Our tokens for a BERT, against those of the reference, which reads the publisher's vocabulary."""

import llama_cpp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.kinds.embedding.embedder.word_pieces import WordPieces
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import LlamaVocab
from homeserve.values.engine import Placement

SENTENCES = [
    "보일러는 3월에 점검했습니다.",
    "बॉयलर की मरम्मत मार्च में हुई थी।",
    "கொதிகலன் மார்ச் மாதம் சரிசெய்யப்பட்டது",
    "ボイラーは三月に点検されました。",
    "Ο ΛΕΒΗΤΑΣ, Zoë's café, İstanbul, Йошкар-Ола, Việt Nam",
    "soft\xadhyphen no\xa0break page\fbreak 🦔 \ufffd",
    f"{'a' * 100} {'b' * 101} {'c' * 60}/{'d' * 60}",
]


@pytest.fixture(scope="module")
def word_pieces(embedder_model):
    model = load_model(embedder_model, Placement(), vocab_only=True)
    yield WordPieces(LlamaVocab(model))
    llama_cpp.llama_model_free(model)


@given(st.lists(st.sampled_from([*SENTENCES, *"".join(SENTENCES), "\n", "\t"]), max_size=30).map("".join))
def test_any_mixture_of_scripts_gets_the_publishers_tokens(word_pieces, embedder_reference, text):
    for each in (text, *SENTENCES):
        assert word_pieces.tokenize(each) == embedder_reference.tokenize(each)
