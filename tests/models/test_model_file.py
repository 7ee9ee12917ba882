import os

import pytest

from homeserve.models.model_file import ModelFile
from homeserve.values.errors import HomeserveError

MIB = 1024**2


def write(path, changed_mib=None):
    """A sparse file of 100 MiB, in which one may differ."""
    with path.open("wb") as file:
        file.truncate(100 * MIB)
        if changed_mib is not None:
            file.seek(changed_mib * MIB)
            file.write(b"\1" * MIB)
    return path


@pytest.mark.parametrize("changed_mib", [0, 57, 99])
@pytest.mark.parametrize("names", [["a.gguf"], ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]])
def test_other_weights_of_the_same_size_are_refused_until_the_old_ones_are_back(tmp_path, names, changed_mib):
    paths = [write(tmp_path / name) for name in names]
    opened = ModelFile.read(paths[0])
    write(paths[-1], changed_mib)
    with pytest.raises(HomeserveError, match="has changed"):
        opened.verify()
    write(paths[-1])
    opened.verify()


def test_a_file_that_was_written_again_is_a_new_one_to_a_reload(tmp_path):
    opened = ModelFile.read(path := write(tmp_path / "a.gguf"))
    assert ModelFile.read(path) == opened
    os.utime(path, (1, 1))
    assert ModelFile.read(path) != opened
