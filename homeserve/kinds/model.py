"""What every served model has, whether it chats, embeds or reranks."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from homeserve.kinds.listing import ModelListing
from homeserve.kinds.request import OpenRequest
from homeserve.models.model_file import ModelFile
from homeserve.process.supervisor import State, WorkerProcess
from homeserve.residency.device_turns import Demand, Holder
from homeserve.residency.swapping import Presence
from homeserve.sizing.combined import SizedModel
from homeserve.status import ModelStatus
from homeserve.values.errors import unavailable
from homeserve.values.jobs import RequestClass
from homeserve.values.status import EngineState

_PRESENCES: dict[State, Presence] = {"sleeping": "unloaded", "stopping": "unloading", "ready": "loaded"}
_POLL_S = 0.02


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A model that is on the disk and has been sized."""

    sized: SizedModel
    file: ModelFile
    template_changed_ns: int = 0
    projector: ModelFile | None = None
    drafter: Path | None = None
    """The file that would draft for it, so that one that has just been downloaded is taken up."""

    def runs_as(self, other: "ModelSpec") -> bool:
        """Whether the processes that serve one would do for the other, memory permitting."""
        mine, theirs = (
            (s.file, s.projector, s.drafter, s.template_changed_ns, s.sized.settings.engine_values())
            for s in (self, other)
        )
        return mine == theirs


class Model(ABC):
    """A `Coordinator` decides when it is loaded and when it computes."""

    worker: WorkerProcess

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, sized = spec, spec.sized
        self.name, self.kind, self.settings = sized.name, sized.kind, sized.settings
        context_tokens = sized.plan.params.context_tokens
        self.listing = ModelListing.of(sized.name, sized.info.header, spec.file.path, context_tokens)
        self.on_change: Callable[[], None] = lambda: None
        """Called when it has been given work, or has less."""
        self.expected = False
        """It should be loaded even without a request."""
        self.dismissed = False
        """It should be unloaded as soon as it is idle."""
        self.problem = ""
        """Why its last load failed."""
        self.used_s = time.monotonic()
        self._asked_to_load: set[OpenRequest] = set()

    @property
    def sized(self) -> SizedModel:
        return self.spec.sized

    @property
    def sees(self) -> bool:
        return self.spec.projector is not None

    @property
    def is_default(self) -> bool:
        return self.sized.entry is None

    @property
    def presence(self) -> Presence:
        """A model that cannot load counts as loaded: it is trying, and must not be waited for."""
        return "loaded" if self.worker.failure else _PRESENCES.get(self.worker.state, "loading")

    @property
    def state(self) -> EngineState:
        return self.worker.published_state

    @property
    def detail(self) -> str:
        return self.problem or self.worker.detail

    @property
    def priority(self) -> int | None:
        """Of the most urgent request that it has taken on. None while it has none."""
        return self._most_urgent({*self._classes_served(), *(g.request_class for g in self._asked_to_load)})

    @property
    def busy(self) -> bool:
        """Some request still needs it, whether or not it has been taken on."""
        return self.priority is not None

    async def load(self, request: OpenRequest) -> None:
        """Return once it is loaded, as a request of this class would find it. Raises RequestError."""
        self._asked_to_load.add(request)
        self.dismissed, self.problem, request.stage = False, "", "engine"
        try:
            self.on_change()
            while self.worker.state != "ready":
                if problem := self.problem or self.worker.failure:
                    raise unavailable(str(problem), "engine_unavailable")
                await asyncio.sleep(_POLL_S)
        finally:
            self._asked_to_load.discard(request)

    async def unload(self) -> bool:
        """Return once its memory is free, or at once with False: then it goes when its open requests end."""
        self.expected, self.dismissed = False, True
        self.on_change()
        while self.presence == "unloading":
            await asyncio.sleep(_POLL_S)
        return not self.dismissed

    def reconfigure(self, spec: ModelSpec) -> None:
        """With the same file and the same engine parameters."""
        self.spec, self.settings = spec, spec.sized.settings

    def _most_urgent(self, classes: Iterable[RequestClass]) -> int | None:
        return min((self.settings.classes[name].priority for name in classes), default=None)

    def _demand(self, classes: Iterable[RequestClass], *, stepping: bool = False) -> Demand | None:
        priority = self._most_urgent(classes) if self.worker.state == "ready" else None
        return None if priority is None else Demand(priority, self.sized.computes_on, stepping)

    def _status(self, **figures: object) -> ModelStatus:
        loaded = self.worker.loaded
        return ModelStatus.model_validate(
            {
                "name": self.name,
                "kind": self.kind,
                "default": self.is_default,
                "aliases": self.settings.aliases,
                "state": self.state,
                "detail": self.detail,
                "failed": bool(self.problem or self.worker.failure),
                "place": self.sized.place,
                "context": self.listing.context_tokens,
                "estimated_bytes": self.sized.plan.total_bytes,
                "engine": self.sized.plan.params,
                "worker_pid": self.worker.pid,
                "allocations": loaded.allocations,
                "devices": loaded.devices,
                **figures,
            }
        )

    @abstractmethod
    def demands(self) -> Mapping[Holder, Demand | None]:
        """Each of its processes that computes, and what that wants of the devices right now."""

    @abstractmethod
    def _classes_served(self) -> Iterable[RequestClass]: ...

    @abstractmethod
    async def open(self) -> None:
        """Get ready to take requests, short of loading. Raises HomeserveError."""

    @abstractmethod
    def sleep(self) -> None:
        """Free its memory. Its open requests go on once its worker is woken."""

    @abstractmethod
    def status(self) -> ModelStatus: ...

    @abstractmethod
    async def close(self) -> None: ...
