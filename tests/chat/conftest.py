import pytest

from tests.support.templates import write_tagged_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tagged_model(tmp_path_factory.mktemp("chat"))
