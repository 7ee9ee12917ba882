"""Drives the wizard by its keys, and reads it as its owner would: from the screen."""

import asyncio
from contextlib import asynccontextmanager

from homeserve.tui.wizard.app import WizardApp
from homeserve.tui.wizard.step import WizardStep

PATIENCE_S = 600
"""Enough for the full replay in the screenshots."""


class Owner:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        """Its text, with the lines run together so that a wrapped sentence can be found."""
        lines = (strip.text for strip in self.app.screen._compositor.render_strips())
        return " ".join(" ".join(lines).split())

    async def until(self, condition):
        try:
            async with asyncio.timeout(PATIENCE_S):
                while not condition():
                    await asyncio.sleep(0.03)
        except TimeoutError:
            raise AssertionError(f"still waiting, at: {self.screen}") from None
        await self.pilot.pause()

    async def sees(self, text):
        await self.until(lambda: text in self.screen)

    async def press(self, *keys):
        """Without waiting for any work that the keys start."""
        await self.pilot.press(*keys)
        await self.pilot.pause()

    async def settle(self):
        await self.until(lambda: not (isinstance(self.app.screen, WizardStep) and self.app.screen.busy))

    async def do(self, *keys):
        for key in keys:
            await self.press(key)
            await self.settle()
            await self.settle()  # the step that it led to may start work of its own


@asynccontextmanager
async def running_wizard(setup, size=(80, 24), shade="dark"):
    async with WizardApp(setup, shade).run_test(size=size) as pilot:
        owner = Owner(pilot)
        await owner.sees("Welcome")
        await owner.settle()
        yield owner
