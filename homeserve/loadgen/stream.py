"""One streamed reply, and when its text arrived."""

from dataclasses import dataclass, field

from homeserve.client.chat_stream import ChunkReader, ChunkTimings, ChunkUsage

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass(slots=True)
class TimedReply:
    """Parses one streamed reply, and records when each piece of its text arrived."""

    text_at_s: list[float] = field(default_factory=list)
    finished_at_s: float | None = None
    finish_reason: str | None = None
    usage: ChunkUsage = field(default_factory=ChunkUsage)
    timings: ChunkTimings = field(default_factory=ChunkTimings)
    _reader: ChunkReader = field(default_factory=ChunkReader)

    def feed(self, data: bytes, now_s: float) -> None:
        """Parse more of the stream, which arrived at `now_s`. Raise BrokenStreamError if it is bad."""
        for chunk in self._reader.feed(data):
            self.usage = chunk.usage or self.usage
            self.timings = chunk.timings or self.timings
            for choice in chunk.choices or ():
                if choice.delta and any(choice.delta.get(name) for name in _TEXT_FIELDS):
                    self.text_at_s.append(now_s)
                if choice.finish_reason:
                    self.finish_reason, self.finished_at_s = choice.finish_reason, now_s
