"""The comparison itself must be able to fail."""

import pytest

from tests.release.fields import broken_promises, kept

FIELDS = {"object": '="list"', "data": [{"size": "integer", "load": "number or null"}]}


def test_more_may_be_added():
    output = {"object": "list", "new": 1, "data": [{"size": 1, "load": None}, {"size": 2, "load": 3}]}
    assert not list(broken_promises(FIELDS, [output]))
    assert kept({"a": [{"b": 1}], "c": 2}, {"a": [{"b": 9, "new": 1}], "new": 1}) == {"a": [{"b": 9}]}


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({"object": "page"}, ".object was \"list\" and is now 'page'"),
        ({"data": {}}, ".data[] is gone"),
        ({"data": [{"load": 1}]}, ".data[].size is gone"),
        ({"data": [{"size": 1.0, "load": 1}]}, ".data[].size was integer and is now number"),
        ({"data": [{"size": None, "load": 1}]}, ".data[].size was integer and is now null"),
    ],
)
def test_nothing_may_go_or_change_its_type(changes, first):
    output = {"object": "list", "data": [{"size": 1, "load": 0.5}], **changes}
    assert next(broken_promises(FIELDS, [output])) == first
