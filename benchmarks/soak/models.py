"""The soak's three generated models, and a daemon that serves them."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from unittest import mock

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.kinds.survey import plan_models
from tests.support import shaped
from tests.support.boxes import box
from tests.support.daemon import DEFAULTS, Daemon, merged, running_daemon
from tests.support.projectors import KINDS, TILE_TOKENS, write_random_projector

MAIN, SECOND, EMBEDDER = "main", "second", "search"
_LAST_TOKEN_POOLING = 3
_SHORTFALL_BYTES = 24 * MIB
"""Less than one worker needs, and more than any reload adds."""


@dataclass(frozen=True)
class Models:
    """A chat model with a projector, a second chat model, and an embedder."""

    main_path: Path
    settings: dict[str, Any]

    @classmethod
    def write(cls, shape: str, folder: Path) -> Self:
        """Write them in f32. With anything coarser, a batch's shape changes the rounding, and so tokens."""
        small = shaped.SHAPES["tiny-dense"] | {"block_count": 2}
        vocabulary, pooling = shaped.Vocabulary(), {"llama.pooling_type": _LAST_TOKEN_POOLING}
        with mock.patch.object(shaped, "kind", return_value=shaped.F32):
            main = shaped.write_shape(shape, folder / f"{MAIN}.gguf", shaped.Vocabulary(added=TILE_TOKENS))
            second = shaped.write_shape(small, folder / f"{SECOND}.gguf", vocabulary)
            embedder = shaped.write_shape(small, folder / f"{EMBEDDER}.gguf", vocabulary, metadata=pooling)
        projector = write_random_projector(folder / f"mmproj-{MAIN}.gguf", KINDS[shape])
        limits = {"slots": 4, "context": 256, "pool": 512}
        memory = {"host_cache_bytes": 4 * MIB, "kv_type": "f32"}
        settings = {
            "projector": str(projector),
            "limits": limits | {"queue_length": 8},
            "memory": memory,
            "models": {
                SECOND: {"model": str(second), "projector": "off", "limits": limits, "memory": memory},
                EMBEDDER: {"model": str(embedder), "limits": {"context": 256}},
            },
            "swapping": {"least_stay_s": 0.5, "longest_wait_s": 2},
            "supervision": {"hang_s": 3},
        }
        return cls(main, settings)

    def serve(self, folder: Path, *, swapping: bool = False) -> AbstractContextManager[Daemon]:
        """Run a daemon. With `swapping` it is told of too little RAM for both chat models at once."""
        variables = {}
        if swapping:
            config = merged(DEFAULTS, {"model": str(self.main_path), **self.settings})
            [ram] = plan_models(Settings.model_validate(config), box()).budgets
            variables["SMALL_BOX_BYTES"] = str(ram.needed_bytes - _SHORTFALL_BYTES)
        return running_daemon(self.main_path, folder, self.settings, env=variables)


def other_limits(model: str, number: int) -> dict[str, Any]:
    """The settings for a model's reload of this number. They restart its engine, and change no answer."""
    odd = number % 2 == 1
    if model == EMBEDDER:
        return {"models": {model: {"limits": {"context": 192 if odd else 256}}}}
    limits = {"limits": {"slots": 3, "pool": 768} if odd else {"slots": 4, "pool": 512}}
    return limits if model == MAIN else {"models": {model: limits}}
