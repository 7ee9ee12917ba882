"""Read Ollama's `keep_alive`. Only 0 is obeyed, since one app must not re-time a model for all the others."""

import re

from homeserve.api.body import Body

_ZERO_DURATION = re.compile(r"[0.]+[a-z]*")


class KeepAliveFields(Body):
    keep_alive: object = ""

    @property
    def unloads(self) -> bool:
        return bool(_ZERO_DURATION.fullmatch(str(self.keep_alive)))

    @property
    def ignored_keep_alive(self) -> tuple[str, ...]:
        return () if self.unloads or self.keep_alive == "" else ("keep_alive",)
