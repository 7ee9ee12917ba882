"""What people copy from a model's page, another program's command or a friend's message."""

from pathlib import Path

import pytest

from homeserve.config.load import load_settings
from homeserve.models.catalog import RECIPES, catalog_names, read_catalog
from homeserve.models.choice import choose_model
from homeserve.models.errors import ModelError
from homeserve.models.locate import fetch_model, inspect_model, local_path, resolve
from homeserve.values.errors import ConfigError
from tests.support.stores import put

QWEN = "hf:unsloth/Qwen3.5-9B-MTP-GGUF/Qwen3.5-9B-Q4_K_M.gguf"
FORMS = {
    "hf:a/b/c.gguf": [
        "hf:a/b/c.gguf",
        "HF:a/b/c.gguf",
        "hf://a/b/c.gguf",
        "hf://models/a/b@main/c.gguf",
        "a/b:c.gguf",
        "hf.co/a/b:c.gguf",
        "huggingface.co/a/b/blob/main/c.gguf",
        "https://huggingface.co/a/b/resolve/main/c.gguf?download=true",
        "https://huggingface.co/a/b?show_file_info=c.gguf",
        "https://huggingface.co/a/b/tree/main/old?show_file_info=c.gguf",
        "https://mirror.example/a/b/blob/main/c.gguf",
    ],
    "hf:a/b/Q8 0/c.gguf": ["hf:a/b/Q8 0/c.gguf", "https://hf.co/a/b/blob/main/Q8%200/c.gguf#top"],
    "hf:a/b/100%25@x:y.gguf": ["hf:a/b/100%25@x:y.gguf"],
    "hf:a/b:Q8_0": ["a/b:Q8_0", "hf:a/b:Q8_0", "hf.co/a/b:Q8_0", "https://hf.co/a/b/tree/main/Q8_0"],
    "hf:a/b": ["a/b", " hf:a/b ", "hf.co/a/b:latest", "https://www.huggingface.co/a/b/tree/main/"],
    "hf:a/b@v2/c.gguf": ["hf://a/b@v2/c.gguf", "a/b@v2/c.gguf", "https://hf.co/a/b/blob/v2/c.gguf"],
    "hf:a/b@refs/pr/3/c.gguf": ["hf://a/b@refs/pr/3/c.gguf", "https://hf.co/a/b/blob/refs%2Fpr%2F3/c.gguf"],
    QWEN: ["Qwen3.5 9B", "qwen3.5-9b", "qwen3.5:9b", "https://ollama.com/library/qwen3.5:9b"],
}


@pytest.fixture
def configured(tmp_path):
    def load(text):
        (config := tmp_path / "config.yaml").write_text(f"model: '{text}'")
        return load_settings(config).settings.model

    return load


@pytest.fixture
def repository(hub, tiny_dense, tiny_window):
    hub.publish(tiny_dense, "tiny-Q4_K_M.gguf")
    hub.publish(tiny_window, "Q8_0/tiny-Q8_0.gguf")
    hub.publish(tiny_window, "mmproj-F16.gguf")
    return hub


