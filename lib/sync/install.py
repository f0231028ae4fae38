"""Loads and unloads on one replica, such that a success means these weights and no cache left by others."""

import asyncio
from collections import defaultdict

import msgspec

from .replica import Replica, Reply, Trouble
from .versions import Version

LOAD_TRY_TIMEOUT_S = 30.0

# Mount lag has many faces (missing, empty or cut-off files, I/O errors), so the errors listed are the lasting ones.
PERMANENT = (
    "greater than max_lora_rank",
    "target modules in",
    "must match the size",
    "support DoRA",
    "modules_to_save",
    "bias is not supported",
    "Missing required configuration",
)


class LoadError(Exception):
    """A load failed and has been undone. If `permanent`, repeating it will not help."""

    def __init__(self, message: str, permanent: bool) -> None:
        super().__init__(message)
        self.permanent = permanent


class _Reset(msgspec.Struct):
    success: bool


class Installer:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.turn = asyncio.Lock()  # held around `load` and `unload`, so the replica sees them in order
        self._cache_known = False
        self._last: dict[str, Version | None] = {}  # whose blocks a name may have in the cache; None for a stranger's
        self._unanswered: defaultdict[str, set[Version]] = defaultdict(set)

    async def load(self, version: Version) -> None:
        """One try. Raises Trouble if another may work, and LoadError if none will."""
        name = version.name
        if self._last.get(name) is not version:
            await self._clear(name)
            self._last[name] = version
        doubted = set(self._unanswered[name])
        self._unanswered[name].add(version)
        body = {"lora_name": name, "lora_path": version.path, "load_inplace": False}
        reply = await self.replica.call("POST", "/v1/load_lora_adapter", body, LOAD_TRY_TIMEOUT_S)
        if reply.status == 200 or reply.error:  # vLLM itself answered, so this try cannot land later
            self._unanswered[name] = doubted
        if reply.status == 200:
            return
        if "already been loaded" not in reply.text:
            raise self._failure(reply)
        if doubted != {version}:  # not surely an earlier try of ours whose reply was lost
            self._last[name] = None
            raise Trouble(f"it holds another adapter named {name}")

    async def unload(self, name: str) -> None:
        reply = await self.replica.call("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        if reply.status != 200 and "cannot be found" not in reply.text:
            raise Trouble(f"unloading {name}: {reply}")
        self.replica.listed.pop(name, None)

    async def _clear(self, name: str) -> None:
        # vLLM keys its prefix cache by name, and an unload frees no block. Any name may have older blocks.
        listed = await self.replica.list_models()
        self._last = dict.fromkeys(listed) | self._last
        if name in listed:
            await self.unload(name)
        if name in self._last or not self._cache_known:
            await self._reset_cache()
            self._cache_known = True

    async def _reset_cache(self) -> None:
        # Ask gently first. That leaves time for interrupted rollouts to end, which would otherwise refill the cache.
        for force in ("false", "false", "false", "true"):
            if (await self.replica.json("POST", f"/reset_prefix_cache?reset_running_requests={force}", _Reset)).success:
                return
            await asyncio.sleep(0.2)
        raise Trouble("its prefix cache would not reset")

    def _failure(self, reply: Reply) -> Exception:
        if reply.no_such_route:
            return LoadError(f"{self.replica} was started without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", permanent=True)
        if reply.error and (reply.status == 400 or any(fragment in reply.error for fragment in PERMANENT)):
            return LoadError(f"{self.replica} refused it: {reply}", permanent=True)
        return Trouble(str(reply))
