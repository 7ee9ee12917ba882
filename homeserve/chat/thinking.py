"""How models mark off their reasoning."""

from dataclasses import dataclass

from homeserve.chat.events import Reasoning
from homeserve.chat.scanner import Scanner, Steps


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    opener: str
    closer: str
    padding: str = ""
    """What the model writes just inside each tag."""
    after: str = ""
    """What it writes between the closer and its answer."""

    def opening(self) -> str:
        return self.opener + self.padding

    def closing(self) -> str:
        return self.padding + self.closer + self.after

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closer)

    def read(self, scanner: Scanner) -> Steps[str]:
        """Reads the thought that the reply opens with. If there is none, returns the spaces passed over."""
        spaces = yield from scanner.spaces()
        if not (yield from scanner.accept(self.opener)):
            if scanner.cut_short and scanner.unread and self.opener.startswith(scanner.unread):
                scanner.unread = ""
            return spaces
        yield from scanner.relay(Reasoning, self.closer)
        yield from scanner.spaces()
        return ""


THINK = ThoughtTags("<think>", "</think>", padding="\n", after="\n\n")
ANALYSIS_CHANNEL = ThoughtTags("<|channel|>analysis<|message|>", "<|end|>", after="<|start|>assistant")

_KNOWN = (
    ANALYSIS_CHANNEL,
    ThoughtTags("<|channel>thought", "<channel|>", padding="\n"),
    ThoughtTags("[THINK]", "[/THINK]"),
    ThoughtTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ThoughtTags("<seed:think>", "</seed:think>"),
)


def thought_tags(template_source: str) -> ThoughtTags | None:
    for tags in _KNOWN:
        if tags.opener in template_source:
            return tags
    # Some templates only ever mention the closer, to cut old reasoning out of the history.
    return THINK if THINK.opener in template_source or THINK.closer in template_source else None
