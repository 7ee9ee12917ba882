import pytest

from homeserve.kinds.embedding.protocol import Input
from homeserve.kinds.embedding.queue import QUEUE_BYTES, EmbeddingQueue, EmbeddingTask
from homeserve.kinds.request import OpenRequest
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Owner


def add(queue, owner, *texts, request_class="document"):
    task = EmbeddingTask(OpenRequest(Owner(owner), request_class), [Input(text) for text in texts])
    queue.add(task)
    return task


def test_owners_take_turns_and_a_search_passes_its_own_senders_file():
    queue = EmbeddingQueue(vector_bytes=4)
    add(queue, "ann", "a1", "a2", "a3")
    dropped = add(queue, "ann", "never")
    add(queue, "ann", "a4")
    add(queue, "bob", "b1")
    add(queue, "bob", "b2")
    add(queue, "ann", "search", request_class="chat")
    queue.remove(dropped)
    assert [item.input.text for item in queue.take(1)] == ["a1"]
    assert [item.input.text for item in queue.take(10**6)] == ["b1", "search", "a2", "b2", "a3", "a4"]


def test_one_sender_may_fill_half_and_what_ends_makes_room():
    queue = EmbeddingQueue(vector_bytes=QUEUE_BYTES // 5)

    def status(owner, *texts):
        with pytest.raises(RequestError) as caught:
            add(queue, owner, *texts)
        return caught.value.status

    assert status("webui/ann", "a", "b", "c") == 413
    first = add(queue, "webui/ann", "a", "b")
    assert status("webui/bob", "c") == 429
    add(queue, "paperless", "d", "e")
    assert status("karakeep", "f") == 429
    queue.remove(first)
    assert add(queue, "karakeep", "f") in queue
