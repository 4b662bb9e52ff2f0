"""The operator's models: finds one by its name, and loads and unloads them within one budget of memory."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import PurePath

from npgpt.api.card import Capability, Card
from npgpt.api.errors import ApiError
from npgpt.backends.native.team import share_cores
from npgpt.binding.memory import memory_needed
from npgpt.engine.driver import free_idle_pages
from npgpt.errors import InvalidRequest, NpgptError, Unavailable
from npgpt.model import Model
from npgpt.server.served import Served
from npgpt.server.worker import Worker
from npgpt.system.host import available_memory

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5  # that a load waits for busy models, before new requests for those must wait for it


class ModelTable:
    """Only the event loop changes it."""

    def __init__(self, models: Sequence[Served], budget: int | None = None) -> None:
        names = [name for served in models for name in (*dict.fromkeys(served.names), *served.adapters)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidRequest(f"two models or adapters are named {twice[0]!r}; give one another name")
        self.models = models
        self.budget = budget or available_memory(under_pressure=True)
        self.described = asyncio.Event()  # `find` and `cards` must wait for it
        self.ready = False  # a model has loaded
        self._loader = Worker("npgpt-loader")
        self._one_load = asyncio.Lock()
        self._draining: list[Served] = []  # busy models whose room a load waits for
        self._changed = asyncio.Event()  # a model falls idle, or no longer drains

    async def start(self) -> None:
        """Describe and download all models, so that no request does, and load the first that can be loaded."""
        several, downloader = len(self.models) > 1, Worker("npgpt-downloader")
        if several:
            share_cores()
        for served in self.models:
            served.fetched = self._loader.submit(served.describe, self.budget if several else None)
            try:
                await asyncio.wrap_future(served.fetched)
            except Exception as error:
                self._log_failure(served, error)
            if several and served.card:  # a lone model's load downloads it, or ends the server
                served.fetched = downloader.submit(served.download)
        self.described.set()
        for served in self.models:
            try:
                async with self.use(served, None):
                    return
            except Exception:
                if served is self.models[-1]:
                    raise

    def close(self) -> None:
        for served in self.models:
            if served.model:
                served.model.close()

    def find(self, name: str | None, task: Capability | None = None, any_name: bool = False) -> tuple[Served, Card]:
        """Find a model, or an adapter's. With no name it is the first that suits the task."""
        entries = [(served, card) for served in self.models for card in self._cards(served)]
        if task:  # a text model that wasn't made for the task may yet do it, or else says why not
            entries = [each for each in entries if ("speech" in each[1].capabilities) == (task == "speech")]
        for key in (str, _short_name) if name else ():
            for served, card in entries:
                if key(name or "") in map(key, [card.name] if card.parent else served.names):
                    return served, card
            for served in self.models:
                if not served.card and key(name or "") in map(key, (*served.names, *served.adapters)):
                    raise _load_error(served.names[0], 500)
        if not entries:
            kind, flag = ("speech", "--speech-model") if task == "speech" else ("text", "-m")
            raise ApiError(f"this server has no {kind} model; start it with {flag}", 404, code="model_not_found")
        if not name or any_name:
            return max(entries, key=lambda each: (task in each[1].capabilities, "completion" in each[1].capabilities))
        known = " or ".join(repr(card.name) for _, card in entries)
        message = f"the model {name!r:.100} is not served here; ask for {known}, or start the server with -m or --name"
        raise ApiError(message, 404, param="model", code="model_not_found")

    def cards(self) -> list[Card]:
        return [card for served in self.models for card in self._cards(served)]

    def _cards(self, served: Served) -> list[Card]:
        if not (card := served.card):
            return []
        if served.pooling and not {"embedding", "speech"} & set(card.capabilities):
            card = replace(card, capabilities=(*card.capabilities, "embedding"))
        if served.model:
            idle = 0 if served.users else time.monotonic() - served.last_used
            card = replace(card, expires=time.time() + served.idle_seconds - idle)
        return [card, *(replace(card, name=name, parent=card.name) for name in served.adapters)]

    @asynccontextmanager
    async def use(self, served: Served, client: str | None, keep_alive: float | None = None) -> AsyncIterator[None]:
        """Keep a model loaded while the block runs. `keep_alive` counts only if no other client has used the model.

        The server's own start has no `client`, and is told why a load failed.
        """
        while served in self._draining:
            await self._changed.wait()
        served.users += 1
        served.last_used = time.monotonic()
        if served.timer:
            served.timer.cancel()
        if client is not None:
            served.clients.add(client)
        served.idle_seconds = keep_alive if keep_alive is not None and len(served.clients) == 1 else served.keep_alive
        try:
            while not served.model:
                served.loading = served.loading or asyncio.create_task(self._load(served))
                await asyncio.shield(served.loading)
        except Exception as error:  # its cause may name the server's files
            if client is None:
                raise
            raise _load_error(served.names[0], 503 if isinstance(error, Unavailable) else 500) from None
        else:
            yield
        finally:
            served.users -= 1
            self._rest(served)

    def _rest(self, served: Served) -> None:
        """If no request needs a model, start its idle time."""
        if served.users:
            return
        served.last_used = time.monotonic()
        if not served.model:
            served.clients.clear()
        elif served.idle_seconds == 0:
            self._unload(served)
        elif served.idle_seconds < math.inf:
            served.timer = asyncio.get_running_loop().call_later(served.idle_seconds, self._unload, served)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()  # wakes those that wait now
        self._changed.clear()

    async def _load(self, served: Served) -> None:
        try:
            if fetched := served.fetched:
                served.fetched = None  # after a failed download, later requests look in the cache
                await asyncio.wrap_future(fetched)
            async with self._one_load:
                if await self._make_room(served):
                    await self._load_now(served)
        except Exception as error:
            if served.card:
                self._log_failure(served, error)
            raise
        finally:
            served.loading = None
            self._rest(served)

    async def _load_now(self, served: Served) -> None:
        began = time.monotonic()
        if self._fits_alone(served):
            self._loader.submit(free_idle_pages, served.memory)
        load = served.load if len(self.models) == 1 and not self.ready else served.load_from_cache
        served.model = model = await asyncio.wrap_future(self._loader.submit(load))
        served.loads += 1
        self.ready = True
        fields: dict[str, object] = {"model": served.names[0], "seconds": round(time.monotonic() - began, 2)}
        if isinstance(model, Model) and served.card:
            served.card = replace(served.card, context=model.runtime.engine.limits.longest)
            info = model.info
            fields |= {"precision": info.precision, "threads": info.threads, "kernel_set": info.kernel_set}
            fields |= {"kv_memory": info.kv_memory}
        logger.info("loaded", extra={"fields": fields})

    def _fits_alone(self, served: Served) -> bool:
        return not served.card or bool(served.load_pipeline) or memory_needed(served.card.weight_bytes) <= self.budget

    async def _make_room(self, served: Served) -> bool:
        """Unload what must go, once all of that is idle. Returns False if nobody waits for the model any more."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while served.users:
                evicted, left = self._to_evict(served), deadline - time.monotonic()
                if not any(each.users for each in evicted):
                    for each in evicted:
                        self._unload(each)
                    return True
                if left <= 0 and self._draining != evicted:
                    self._draining = evicted
                    self._notify()
                with suppress(TimeoutError):
                    async with asyncio.timeout(left if left > 0 else None):
                        await self._changed.wait()
            return False
        finally:
            self._draining = []
            self._notify()

    def _to_evict(self, served: Served) -> list[Served]:
        """Keep the models that fit beside a new one: those in use first, and then the most recently used."""
        if not self._fits_alone(served):  # its load will say so
            return []
        room, evicted = self.budget - served.memory, []
        loaded = [each for each in self.models if each.model]
        for each in sorted(loaded, key=lambda each: (each.users > 0, each.last_used), reverse=True):
            if each.memory <= room:
                room -= each.memory
            else:
                evicted.append(each)
        return evicted

    def _unload(self, served: Served) -> None:
        if served.timer:
            served.timer.cancel()
        self._loader.submit(served.model.close)  # before the next load
        served.model = None
        served.clients.clear()
        self._loader.submit(gc.collect)
        logger.info("unloaded", extra={"fields": {"model": served.names[0]}})
        self._notify()

    def _log_failure(self, served: Served, error: Exception) -> None:
        if len(self.models) > 1 or self.ready:  # else the server exits with it
            trace = None if isinstance(error, NpgptError | OSError) else error
            logger.error("%s can't be loaded: %s", served.names[0], error, exc_info=trace)


def _short_name(name: str) -> str:
    """A name's last part, without what Ollama's clients may change: its case, and the default tag."""
    return PurePath(name).name.lower().removesuffix(":latest")


def _load_error(name: str, status: int) -> ApiError:
    return ApiError(f"the model {name!r} could not be loaded; the server's log has the cause", status)