@pytest.mark.parametrize("meant", FORMS)
def test_every_form_means_the_same_in_a_config(meant, configured, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/")

    assert {text: str(resolve(configured(text))) for text in FORMS[meant]} == dict.fromkeys(
        FORMS[meant], meant
    )


@pytest.mark.parametrize(
    "text",
    [
        "hf:",
        "hf:acme",
        "hf:acme/tiny/m.bin",
        "hf:acme/tiny/../../m.gguf",
        "hf:../x/m.gguf",
        "hf://acme/tiny@../m.gguf",
        "hf.co/acme/tiny/blob/main/%2E%2E/m.gguf",
        "https://huggingface.co/acme/tiny?show_file_info=/etc/m.gguf",
        "https://huggingface.co.example/acme/tiny/blob/main/m.gguf",
    ],
)
def test_a_malformed_reference_shows_the_form(text):
    with pytest.raises(ConfigError, match=r"hf:OWNER/REPO/FILE\.gguf"):
        local_path(text)


@pytest.mark.parametrize("name", ["acme/tiny", "acme/tiny:Q8_0", "all-minilm", "qwen3.5:9b", "hf.co/a/b"])
def test_a_file_of_the_same_name_wins(name, configured, tmp_path, tiny_dense):
    path = put(tiny_dense, tmp_path / name)

    assert inspect_model(configured(name)).path == path


@pytest.mark.parametrize("path", ["m.gguf", "models/m.gguf", "acme/tiny/m.gguf", "ollama/blobs/x", "./a/b"])
def test_what_looks_like_a_path_stays_one_while_its_disk_is_missing(path, configured, tmp_path):
    assert resolve(configured(path)) == tmp_path / path


def test_the_starter_is_never_a_file(configured, tmp_path):
    (tmp_path / "starter").touch()

    assert resolve(configured("starter")) == RECIPES["starter"]


def test_every_name_in_the_catalog_leads_to_its_own_entry():
    for name, model in catalog_names().items():
        assert resolve(name) == resolve(model.reference) and not isinstance(resolve(name), Path), name
    for model in read_catalog():
        assert all(resolve(file.reference).file for file in (model.projector, model.drafter) if file)


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        ("m-BF16 m-F16 mmproj-F16", "f16", "m-F16"),
        ("m-Q4_K_M m-Q4_K m-Q4_K_S", "Q4_K", "m-Q4_K"),
        ("m-UD-Q4_K_M m-Q4_K_M mtp-m-Q4_K_M MTP/m-Q4_K_M-MTP", "", "m-Q4_K_M"),
        ("m-UD-Q4_K_XL m-Q4_K_M", "q4_k_xl", "m-UD-Q4_K_XL"),
        ("m.Q2_K m.Q8_0", "", "m.Q8_0"),
        ("m_q4_k_m m_q8_0", "", "m_q4_k_m"),
        ("m-MXFP4 mmproj-m-Q8_0 imatrix", "", "m-MXFP4"),
        ("Q6_K/m-00002-of-00002 Q6_K/m-00001-of-00002", "Q6_K", "Q6_K/m-00001-of-00002"),
        ("m-Q2_K m-Q6_K", "", None),
        ("m-2b-Q4_K_M m-9b-Q4_K_M", "Q4_K_M", None),
        ("m-Q8_0", "Q4_K_M", None),
    ],
)
def test_a_file_is_chosen_by_its_quantization(files, quant, chosen):
    assert choose_model([f"{name}.gguf" for name in files.split()], quant) == (chosen and f"{chosen}.gguf")


def test_a_quantization_is_fetched_once_and_then_needs_no_network(repository, tiny_dense, tiny_window):
    assert inspect_model("hf.co/acme/tiny:q8_0").name == "tiny-Q8_0"
    chosen = fetch_model("hf.co/acme/tiny:q8_0")
    assert local_path("acme/tiny") is None
    default, requests = fetch_model("acme/tiny"), repository.requests

    assert (chosen.read_bytes(), default.read_bytes()) == (tiny_window.read_bytes(), tiny_dense.read_bytes())
    assert fetch_model("acme/tiny:Q8_0") == fetch_model("hf:acme/tiny/Q8_0/tiny-Q8_0.gguf") == chosen
    assert fetch_model("hf:acme/tiny") == fetch_model("acme/tiny:Q4_K_M") == default
    assert repository.requests == requests


def test_a_bare_repository_keeps_meaning_the_file_that_it_first_did(hub, tiny_dense, tiny_window):
    first = fetch_model(hub.publish(tiny_dense, "tiny-F16.gguf"))
    assert fetch_model("acme/tiny") == first
    fetch_model(hub.publish(tiny_window, "tiny-Q4_K_M.gguf"))
    hub.status = 503

    assert fetch_model("acme/tiny") == first


def test_a_revision_is_fetched_and_kept_apart_from_main(hub, tiny_dense, tiny_window):
    hub.publish(tiny_dense, "m.gguf")
    old = f"hf://acme/tiny@{hub.main}/m.gguf"
    new = fetch_model(hub.publish(tiny_window, "m.gguf"))

    assert fetch_model(old).read_bytes() == tiny_dense.read_bytes() != new.read_bytes()


@pytest.mark.parametrize("text", ["acme/tiny:Q5_K_M", "hf:acme/tiny/nope.gguf"])
def test_a_miss_lists_the_repositorys_models(repository, text):
    with pytest.raises(ModelError) as raised:
        inspect_model(text)

    assert str(raised.value).split("\n  ")[1:] == [
        "hf:acme/tiny/Q8_0/tiny-Q8_0.gguf",
        "hf:acme/tiny/tiny-Q4_K_M.gguf",
    ]


def test_a_repository_without_a_gguf_says_where_to_look(hub, tiny_dense):
    hub.publish(tiny_dense, "model.safetensors")
    hub.publish(tiny_dense, "../escapes-Q4_K_M.gguf")

    with pytest.raises(ModelError, match=r"holds no GGUF model.*tiny-GGUF"):
        fetch_model("acme/tiny")
