"""Loads and unloads on one replica. A success means these weights, and no cache left by others."""

import asyncio
from typing import Any
from weakref import WeakValueDictionary

from .replica import Replica, Reply, Trouble, _object_with
from .versions import Version, _Latest

LOAD_TRY_TIMEOUT_S = 30.0
_NAMES_BETWEEN_RESETS = 1_000  # a reset lets the names before it be forgotten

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
# How safetensors and JSON report a damaged file. Behind a checksum, it was damaged from the start.
DAMAGED = ("deserializing", "(char ")


class LoadError(Exception):
    """A load failed and has been undone. If `permanent`, repeating it will not help."""

    def __init__(self, message: str, permanent: bool) -> None:
        super().__init__(message)
        self.permanent = permanent


class Installer:
    """Talks to one replica. Hold `turn` around `load` and `unload`, so it sees them in order."""

    def __init__(self, replica: Replica, courier: Any = None) -> None:
        self.replica, self.courier = replica, courier  # see `Delivery.courier`
        self.turn = asyncio.Lock()
        self._cache_known = False  # until a reset, any name may have blocks there
        self._cached_names: set[str] = set()  # the names that it has held
        self._cleared_for: WeakValueDictionary[str, Version] = WeakValueDictionary()
        # The serials of tries that vLLM never answered. Any of them may have landed, or may yet.
        self._unanswered: dict[str, set[int]] = _Latest(_NAMES_BETWEEN_RESETS)

    async def load(self, version: Version) -> str:
        """One try. Gives the path that it loaded, or raises: Trouble if another try may work, LoadError if not."""
        name = version.name
        if self._cleared_for.get(name) is not version:
            await self._clear(name)
            self._cleared_for[name] = version
        path = await self.courier._carry(version) if self.courier else version.path

        earlier_tries = self._unanswered.get(name, set())
        self._unanswered[name] = earlier_tries | {version.serial}
        body = {"lora_name": name, "lora_path": path, "load_inplace": False}
        self.replica.loading = True
        try:
            reply = await self.replica.call("POST", "/v1/load_lora_adapter", body, LOAD_TRY_TIMEOUT_S)
        finally:
            self.replica.loading = False
        if reply.status == 200 or reply.error:  # vLLM itself answered
            self._unanswered[name] = earlier_tries

        if reply.status == 200:
            return path
        if "already been loaded" not in reply.text:
            raise self._failure(reply)
        if earlier_tries != {version.serial}:  # not surely our own try, whose reply was lost
            del self._cleared_for[name]
            raise Trouble(f"it holds another adapter named {name}")
        return path

    async def unload(self, name: str) -> None:
        reply = await self.replica.call("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        if reply.status != 200 and "cannot be found" not in reply.text:
            raise Trouble(f"unloading {name}: {reply}")
        self.replica._note_unloaded(name)

    async def _clear(self, name: str) -> None:
        # vLLM keys its prefix cache by name, and an unload frees no block.
        listed = await self.replica.list_models()
        if len(self._cached_names) > _NAMES_BETWEEN_RESETS + len(listed):
            self._cached_names, self._cache_known = set(), False
        self._cached_names.update(listed)
        if name in listed:
            await self.unload(name)
        if name in self._cached_names or not self._cache_known:
            await self._reset_cache()
            self._cache_known = True
        self._cached_names.add(name)

    async def _reset_cache(self) -> None:
        # Ask gently first, so that interrupted rollouts can end. They would refill the cache.
        for force in ("false", "false", "false", "true"):
            path = f"/reset_prefix_cache?reset_running_requests={force}"
            if (await self.replica.json("POST", path, _object_with("success", bool))).success:
                return
            await asyncio.sleep(0.2)
        raise Trouble("its prefix cache would not reset")

    def _failure(self, reply: Reply) -> Exception:
        if reply.no_such_route:
            message = f"{self.replica} was started without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            return LoadError(message, permanent=True)
        if reply.error is None:  # not vLLM's own words
            return Trouble(str(reply))
        lasting = PERMANENT + DAMAGED if self.courier else PERMANENT
        if reply.status == 400 or any(fragment in reply.error for fragment in lasting):
            return LoadError(f"{self.replica} refused it: {reply}", permanent=True)
        return Trouble(str(reply))
