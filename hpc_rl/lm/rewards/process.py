"""The program that a reward process runs, and the messages that it exchanges with its pool."""

import asyncio
import os
import signal
import socket
import sys
import traceback
from typing import Any, BinaryIO

import msgspec

from hpc_rl.lm.rewards.functions import RewardFunction, RewardSetup
from hpc_rl.lm.rewards.scores import Score
from hpc_rl.lm.sample import decode_group

HEADER_BYTES = 8
# Slurm signals every process of a job, but the replica decides when this one ends.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class ScoreRequest(msgspec.Struct):
    """A request for scores."""

    id: int
    samples: bytes


class ScoreReply(msgspec.Struct):
    """The answer to a request. With no id, it is the answer to the setup."""

    id: int | None
    scores: list[Score | None] = []
    traceback: str | None = None
    # For the setup.
    is_async: bool = False
    takes_groups: bool = False


def frame(message: RewardSetup | ScoreRequest | ScoreReply) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


class _PoolConnection:
    """This process's end of the connection. It is no standard stream, so prints do no harm."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._incoming: BinaryIO = self._socket.makefile("rb")
        # A forked child that kept the connection open would hide this process's death.
        null = os.open(os.devnull, os.O_RDONLY)
        os.register_at_fork(after_in_child=lambda: os.dup2(null, descriptor, inheritable=False))

    def receive(self) -> bytes:
        """Empty once the pool has gone."""
        return self._incoming.read(int.from_bytes(self._incoming.read(HEADER_BYTES)))

    def send(self, reply: ScoreReply) -> None:
        self._socket.sendall(frame(reply))

    def send_traceback(self, call_id: int | None) -> None:
        text = traceback.format_exc().encode(errors="replace").decode()
        self.send(ScoreReply(call_id, traceback=text))


def main() -> None:
    # A handler, since SIG_IGN would pass on to the reward's own children, which it may terminate.
    _on_job_signals(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _on_job_signals(signal.SIG_DFL))
    pool = _PoolConnection(int(sys.argv[1]))
    try:
        reward = RewardFunction(msgspec.msgpack.decode(pool.receive(), type=RewardSetup))
    except Exception:
        pool.send_traceback(None)
        return
    pool.send(ScoreReply(None, is_async=reward.is_async, takes_groups=reward.form == "trl"))
    if reward.is_async:
        asyncio.run(_serve_together(pool, reward))
    else:
        _serve_in_turn(pool, reward)


def _on_job_signals(handler: Any) -> None:
    for number in _JOB_SIGNALS:
        signal.signal(number, handler)


def _serve_in_turn(pool: _PoolConnection, reward: RewardFunction) -> None:
    while message := pool.receive():
        call = msgspec.msgpack.decode(message, type=ScoreRequest)
        try:
            pool.send(ScoreReply(call.id, reward.score(decode_group(call.samples))))
        except BaseException:
            pool.send_traceback(call.id)


async def _serve_together(pool: _PoolConnection, reward: RewardFunction) -> None:
    async def answer(call: ScoreRequest) -> None:
        try:
            pool.send(ScoreReply(call.id, await reward.score_async(decode_group(call.samples))))
        except BaseException:
            pool.send_traceback(call.id)

    async with asyncio.TaskGroup() as calls:
        while message := await asyncio.to_thread(pool.receive):
            calls.create_task(answer(msgspec.msgpack.decode(message, type=ScoreRequest)))


if __name__ == "__main__":
    main()
