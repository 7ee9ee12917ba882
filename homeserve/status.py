"""The body of `/status`, for the daemon and its readers. Field names are public: add, never rename."""

from collections.abc import Mapping

from pydantic import ValidationError

from homeserve.config.settings import ClassSettings
from homeserve.hardware.readings import Machine
from homeserve.history.summary import Recent
from homeserve.values.errors import HomeserveError
from homeserve.values.geometry import Held
from homeserve.values.jobs import RequestClass
from homeserve.values.status import EngineStatus


class DaemonStatus(EngineStatus):
    version: str
    model: str
    host: str
    port: int
    pid: int
    uptime_s: float
    classes: dict[RequestClass, ClassSettings]
    hardware: Machine
    recent: Recent
    ram_bytes: int = 0
    """What the daemon and its children hold, without the files they map."""

    def held(self) -> Held:
        """A daemon without a worker holds nothing on a card, whatever its last worker allocated."""
        if not self.worker_pid:
            return Held(self.ram_bytes)
        return Held(self.ram_bytes, tuple(self.allocations), tuple(self.devices))


def parse_status(body: Mapping[str, object]) -> DaemonStatus:
    try:
        return DaemonStatus.model_validate(body)
    except ValidationError as error:
        raise HomeserveError(
            "The server's /status is not one that this homeserve can read. Check the address; after an "
            "upgrade, restart the daemon so that both are the same version."
        ) from error
