"""The store of recent replies' items."""

import json

from homeserve.api.responses import requests
from homeserve.api.responses.store import MOST_BYTES, MOST_SENDER_BYTES, ItemStore
from homeserve.chat.events import Text
from homeserve.values.jobs import PERSON_SEPARATOR, Owner

ANA, BEN = (Owner(f"webui{PERSON_SEPARATOR}{name}") for name in ("ana", "ben"))


def item(name, chars=1):
    return {"id": name, "type": "message", "role": "assistant", "content": "x" * chars}


def test_people_behind_one_key_cannot_read_each_others_items():
    (store := ItemStore()).keep(ANA, [item("a")])
    assert [list(store.items_of(owner)) for owner in (ANA, BEN, Owner("webui"))] == [["a"], [], []]


def test_the_least_recently_used_item_goes_first():
    store, chars = ItemStore(), MOST_SENDER_BYTES // 3
    for name in "abac":
        store.keep(ANA, [item(name, chars)])
    assert list(store.items_of(ANA)) == ["a", "c"]


def test_the_store_is_bounded_and_takes_from_those_that_hold_most():
    (store := ItemStore()).keep(ANA, [item("a")])
    others = [Owner(str(number)) for number in range(40)]
    for owner in others:
        store.keep(owner, [item("big", MOST_SENDER_BYTES // 2)])
    assert sum(len(text) for owner in others for text in store.items_of(owner).values()) <= MOST_BYTES
    assert list(store.items_of(ANA)) == ["a"]


def test_a_reference_is_expanded_once_and_renewed_with_a_reply_that_was_cut_off():
    history = [*[{"type": "item_reference", "id": "a"}] * 100, {"role": "user", "content": "Again"}]
    asked = requests.response({"input": history}, {"a": json.dumps(item("a", 50))})
    assert asked.request.messages[0].content.count("x") == 50
    (formatter := asked.formatter("id", "model")).event(Text("Half a"))
    renewed, cut_off = formatter.items_to_store()
    assert (renewed["id"], cut_off["content"][0]["text"]) == ("a", "Half a")
