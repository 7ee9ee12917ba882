"""Real daemons. Those that no test damages are shared, since each takes seconds to start."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import ollama
import openai
import pytest

from tests.support.daemon import running_daemon
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import wait_for_phases

# Tools in Hermes's syntax, and a switch for thinking.
TEMPLATE = (
    "{% if tools %}<|turn|>system:{{ tools | tojson }} Use <tool_call>.<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
VOCABULARY = Vocabulary(
    TEMPLATE,
    control=("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    added=("<think>", "</think>", "<tool_call>", "</tool_call>"),
)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """One token a byte, and random weights."""
    return write_shape("tiny-dense", tmp_path_factory.mktemp("models") / "talker.gguf", VOCABULARY)


@contextmanager
def scripted_daemon(model, folder, settings=None, env=None, wait=True, **script):
    """`daemon.script(...)` rewrites what tests.support.fake_worker does."""
    path = folder / "script.json"

    def rewrite(**changes):
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({**script, **changes}))
        draft.replace(path)

    rewrite()
    if any("step" in name for name in script):
        # Drafts would finish a repetitive reply in fewer steps than the script counts on.
        settings = {"speculation": "off", **(settings or {})}
    env = {"FAKE_WORKER": str(path), **(env or {})}
    with running_daemon(model, folder, settings, "tests.support.fake_worker", env, wait=wait) as daemon:
        daemon.script = rewrite
        daemon.prompt = path.with_suffix(".prompt").read_text
        daemon.loads = lambda: len(path.with_suffix(".loads").read_text().split())
        yield daemon


@pytest.fixture
def start(talker, tmp_path):
    """Starts a daemon for one test alone."""
    with ExitStack() as stack:
        yield lambda *args, **script: stack.enter_context(scripted_daemon(talker, tmp_path, *args, **script))


@pytest.fixture(scope="package")
def shared_quick(talker, tmp_path_factory):
    settings = {"limits": {"context": 6144, "pool": 6144}, "aliases": ["llama3.2"]}
    with scripted_daemon(talker, tmp_path_factory.mktemp("quick"), settings) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_quick):
    """Four slots. It samples for real until a test scripts its replies."""
    shared_quick.script()
    return shared_quick


@pytest.fixture(scope="package")
def shared_slow(talker, tmp_path_factory):
    settings = {"limits": {"slots": 2, "context": 8192, "step_tokens": 16, "queue_length": 2}}
    with scripted_daemon(talker, tmp_path_factory.mktemp("slow"), settings, step_s=0.02) as daemon:
        yield daemon


@pytest.fixture
def slow(shared_slow):
    """Two slots and two places in the queue. A long prompt takes 10 s, and an endless reply minutes."""
    wait_for_phases(shared_slow)
    return shared_slow


@pytest.fixture(scope="package")
def starter(starter_model, tmp_path_factory):
    settings = {"limits": {"context": 2048}}
    with running_daemon(starter_model, tmp_path_factory.mktemp("starter"), settings) as daemon:
        yield daemon


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def openai_for():
    """OpenAI's own client. It must not send to a proxy what is meant for loopback."""

    def connect(daemon, key="unused", **options):
        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        options = {"max_retries": 0, "timeout": 90, "http_client": http, **options}
        return stack.enter_context(openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=key, **options))

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def ollama_for():
    def connect(daemon, path=""):
        return stack.enter_context(
            ollama.Client(daemon.url + path, timeout=90, trust_env=False, verify=False)
        )

    with ExitStack() as stack:
        yield connect
