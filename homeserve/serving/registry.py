"""Which model a name means."""

import asyncio
from collections.abc import Iterator

from homeserve.config.settings import Settings
from homeserve.serving.model import ServedModel


class Models:
    def __init__(self, default: ServedModel) -> None:
        self.default = default

    def __iter__(self) -> Iterator[ServedModel]:
        yield self.default

    def resolve(self, name: str) -> ServedModel:
        """An unknown name reaches the default model, since many apps insist on a name of their own."""
        return self.default

    def reconfigure(self, settings: Settings) -> None:
        self.default.reconfigure(settings)

    async def close(self) -> None:
        await asyncio.gather(*(model.close() for model in self))
