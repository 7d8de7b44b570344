import asyncio
import random
import socket
import struct
from contextlib import asynccontextmanager, suppress

import msgspec
import pytest
from aiohttp import web

from hpc_rl.rollout.protocol import messages, wire
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.stats import Mean

SECRET = b"the run's secret"
DONE = messages.TaskDone(Task(1, 2), 3, stats={"reward": Mean(1.0)})
HELLO = messages.Hello(0, "1", "hôte", 2, "boot", Weights(1, "a", "b"), claims={Task(1, 2): 1})
decoder = msgspec.msgpack.Decoder(messages.FromReplica)


async def echo(connection):
    channel = wire.Channel(connection, messages.FromReplica, None)
    while True:
        await channel.send(*await channel.receive())


@asynccontextmanager
async def listening(serve=echo, handler=None):
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(1, "", ["127.0.0.1"], listener.getsockname()[1])
    if handler:
        application = web.Application()
        application.router.add_get("/replica", handler)
        runner = web.AppRunner(application, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener).start()
    else:
        runner = await wire.listen(listener, address, SECRET, {"replica": serve})
    try:
        yield address
    finally:
        await runner.cleanup()


@asynccontextmanager
async def channel_to(address, secret=SECRET, silence_limit=30):
    async with wire.dial(address, "replica", secret) as connection:
        yield wire.Channel(connection, messages.FromReplica, silence_limit)


async def echoes(address, secret=SECRET):
    async with channel_to(address, secret) as channel:
        await channel.send(HELLO)
        return await channel.receive() == (HELLO, b"")


@pytest.mark.parametrize("message", [DONE, HELLO])
def test_a_damaged_frame_is_a_message_or_a_disconnection_and_nothing_else(message):
    (whole,), draw = wire.frames(message, 4, [b"data"]), random.Random(0)
    for place in range(len(whole)):
        head, rest = whole[:place], whole[place + 1 :]
        changed = (head + bytes([byte]) + rest for byte in range(256))
        for frame in (head, head + draw.randbytes(40), *changed):
            with suppress(wire.Disconnected):
                found = wire.parse_head(frame, decoder)
                assert len(found.first_chunk) <= found.size <= 2**31


@pytest.mark.parametrize(
    ("size", "packed"),
    [
        (2**40, msgspec.msgpack.encode(DONE)),
        (0, msgspec.msgpack.encode(messages.Shutdown())),
        (0, msgspec.msgpack.encode(messages.CallResult(1))[:-8] + b"\x91" * 200_000),
    ],
    ids=["huge", "of the other side", "bottomless"],
)
def test_what_no_replica_would_say_is_refused(size, packed):
    with pytest.raises(wire.Disconnected):
        wire.parse_head(struct.pack("<QI", size, len(packed)) + packed, decoder)


def test_data_larger_than_any_frame_arrives_whole_among_other_senders():
    sizes = [wire.MAX_FRAME_BYTES + 1, 0, wire.CHUNK_BYTES, wire.CHUNK_BYTES + 1]
    sent = [(DONE, random.randbytes(size)) for size in sizes]

    async def scenario():
        async with listening() as address, channel_to(address) as channel:
            sending = asyncio.gather(*(channel.send(*each) for each in sent))
            received = [await channel.receive() for _ in sent]
            await sending
            return received == sent

    assert asyncio.run(scenario())


def test_a_silent_peer_is_given_up_and_one_that_beats_is_not():
    async def beat_then_freeze(connection):
        channel = wire.Channel(connection, messages.FromReplica, None)
        with suppress(TimeoutError):
            await asyncio.wait_for(channel.keep_alive(0.2), 0.8)
        await channel.send(DONE)
        await channel.receive()

    async def scenario():
        async with (
            listening(beat_then_freeze) as address,
            channel_to(address, silence_limit=0.4) as channel,
        ):
            assert await channel.receive() == (DONE, b"")
            with pytest.raises(wire.Disconnected, match=r"silent for 0\.4 s"):
                await channel.receive()

    asyncio.run(scenario())


@pytest.mark.parametrize(("secret", "incarnation"), [(b"another run's", 1), (SECRET, 2)])
def test_a_peer_of_another_run_or_incarnation_is_refused_by_both_sides(secret, incarnation):
    served = []

    async def serve(connection):
        served.append(connection)

    async def scenario():
        async with listening(serve) as address:
            with pytest.raises(wire.Disconnected, match="does not belong to this run"):
                await echoes(msgspec.structs.replace(address, incarnation=incarnation), secret)

    asyncio.run(scenario())
    assert served == []


def test_a_listener_that_only_echoes_is_not_believed_and_never_sees_the_secret():
    heard = []

    async def mirror(request):
        connection = web.WebSocketResponse()
        await connection.prepare(request)
        async for frame in connection:
            heard.append(frame.data)
            await connection.send_bytes(frame.data)
        return connection

    async def scenario():
        async with listening(handler=mirror) as address:
            with pytest.raises(wire.Disconnected, match="does not belong to this run"):
                await echoes(address)

    asyncio.run(scenario())
    assert heard and SECRET not in b"".join(heard)


def test_dead_and_mute_addresses_fall_through_to_the_next_or_are_each_named(monkeypatch):
    monkeypatch.setattr(wire, "_HANDSHAKE_SECONDS", 0.5)

    async def scenario():
        async with listening() as address:
            with socket.socket() as dead, socket.create_server(("127.0.0.3", address.port)):
                dead.bind(("127.0.0.2", address.port))
                hosts = ["127.0.0.2", "127.0.0.3"]
                assert await echoes(msgspec.structs.replace(address, hosts=hosts + address.hosts))
                with pytest.raises(wire.Disconnected, match=r"\.2: .+\.3: Timeout"):
                    await echoes(msgspec.structs.replace(address, hosts=hosts))

    asyncio.run(scenario())


def test_a_sites_proxy_is_never_used(monkeypatch):
    async def scenario():
        async with listening() as address:
            return await echoes(address)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for scheme in ("http", "https", "ws", "all"):
            for name in (f"{scheme}_proxy", f"{scheme}_proxy".upper()):
                monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        assert asyncio.run(scenario())
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
