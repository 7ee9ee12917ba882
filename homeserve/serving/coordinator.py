"""Carries out, for all the models together, who is loaded (`swapping`) and who computes (`device_turns`)."""

import asyncio
import logging
import time
from collections.abc import Mapping

from homeserve.config.settings import Settings
from homeserve.kinds.model import Model
from homeserve.kinds.text.model import ChatModel
from homeserve.residency.device_turns import DeviceTurns, Holder
from homeserve.residency.swapping import ModelState, plan_swap
from homeserve.values.text import counted

log = logging.getLogger(__name__)

_HANDOVER_TICK_S, _CONTENDED_TICK_S, _QUIET_TICK_S = 0.004, 0.025, 0.25


class Coordinator:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.room: Mapping[str, int] = {}
        """What the chat models share."""
        self.models: list[Model] = []
        """Those that a reload has retired too, until their last request ends."""
        self._retired: set[Model] = set()
        self._closing: dict[Model, asyncio.Task[None]] = {}
        self._loaded_s: dict[Model, float] = {}
        self._wanted_s: dict[Model, float] = {}
        self._turns = DeviceTurns[Holder]()
        self._contended = False
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def add(self, model: Model) -> None:
        self.models.append(model)
        model.on_change = self.settle

    def retire(self, model: Model) -> None:
        model.expected = False
        self._retired.add(model)

    def settle(self) -> None:
        """Bring everything in line with the requests that are open now. It calls itself again in time."""
        if self._closed:
            return
        now_s = time.monotonic()
        for model in self.models.copy():
            self._look_after(model, now_s)
        chat_models = [model for model in self.models if isinstance(model, ChatModel)]
        self._swap(chat_models, now_s)
        self._share_devices(now_s)
        for model in chat_models:
            if model.presence in ("loading", "loaded"):
                model.begin_waiting()
            if model.vision:
                model.vision.follow(loaded=model.presence in ("loading", "loaded"))
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._tick_s(), self.settle)

    async def close(self) -> None:
        self._closed = True
        open_models = (model for model in self.models if model not in self._closing)
        await asyncio.gather(*self._closing.values(), *(model.close() for model in open_models))

    def _tick_s(self) -> float:
        if self._turns.handing_over:
            return _HANDOVER_TICK_S
        active = [model for model in self.models if model.busy or model.presence == "unloading"]
        changing = any(model.presence != "loaded" for model in active)
        return _CONTENDED_TICK_S if changing or self._contended or active[1:] else _QUIET_TICK_S

    def _look_after(self, model: Model, now_s: float) -> None:
        """All that concerns one model alone."""
        self._keep_times(model, now_s)
        present = model.presence in ("loading", "loaded")
        if model.worker.failure and not model.is_default:
            # The default model goes on trying. Another is tried again when it is next asked for.
            model.problem = str(model.worker.failure)
            log.error("%s cannot be loaded. %s", model.name, model.problem)
            model.sleep()
        elif not model.busy and (model.dismissed or model in self._retired):
            model.dismissed = False
            if present:
                log.info("Unloading %s.", model.name)
                model.sleep()
            elif model in self._retired and model.presence == "unloaded":
                self._close(model)
        elif not isinstance(model, ChatModel):
            self._look_after_embedder(model, now_s)

    def _keep_times(self, model: Model, now_s: float) -> None:
        if model.presence == "loaded":
            if model not in self._loaded_s:
                self._loaded_s[model] = model.used_s = now_s
        elif model.presence != "loading":  # a restart after a crash is no new stay
            self._loaded_s.pop(model, None)
        if model.worker.state == "ready":
            model.problem = ""
        if model.busy:
            model.used_s = now_s
        if model.presence in ("unloading", "unloaded") and model.priority is not None:
            self._wanted_s.setdefault(model, now_s)
        else:
            self._wanted_s.pop(model, None)

    def _look_after_embedder(self, model: Model, now_s: float) -> None:
        """Its room is always kept for it, except that retired models may still hold some."""
        idle_limit_s = self.settings.supervision.idle_sleep_s
        if model.presence == "unloaded" and (model.busy or (model.expected and not self._retired)):
            self._load(model)
        elif model.presence == "loaded" and idle_limit_s and now_s - model.used_s > idle_limit_s:
            log.info("Idle for %g s: unloading %s until the next request.", idle_limit_s, model.name)
            model.sleep()

    def _swap(self, models: list[ChatModel], now_s: float) -> None:
        by_state = {self._state_of(model, now_s): model for model in models}
        rules = self.settings.swapping
        swap = plan_swap(list(by_state), self.room, rules, self.settings.top_priority)
        for state, model in by_state.items():
            model.drain_from = swap.drain.get(state)
            if state in swap.load:
                self._load(model)
            elif state in swap.unload:
                replies = len(model.engine.open_requests)
                aside = f", and putting {counted(replies, 'request')} aside" if replies else ""
                log.info("Unloading %s to make room%s.", model.name, aside)
                model.sleep()
                returns = rules.return_after_s is not None and model not in self._retired
                model.expected = model.is_default and returns and not model.dismissed

    def _state_of(self, model: ChatModel, now_s: float) -> ModelState:
        retired, stayed_s = model in self._retired, now_s - self._loaded_s.get(model, now_s)
        return ModelState(
            model.sized.needs,
            model.presence,
            model.priority,
            waited_s=now_s - self._wanted_s.get(model, now_s),
            stayed_s=stayed_s,
            idle_s=now_s - model.used_s,
            default=model.is_default and not retired,
            expected=model.expected,
            catching_up=model.catching_up or retired,  # its file may be gone, so it might never come back
        )

    def _share_devices(self, now_s: float) -> None:
        everyone = {holder: demand for model in self.models for holder, demand in model.demands().items()}
        demands = {holder: demand for holder, demand in everyone.items() if demand}
        share = self.settings.scheduling.background_share
        chosen = self._turns.choose(demands, now_s, self.settings.top_priority, share)
        self._contended = len(demands) > 1
        held = demands.keys() - chosen
        # A chat model with no requests may be reading ahead, which gives way to every other model's work.
        wanted = {device for demand in demands.values() for device in demand.devices}
        chat_models = (model for model in self.models if isinstance(model, ChatModel))
        held |= {m.engine for m in chat_models if m.engine not in demands and m.sized.computes_on & wanted}
        for holder in sorted(everyone, key=lambda holder: holder in chosen):
            holder.hold(holder in held)

    def _load(self, model: Model) -> None:
        log.info("Loading %s.", model.name)
        model.expected = False
        model.worker.wake()

    def _close(self, model: Model) -> None:
        self.models.remove(model)
        self._retired.remove(model)
        self._closing[model] = asyncio.create_task(model.close())
        self._closing[model].add_done_callback(lambda _: self._closing.pop(model))
