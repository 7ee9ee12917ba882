"""A daemon whose tiny model can see, and how sure it is of each next token."""

from tests.support.daemon import running_daemon
from tests.support.projectors import KINDS, TILE_TOKENS, write_random_projector
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import CHAT


def seeing(shape, folder, settings):
    model = write_shape(shape, folder / "seer.gguf", Vocabulary(added=TILE_TOKENS))
    write_random_projector(folder / "mmproj-seer.gguf", KINDS[shape])
    (folder / "script.json").write_text('{"free_drafts": true}')
    variables = {"FAKE_WORKER": str(folder / "script.json")}
    return running_daemon(model, folder, settings, "tests.support.fake_worker", variables)


def ask(daemon, *messages, headers=None, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 1, "ignore_eos": True, **fields}
    body |= {"logprobs": True, "top_logprobs": 8}
    return daemon.http.post(CHAT, json=body, headers=headers).raise_for_status().json()


def likeliest(reply, position=0):
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][position]["top_logprobs"]]
