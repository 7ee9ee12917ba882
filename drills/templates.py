"""Every chat template in llama.cpp's source meets untidy histories, its own calls and its own thoughts.

python -m drills.templates [FOLDER]     With no folder, the pinned source is fetched.

No weights run: a reply is what the template itself writes for one.
"""

import argparse
import re
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import ChatRequest, Message, Tool
from homeserve.chat.syntaxes import GENERIC
from homeserve.chat.template import ChatTemplate
from homeserve.chat.vocabulary import common_length
from homeserve.install.source import fetch_source
from homeserve.install.web import Web
from tests.support.histories import Judge, history
from tests.support.templates import Model, allows, read_reply, write_tagged_model

HISTORIES = 200
QUESTION = Message("user", "Question?")
ARGUMENTS = {"count": 7, "done": True, "item": 'oat "milk"', "more": {"k": None}, "tags": ["x"], "zip": "7"}
SCALARS = {"count": 8, "done": False, "zip": "8"}
KINDS = ("integer", "boolean", "string", "object", "array", "string")
PROPERTIES = {
    key: {"type": kind, "description": "A value."} for key, kind in zip(ARGUMENTS, KINDS, strict=True)
}
ADD = Tool("add", "Adds to the list.", {"properties": PROPERTIES})

EXCUSED = {
    "Qwen3-ASR": "it transcribes speech: its thought is the language's name, and has no opening tag",
}


def faults(model: Model, template: ChatTemplate) -> Iterator[str]:
    judge = Judge(model, template.source)
    found = {fault: seed for seed in range(HISTORIES) if (fault := judge.fault(history(seed)))}
    yield from (f"{fault} (history {seed})" for fault, seed in found.items())
    yield from call_faults(model, template, judge)
    yield from thought_faults(template, judge)


def call_faults(model: Model, template: ChatTemplate, judge: Judge) -> Iterator[str]:
    request, syntax = ChatRequest((QUESTION,), (ADD,), thinking=False), template.syntax

    def written(calls: list[dict[str, Any]]) -> str:
        turn = Message("assistant", tool_calls=tuple(ToolCall(ADD.name, each) for each in calls))
        text: str = judge.prompt(replace(request, messages=(QUESTION, turn, Message("tool", "Result."))))
        text = text.partition(QUESTION.content)[2].partition("Result.")[0]
        return text[text.index(syntax.section[0] or syntax.opener) :]

    most = 1 if syntax.one_call_a_turn or syntax is GENERIC else 2
    calls = [ARGUMENTS, SCALARS][:most]
    if read_reply(judge.prompter.prepare(request).parser(), written(calls))[2] != [
        (ADD.name, c) for c in calls
    ]:
        yield "its own calls do not read back"
    # A grammar wants lists and open objects as JSON, and gpt-oss's channel before its recipient.
    own, last = written([SCALARS] * most), syntax.section[1] or syntax.closer
    own = "".join(own.rpartition(last)[:2]) if last else re.split(r"<\|(?:end|eot_id)\|>", own)[0]
    forced = judge.prompter.prepare(replace(request, tool_choice="required"))
    header = template.thought.answer_opener if template.thought else ""
    may_call = syntax.has_headers or allows(model, forced, header + own)
    if allows(model, forced, f"{header}No.") or not may_call:
        yield "the grammar of a forced call allows an answer, or forbids its own calls"


def thought_faults(template: ChatTemplate, judge: Judge) -> Iterator[str]:
    request, answer = ChatRequest((QUESTION,), thinking=True), Message("assistant", "Answer.", "Thought.")
    written = template.render([QUESTION, answer], (), {"enable_thinking": True}, generation_prompt=False)
    # The test vocabulary reads ▁ as a space.
    prompt, written = (
        text.partition(QUESTION.content)[2].replace("▁", " ") for text in (judge.prompt(request), written)
    )
    if answer.reasoning in written:
        reply = written[common_length(prompt, written) : written.index(answer.content)] + answer.content
        read = read_reply(judge.prompter.prepare(request).parser(), reply)[:2]
        if read != (answer.reasoning, answer.content):
            yield f"its thought and answer are read as {read}"


def pinned_templates(folder: Path) -> dict[str, str]:
    with closing(Web()) as web, tarfile.open(fetch_source(web, folder)) as package:
        members = (m for m in package if Path(m.name).match("llama.cpp/models/templates/*.jinja"))
        return {Path(m.name).stem: file.read().decode() for m in members if (file := package.extractfile(m))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of .jinja files")
    given = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tagged_model(Path(scratch))
        if given:
            sources = {path.stem: path.read_text() for path in given.glob("*.jinja")}
        else:
            sources = pinned_templates(Path(scratch))
    outcomes, syntaxes = Counter[str](), Counter[str]()
    for name, source in sorted(sources.items()):
        try:
            template = model.template(source)
        except Exception as error:
            outcome, remarks = "does not load", [str(error)[:80]]
        else:
            syntaxes[template.syntax.name] += 1
            found = list(faults(model, template))
            outcome = "passes" if not found else "excused" if name in EXCUSED else "FAILS"
            thought = template.thought.opener.strip() if template.thought else "no thought"
            remarks = [
                template.syntax.name,
                thought,
                *found,
                *[EXCUSED.get(name, "")] * (outcome == "excused"),
            ]
        outcomes[outcome] += 1
        print(f"{name}: {outcome}: {'; '.join(remarks)}", flush=True)
    for tally in (syntaxes, outcomes):
        print(", ".join(f"{name} {number}" for name, number in tally.most_common()))
    raise SystemExit(1 if outcomes["FAILS"] or not outcomes["passes"] else 0)


if __name__ == "__main__":
    main()
