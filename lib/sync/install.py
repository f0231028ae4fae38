"""Loads and unloads on one replica. A success means these weights, and no cache left by others."""

import asyncio
import os

from .delivery import Delivery
from .replica import Replica, Reply, Trouble, object_with
from .versions import KEPT, Latest, Version

LOAD_TRY_TIMEOUT_S = 30.0
KNOCK = "lorasync-knock-"
POLLS_TO_ANSWER = 4

# Mount lag has many faces (missing or cut-off files, I/O errors), so the lasting errors are listed.
PERMANENT = (
    "greater than max_lora_rank",
    "target modules in",
    "must match the size",
    "support DoRA",
    "modules_to_save",
    "bias is not supported",
    "Missing required configuration",
)
DAMAGED = ("deserializing", "(char ")  # how safetensors and JSON report a damaged file


class LoadError(Exception):
    """A load failed and has been undone. If `permanent`, repeating it will not help."""

    def __init__(self, message: str, permanent: bool) -> None:
        super().__init__(message)
        self.permanent = permanent


class Installer:
    """For private names. Such a name means one load, so no other weights or cache can be under it.

    Hold `turn` around `load` and `unload`, so that the replica sees them in order.
    """

    def __init__(self, replica: Replica, delivery: Delivery) -> None:
        self.replica, self._delivery = replica, delivery
        self.turn = asyncio.Lock()
        self._paths: dict[str, str] = Latest()  # the last that was sent for each model
        self._unanswered: set[str] = set()  # such a load may end yet. vLLM's unload waits for it

    def owns(self, model: str) -> bool:
        """Whether the replica's last list had an adapter of ours under this name."""
        return model in self.replica.listed and model in self._paths

    def ours(self) -> set[str]:
        return {*filter(self.owns, self.replica.listed), *self._unanswered}

    async def load(self, version: Version) -> None:
        """One try. Raises Trouble if another may work, and LoadError if not."""
        path = await self._delivery.carry(version, self.replica)
        self._unanswered.add(version.model)
        await self._send(version.model, path)
        self._unanswered.discard(version.model)

    async def unload(self, model: str) -> None:
        reply = await self.replica.call("POST", "/v1/unload_lora_adapter", {"lora_name": model})
        if reply.status != 200 and "cannot be found" not in reply.text:
            raise Trouble(f"unloading {model}: {reply}")
        self._unanswered.discard(model)

    async def guard(self) -> None:
        """Called after each new list of the replica's models."""

    async def _send(self, model: str, path: str) -> None:
        self._paths[model] = path
        body = {"lora_name": model, "lora_path": path, "load_inplace": False}
        self.replica.loading = True
        try:
            reply = await self.replica.call("POST", "/v1/load_lora_adapter", body, LOAD_TRY_TIMEOUT_S)
        finally:
            self.replica.loading = False
        if reply.status != 200 and "already been loaded" not in reply.text:  # as after a lost reply
            raise self._failure(reply)

    def _failure(self, reply: Reply) -> Exception:
        if reply.no_such_route:
            message = f"{self.replica} was started without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            return LoadError(message, permanent=True)
        if reply.error is None:  # not vLLM's own words
            return Trouble(str(reply))
        lasting = PERMANENT + DAMAGED if self._delivery.checksummed else PERMANENT
        if reply.status == 400 or any(fragment in reply.error for fragment in lasting):
            return LoadError(f"{self.replica} refused it: {reply}", permanent=True)
        return Trouble(str(reply))


class PlainInstaller(Installer):
    """For the client's own names, which others may use too. An adapter is known by its path.

    Before taking another program's name, we knock: we load under KNOCK and that name. An owner that
    is alive unloads the knock at its next poll, and so keeps the name.
    """

    def __init__(self, replica: Replica, delivery: Delivery, poll_s: float) -> None:
        super().__init__(replica, delivery)
        self._answer_s = POLLS_TO_ANSWER * poll_s
        self._cleared_for: dict[str, str] = Latest()  # the ID of each name's version
        self._cached: set[str] | None = None  # names that may have blocks. None is any name

    def owns(self, model: str) -> bool:
        path = self._paths.get(model)
        return path is not None and self.replica.adapters.get(model) in (path, os.path.realpath(path))

    async def load(self, version: Version) -> None:
        name, path = version.model, await self._delivery.carry(version, self.replica)
        if name in await self.replica.list_models() and not self.owns(name):
            await self._knock(name, path)
            self._cleared_for.pop(name, None)
        if self._cleared_for.get(name) != version.id:
            await self._clear(name)
            self._cleared_for[name] = version.id
        await self._send(name, path)
        await self.replica.list_models()
        if not self.owns(name):
            raise Trouble(f"it holds another adapter named {name}")

    async def guard(self) -> None:
        listed = list(self.replica.listed)
        if self._cached is not None:
            self._cached.update(listed)
        for name in listed:
            if name.startswith(KNOCK) and self.owns(name.removeprefix(KNOCK)):
                await self.unload(name)

    async def _knock(self, name: str, path: str) -> None:
        await self._send(KNOCK + name, path)
        await asyncio.sleep(self._answer_s)
        if KNOCK + name not in await self.replica.list_models():
            message = f"another running program has an adapter named {name} on {self.replica}"
            raise LoadError(f"{message}. Use other names, or private_names=True", permanent=True)
        await self.unload(KNOCK + name)

    async def _clear(self, name: str) -> None:
        # vLLM keys its prefix cache by name, and an unload frees no block.
        if held := name in self.replica.listed:
            await self.unload(name)
        if held or self._cached is None or name in self._cached or len(self._cached) > KEPT:
            await self._reset_cache()
            self._cached = set(self.replica.listed)
        self._cached.add(name)

    async def _reset_cache(self) -> None:
        # Ask gently first, so that rollouts on the old weights end. They would refill the cache.
        for force in ("false", "false", "false", "true"):
            path = f"/reset_prefix_cache?reset_running_requests={force}"
            if (await self.replica.ask("POST", path, object_with("success", bool))).success:
                return
            await asyncio.sleep(0.2)
        raise Trouble("its prefix cache would not reset")
