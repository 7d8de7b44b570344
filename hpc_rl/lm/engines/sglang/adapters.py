"""The LoRA adapters in an SGLang server.

A request keeps the adapter with which it began, so an update pauses nothing, and the server holds
several versions at once.
"""

import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hpc_rl.lm.engines.sglang.client import SGLangClient


class LoadedAdapter(NamedTuple):
    """An adapter's name in the server, and the version that its tokens get."""

    name: str
    version: int


class ServerAdapters:
    """Loads each new adapter, and unloads those that no request uses any more."""

    def __init__(self) -> None:
        self.newest: LoadedAdapter | None = None
        # The running requests of each loaded adapter.
        self._users = Counter[str]()

    async def load(self, server: SGLangClient, folder: Path, version: int) -> None:
        # The name is part of the cache's key, so a replayed version must not reuse one.
        name = uuid.uuid4().hex
        await server.call("load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        self.newest, self._users[name] = LoadedAdapter(name, version), 0
        await self._unload_unused(server)

    async def clear(self, server: SGLangClient) -> None:
        """Later requests use the server's weights alone."""
        self.newest = None
        await self._unload_unused(server)

    def set_version(self, version: int) -> None:
        self.newest = self.newest and self.newest._replace(version=version)

    @contextmanager
    def use_newest(self) -> Iterator[LoadedAdapter | None]:
        names = [self.newest.name] if self.newest else []
        self._users.update(names)
        try:
            yield self.newest
        finally:
            self._users.subtract(names)

    async def _unload_unused(self, server: SGLangClient) -> None:
        """The server would wait for the requests of one that is in use, and load none meanwhile."""
        for name, users in list(self._users.items()):
            if not users and not (self.newest and name == self.newest.name):
                del self._users[name]
                await server.call("unload_lora_adapter", {"lora_name": name})
