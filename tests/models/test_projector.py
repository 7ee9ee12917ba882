import pytest

from homeserve.models.companions import find_projector
from homeserve.models.locate import fetch_model
from tests.support.shaped import Vocabulary, write_shape
from tests.support.stores import put_in_ollama


@pytest.fixture
def projector(tmp_path):
    return write_shape("tiny-dense", tmp_path / "p.gguf", Vocabulary(), metadata={"general.type": "mmproj"})


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("eye-4B-Q4_K_M eye-4B-UD-Q8_K_XL mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F16"),
        ("eye-4b-q4_0 mmproj-model-f16", "mmproj-model-f16"),
        ("eye-4B-Q4_K_M eye-9B-Q8_0 mmproj-eye-9B-f16 eye-4B.mmproj-Q8_0", "eye-4B.mmproj-Q8_0"),
        ("Q8_0/eye-Q8_0-00001-of-00001 mmproj-F16", "mmproj-F16"),
        ("llama-8B-Q4_K_M eye-9B-Q4_K_M mmproj-F16", None),
        ("llama-8B-Q4_K_M mmproj-eye-9B-F16", None),
        ("llama-8B-Q4_K_M", None),
    ],
)
def test_only_the_models_own_is_taken_from_its_folder(tmp_path, files, found):
    paths = [tmp_path / f"{name}.gguf" for name in files.split()]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()

    assert find_projector(str(paths[0])) == (found and f"{tmp_path}/{found}.gguf")


def test_the_repositorys_is_found_and_once_fetched_needs_no_network(hub, tiny_dense, projector):
    hub.publish(tiny_dense, "Q8_0/tiny-Q8_0.gguf")
    fetch_model("acme/tiny")
    assert find_projector("acme/tiny") is None
    reference = hub.publish(projector, "mmproj-F16.gguf")
    assert find_projector("acme/tiny", ask_hub=False) is None

    assert find_projector("acme/tiny") == reference
    assert fetch_model(reference, kinds=["projector"]).read_bytes() == projector.read_bytes()
    hub.status = 503
    assert find_projector("acme/tiny") == reference


def test_the_catalog_knows_without_asking(hub):
    assert find_projector("unsloth/Qwen3.5-9B-GGUF:Q8_0") == "hf:unsloth/Qwen3.5-9B-GGUF/mmproj-F16.gguf"
    assert (find_projector("gpt-oss 20B"), find_projector("starter"), hub.requests) == (None, None, 0)


def test_ollamas_manifest_names_it(store, tiny_dense, projector):
    blob = put_in_ollama(tiny_dense, store, "eye:latest", projector=projector)

    assert find_projector("eye") == find_projector(str(blob))
    assert fetch_model(find_projector("eye"), kinds=["projector"]).read_bytes() == projector.read_bytes()
