"""Processes and connections in which nothing happens until a test picks it.

A process is an event loop with a clock of its own. Whatever would take time in it (a thread, a
frame on its way, a `turn`) becomes an event, so a seed decides the order of them all.
"""

import asyncio
from collections import deque
from functools import partial

from aiohttp import WSMessage, WSMsgType

CLOSE = WSMessage(WSMsgType.CLOSED, None, None)


class Process(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        super().__init__()
        self.ends = []
        self.end = None
        # The kinds of event that are slow to happen here.
        self.stalled = set()
        self._waits = {}
        self._mains = []

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *args):
        return self.turn("disk", partial(function, *args))

    def turn(self, kind, work=lambda: None):
        future = self.create_future()
        self._waits[future] = kind, work
        return future

    def waits(self, kind):
        return [f for f, (each, _) in self._waits.items() if each == kind and not f.done()]

    def finish(self, future):
        try:
            future.set_result(self._waits[future][1]())
        except Exception as error:
            future.set_exception(error)

    def events(self):
        self._waits = {future: wait for future, wait in self._waits.items() if not future.done()}
        found = [(kind, partial(self.finish, future)) for future, (kind, _) in self._waits.items()]
        found += [("network", end.deliver) for end in self.ends if end.on_its_way]
        return [event for kind, event in found if kind not in self.stalled]

    def spawn(self, coroutine):
        self._mains.append(self.create_task(coroutine))

    def settle(self):
        """Run until all tasks wait. Raises what a spawned one has raised."""
        self._drain()
        for task in self._mains:
            if task.done():
                task.result()

    def kill(self):
        for end in self.ends:
            end.close()
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self._drain()
        for task in self._mains:
            if not task.cancelled():
                task.exception()
        self.close()

    def _drain(self):
        while True:
            self.stop()
            self.run_forever()
            if not self._ready:
                return


class End:
    """One end of a connection, as `wire.Channel` uses a WebSocket."""

    def __init__(self, process, on_send):
        self.closed = False
        self.peer = None
        self.on_its_way = deque()
        self._process = process
        self._on_send = on_send
        self._arrived = asyncio.Queue()
        process.ends.append(self)

    async def send_bytes(self, frame):
        if not self.closed:
            self._on_send(frame)
            self.repeat(frame)
        await self._process.turn("sending")

    def repeat(self, frame):
        self.peer.on_its_way.append(WSMessage(WSMsgType.BINARY, frame, None))

    async def receive(self, timeout):
        return await self._arrived.get()

    def get_extra_info(self, name):
        return "127.0.0.1", 0

    async def pong(self):
        pass

    def deliver(self):
        self._arrived.put_nowait(self.on_its_way.popleft())

    def close(self):
        if not self.closed:
            self.closed = True
            self.peer.on_its_way.append(CLOSE)

    def cut(self):
        """What is on its way is lost. Each side finds out in its own time."""
        for end in (self, self.peer):
            end.closed, end.on_its_way = True, deque([CLOSE])


def connect(one, other, on_send):
    ends = End(one, on_send), End(other, on_send)
    ends[0].peer, ends[1].peer = ends[1], ends[0]
    return ends
