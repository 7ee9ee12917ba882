"""The tags that models put around their reasoning (a "thought"), and how to detect them in a template."""

import re
from dataclasses import dataclass, replace

from homeserve.chat.vocabulary import common_length

_TAG = r"<[^<>\s]+>|\[[^\[\]]+\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_LEADING_TAG = re.compile(rf"\s*({_TAG})")
_TRAILING_TAG = re.compile(rf"({_TAG})\s*$")
_THOUGHT_TAG = re.compile(r"</?((?:\w+[:|_])?(?:think|thinking|thought|reasoning)(?::\w+)?)>")


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    opener: str
    closer: str
    padding: str = ""
    """White space that the model writes just inside each tag."""
    after: str = ""
    """Text that always follows the closing tag."""
    answer_opener: str = ""
    """What an answer starts with, whether or not a thought came first."""
    answer_closer: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.after, self.answer_opener, self.answer_closer

    def opening(self) -> str:
        return self.opener + self.padding

    def closing(self) -> str:
        return self.padding + self.closer + self.after

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.closer, (self.closer + self.after).rstrip()))


THINK = ThoughtTags("<think>", "</think>", padding="\n", after="\n\n")
ANALYSIS_CHANNEL = ThoughtTags(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after="<|start|>assistant",
    answer_opener="<|channel|>final<|message|>",
)

# Tags that are recognized in a template's source, since a rendered sample may not show them.
_KNOWN = (
    ANALYSIS_CHANNEL,
    ThoughtTags("<|channel>thought", "<channel|>", padding="\n"),
    ThoughtTags("[THINK]", "[/THINK]"),
    ThoughtTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ThoughtTags("<|inner_prefix|>", "<|inner_suffix|>"),
    ThoughtTags(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "\n", "\n", "", "[END FINAL RESPONSE]"
    ),
)


@dataclass(frozen=True, slots=True)
class ThoughtSample:
    """The markup that a template renders around an answer. Each `before_` text starts after the question."""

    before_thought: str
    between: str
    after_answer: str
    before_plain_answer: str
    """The markup before an answer that has no thought."""
    before_replies: tuple[str, ...]
    """The generation prompts with thinking unset, on and off."""


def thought_tags(source: str, sample: ThoughtSample | None) -> ThoughtTags | None:
    """Detect a template's reasoning tags. A rendered sample counts for more than the template's source."""
    mentioned, shown = _mentioned_tags(source), sample and _shown_tags(sample)
    if not shown or not mentioned or mentioned.closer != shown.closer:
        return shown or mentioned
    wraps_answer = shown.answer_closer and not mentioned.answer_opener
    return replace(shown, opener=mentioned.opener) if wraps_answer else mentioned


def leading_tag(text: str) -> str:
    found = _LEADING_TAG.match(text)
    return found[1] if found else ""


def _mentioned_tags(source: str) -> ThoughtTags | None:
    for tags in _KNOWN:
        if any(tag in source for tag in (tags.opener, tags.answer_closer) if tag):
            return tags
    # Some templates only ever mention the closer, to cut old reasoning out of the history.
    names = _THOUGHT_TAG.findall(source)
    if "think" in names:
        return THINK
    return ThoughtTags(f"<{names[0]}>", f"</{names[0]}>") if names else None


def _shown_tags(sample: ThoughtSample) -> ThoughtTags | None:
    closer = leading_tag(sample.between) or sample.between.strip()
    if not closer or not (opener := _shown_opener(sample, closer)):
        return None
    after, reply = sample.between.partition(closer)[2], sample.before_replies[0]
    answer_opener = sample.before_plain_answer.removeprefix(reply)
    if closer in answer_opener or not answer_opener.strip() or not after.endswith(answer_opener):
        answer_opener = ""
    return ThoughtTags(
        opener.rstrip(),
        closer,
        padding=opener[len(opener.rstrip()) :],
        after=after.removesuffix(answer_opener),
        answer_opener=answer_opener,
        answer_closer=leading_tag(sample.after_answer) if after.strip() else "",
    )


def _shown_opener(sample: ThoughtSample, closer: str) -> str:
    """Find the opening tag: the markup that only a turn with a thought has, or else the last tag."""
    pieces = _PIECE.findall(sample.before_thought)
    others = [_PIECE.findall(text) for text in (sample.before_plain_answer, *sample.before_replies)]
    opener = "".join(pieces[min(common_length(pieces, other) for other in others) :]).lstrip("\n")
    if opener.strip():
        return opener
    # The prompt may open the thought in words that the history leaves out.
    cue = sample.before_replies[0].removeprefix(sample.before_thought)
    if cue.strip() and closer not in cue and cue != sample.before_replies[0]:
        return cue
    last = _TRAILING_TAG.search(sample.before_thought)
    return last[0] if last else ""
