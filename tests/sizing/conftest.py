import functools

import pytest

from homeserve.models.locate import inspect_model
from tests.support.shaped import write_shape


@pytest.fixture(scope="session")
def header_only(tmp_path_factory):
    """A well-known model by name, as a sparse file."""
    folder = tmp_path_factory.mktemp("header_only")
    return functools.cache(lambda name: inspect_model(str(write_shape(name, folder / f"{name}.gguf"))))
