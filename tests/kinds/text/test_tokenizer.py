import asyncio
import contextlib
import functools
import shutil

import psutil
import pytest

from homeserve.chat.requests import ChatRequest, Message, RawRequest
from homeserve.kinds.text.tokenizer.client import Tokenizer
from homeserve.models.model_file import ModelFile
from homeserve.process.semaphore import Ticket
from homeserve.values.errors import ConfigError, HomeserveError, RequestError
from tests.support.shaped import FIRST_BYTE_TOKEN, Vocabulary, write_shape

FAULTY = "tests.support.faulty_tokenizer"
HELLO = ChatRequest((Message("user", "hi"),))


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


def children():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] if any("tokenizer" in word for word in child.cmdline()) else []
    return found


def quick_children():
    """The others run at a lower priority."""
    found = []
    for child in children():
        with contextlib.suppress(psutil.Error):
            found += [child] if child.nice() == psutil.Process().nice() else []
    return found


@contextlib.asynccontextmanager
async def started(model, template=None, **options):
    tokenizer = Tokenizer(ModelFile.read(model), 4096, template, **options)
    try:
        tokenizer.info = await tokenizer.start()
        yield tokenizer
    finally:
        await tokenizer.close()
        assert not children()


async def text_of(tokenizer, request):
    tokens = (await tokenizer.prepare(request)).prompt.tokens
    return bytes(token - FIRST_BYTE_TOKEN for token in tokens if 0 <= token - FIRST_BYTE_TOKEN < 256).decode()


async def refusal(tokenizer, request):
    with pytest.raises(RequestError) as caught:
        await tokenizer.prepare(request)
    return caught.value


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@on_a_loop
async def test_a_crash_fails_only_the_request_that_caused_it(tiny_dense):
    async with started(tiny_dense, child_module=FAULTY) as tokenizer:
        before, error, after = await asyncio.gather(
            text_of(tokenizer, RawRequest("one")),
            refusal(tokenizer, RawRequest("CRASH")),
            text_of(tokenizer, RawRequest("two")),
        )
        assert (before, after, error.status) == ("one", "two", 400)
        assert "SIGABRT" in error.message


@on_a_loop
async def test_a_hang_is_ended_and_those_behind_it_are_served(tiny_dense):
    async with started(tiny_dense, child_module=FAULTY, deadline_s=4) as tokenizer:
        (hung,) = quick_children()
        error, after = await asyncio.gather(refusal(tokenizer, RawRequest("HANG")), text_of(tokenizer, HELLO))
        assert ("no answer in 2 s" in error.message, after) == (True, "user:hiassistant:")
        await until(lambda: not hung.is_running())


@on_a_loop
async def test_neither_a_large_prompt_nor_a_slow_compile_holds_up_a_short_request(tiny_dense):
    async with started(tiny_dense, child_module=FAULTY, deadline_s=600) as tokenizer:
        slow = [
            asyncio.create_task(tokenizer.prepare(request, Ticket(size_bytes=len(request.prompt))))
            for request in (RawRequest("HANG" * 50_000), RawRequest("a", schema={"const": "HANG"}))
        ]
        await until(lambda: len(children()) == 3)
        assert await text_of(tokenizer, RawRequest("lights")) == "lights"
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()


@on_a_loop
async def test_callers_who_leave_do_not_hand_their_answers_to_others(tiny_dense):
    async with started(tiny_dense) as tokenizer:
        (child,) = quick_children()
        child.suspend()
        tasks = [asyncio.create_task(text_of(tokenizer, RawRequest(str(n)))) for n in range(6)]
        await asyncio.sleep(0.1)
        for task in tasks[:4]:
            task.cancel()
        child.resume()
        assert tokenizer.busy
        assert await asyncio.gather(*tasks[4:]) == ["4", "5"]
        assert quick_children() == [child]
        assert not tokenizer.busy


@on_a_loop
async def test_a_child_that_dies_while_idle_fails_nobody_and_a_lost_model_is_a_503(tiny_dense, tmp_path):
    model = tmp_path / "model.gguf"
    shutil.copy(tiny_dense, model)
    async with started(model) as tokenizer:
        (child,) = quick_children()
        child.kill()
        await until(lambda: quick_children() not in ([], [child]))
        assert await text_of(tokenizer, RawRequest("again")) == "again"
        (child,) = quick_children()
        model.unlink()
        child.kill()
        await until(lambda: quick_children() not in ([], [child]))
        assert (await refusal(tokenizer, HELLO)).status == 503
        assert "Put the model back" in str(tokenizer.failure)
        shutil.copy(tiny_dense, model)
        tokenizer.retry()
        assert tokenizer.failure is None
        assert await text_of(tokenizer, RawRequest("back")) == "back"


@on_a_loop
async def test_unusable_schemas_are_refused(tiny_dense):
    deep = {}
    for _ in range(400):
        deep = {"items": deep}
    schemas = [
        {"properties": {"tag": {"enum": []}}},
        {"type": "teapot"},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"$ref": "#/$defs/Missing"},
        {"$ref": "other.json"},
        {"type": "string", "pattern": "("},
        {"properties": 7},
        {"type": "number", "minimum": float("nan")},
        deep,
    ]
    async with started(tiny_dense) as tokenizer:
        for schema in schemas:
            error = await refusal(tokenizer, RawRequest("Go.", schema=schema))
            assert (error.status, "schema" in error.message) == (400, True)
            assert error.code != "tokenizer_failed"
        assert (await tokenizer.prepare(RawRequest("Go.", schema={"type": "object"}))).grammar


@on_a_loop
async def test_only_a_large_grammar_waits_for_a_child_to_start_and_that_child_goes_away(tiny_dense):
    async with started(tiny_dense, idle_s=0.2) as tokenizer:
        standing = set(children())
        await tokenizer.prepare(RawRequest("a" * 4000), Ticket(size_bytes=10**6))
        await tokenizer.prepare(RawRequest("Go.", schema={"type": "object"}))
        assert set(children()) == standing
        await tokenizer.prepare(RawRequest("Go.", schema={"enum": [f"option {n}" for n in range(2000)]}))
        assert set(children()) > standing
        await until(lambda: set(children()) == standing)


@on_a_loop
async def test_an_override_file_replaces_the_template_however_it_was_saved(tiny_dense, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text(
        "{% for m in messages %}\r\nQ:\r\n{{ m.content }}{% endfor %}\r\n", "utf-16", newline=""
    )
    async with started(tiny_dense, template) as tokenizer:
        assert await text_of(tokenizer, HELLO) == "Q:\nhi"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "Cannot read"),
        (b"GGUF\0\0", "not a text file"),
        (b"\n{% for %}", "line 2"),
        (b"", "leaves the user's"),
    ],
)
@on_a_loop
async def test_a_bad_override_file_is_named_at_the_start(tiny_dense, tmp_path, content, complaint):
    template = tmp_path / "mine.jinja"
    if content is not None:
        template.write_bytes(content)
    with pytest.raises(ConfigError, match=complaint) as caught:
        async with started(tiny_dense, template):
            pass
    assert "mine.jinja" in str(caught.value)


@on_a_loop
async def test_a_model_with_no_template_borrows_chatml(tmp_path):
    async with started(
        write_shape("tiny-dense", tmp_path / "m.gguf", Vocabulary(template=None))
    ) as tokenizer:
        assert await text_of(tokenizer, HELLO) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@on_a_loop
async def test_a_file_with_no_vocabulary_is_refused(tmp_path):
    with pytest.raises(HomeserveError, match="no vocabulary"):
        async with started(write_shape("tiny-dense", tmp_path / "m.gguf")):
            pass
