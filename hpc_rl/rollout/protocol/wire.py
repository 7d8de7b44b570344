"""The run's connections: WebSockets that carry msgpack, between peers who know its secret.

A message is one frame: the size of its data in 8 bytes, the size of its msgpack in 4, the msgpack,
and the data if it is one chunk. Otherwise the chunks follow as frames of their own.
"""

import asyncio
import hmac
import io
import secrets
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from socket import SOMAXCONN
from socket import socket as ListeningSocket
from typing import Any, Generic, NamedTuple, TypeVar

import aiohttp
import msgspec
from aiohttp import web

from hpc_rl.host import addresses
from hpc_rl.rollout.protocol.messages import Message
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.spec.sections.cluster import ClusterSettings

# As much as asyncio reads at once. It stays in the processor's cache through every copy.
CHUNK_BYTES = 2**18
MAX_FRAME_BYTES = 2**24
MAX_DATA_BYTES = 2**31
_HANDSHAKE_SECONDS = 10
_SIZES = struct.Struct("<QI")
_NONCE_BYTES = 32

Incoming = TypeVar("Incoming")
Chunk = bytes | memoryview
Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
Serve = Callable[[Socket], Awaitable[None]]


class Disconnected(Exception):
    """The peer has gone, fallen silent, or said something that no peer of ours would."""


class Head(NamedTuple, Generic[Incoming]):
    """A message, with the size of its data and the first chunk of that."""

    message: Incoming
    size: int
    first_chunk: bytes

    @property
    def is_whole(self) -> bool:
        return len(self.first_chunk) == self.size


def frames(message: Message, size: int, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    packed, rest = msgspec.msgpack.encode(message), iter(chunks)
    data = next(rest, b"") if size <= CHUNK_BYTES else b""
    yield b"".join((_SIZES.pack(size, len(packed)), packed, data))
    yield from rest


def parse_head(frame: bytes, decoder: "msgspec.msgpack.Decoder[Incoming]") -> Head[Incoming]:
    try:
        size, packed = _SIZES.unpack_from(frame)
        end = _SIZES.size + packed
        head = Head(decoder.decode(frame[_SIZES.size : end]), size, frame[end:])
    except (struct.error, ValueError, TypeError, RecursionError) as error:
        raise Disconnected(f"an unreadable message: {error}") from error
    if not len(head.first_chunk) <= size <= MAX_DATA_BYTES:
        raise Disconnected(f"a message that claims {size} bytes")
    return head


class Channel(Generic[Incoming]):
    """One end of a connection. Any number of tasks may send, and one may receive."""

    def __init__(self, socket: Socket, incoming: Any, silence_limit: float | None) -> None:
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._silence_limit = silence_limit
        self._sending = asyncio.Lock()

    @property
    def addresses(self) -> tuple[str, str]:
        """Ours and the peer's."""
        extra = self._socket.get_extra_info
        return extra("sockname")[0], extra("peername")[0]

    async def send(self, message: Message, data: bytes = b"") -> None:
        view, starts = memoryview(data), range(0, len(data), CHUNK_BYTES)
        await self.stream(message, len(data), (view[n : n + CHUNK_BYTES] for n in starts))

    async def stream(self, message: Message, size: int, chunks: Iterable[Chunk]) -> None:
        """If `chunks` raises, nothing more may be sent."""
        async with self._sending:
            for number, frame in enumerate(frames(message, size, chunks)):
                if number:
                    # A peer that keeps up would never make this wait.
                    await asyncio.sleep(0)
                await self._send_frame(frame)

    async def stream_from(self, message: Message, size: int, chunks: AsyncIterator[Chunk]) -> None:
        """Like `stream`, for data of over one chunk that must be awaited."""
        async with self._sending:
            await self._send_frame(next(frames(message, size, ())))
            async for chunk in chunks:
                await self._send_frame(chunk)

    async def _send_frame(self, frame: Chunk) -> None:
        try:
            await self._socket.send_bytes(frame)  # type: ignore[arg-type]
        except (OSError, aiohttp.ClientError) as error:
            raise Disconnected(str(error)) from error

    async def receive(self) -> tuple[Incoming, bytes]:
        head = await self.receive_head()
        return head.message, await self.receive_data(head)

    async def receive_head(self) -> Head[Incoming]:
        return parse_head(await _frame(self._socket, self._silence_limit), self._decoder)

    async def receive_data(self, head: Head[Incoming]) -> bytes:
        if head.is_whole:
            return head.first_chunk
        # It hands over its buffer, where joining the chunks would hold them twice.
        data = io.BytesIO()

        async def take(chunk: bytes) -> None:
            data.write(chunk)

        await self.read_chunks(head, take)
        return data.getvalue()

    async def read_chunks(
        self, head: Head[Incoming], take: Callable[[bytes], Awaitable[object]]
    ) -> None:
        """Give `take` the data in chunks, and never more than was announced."""
        await take(head.first_chunk)
        missing = head.size - len(head.first_chunk)
        while missing:
            chunk = await _frame(self._socket, self._silence_limit)
            if (missing := missing - len(chunk)) < 0:
                raise Disconnected("more data than was announced")
            await take(chunk)
            # A thousand connections may be waiting here.
            del chunk

    async def keep_alive(self, peers_limit: float) -> None:
        """Send a pong often enough for the peer's silence limit, until the peer has gone."""
        with suppress(OSError, aiohttp.ClientError):
            while not self._socket.closed:
                await asyncio.sleep(peers_limit / 4)
                # Unlike a ping it needs no answer, which a peer that isn't reading could not give.
                await self._socket.pong()


def open_listener(
    cluster: ClusterSettings, incarnation: int, launch: str
) -> tuple[ListeningSocket, Address]:
    """A port that the system chooses. With the local executor only this host can reach it."""
    local = cluster.executor == "local"
    hosts = [addresses.LOOPBACK] if local else addresses.own_addresses(cluster.interface)
    addresses.allow_many_connections()
    listener = addresses.listener(loopback=local)
    return listener, Address(incarnation, launch, hosts, listener.getsockname()[1])


async def listen(
    listener: ListeningSocket, address: Address, secret: bytes, routes: Mapping[str, Serve]
) -> web.AppRunner:
    """Serve each connection by its route, if its peer knows the secret."""

    async def accept(serve: Serve, request: web.Request) -> web.StreamResponse:
        peer = web.WebSocketResponse(max_msg_size=MAX_FRAME_BYTES, compress=False, timeout=1)
        with suppress(Disconnected, ConnectionError):
            await peer.prepare(request)
            await _prove(peer, secret, address, ours=b"controller", theirs=b"peer")
            await serve(peer)
        # A peer may have given up before we looked.
        return peer if peer.prepared else web.Response(status=400)

    application = web.Application()
    for route, serve in routes.items():
        application.router.add_get(f"/{route}", partial(accept, serve))
    server = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await server.setup()
    await web.SockSite(server, listener, backlog=SOMAXCONN).start()
    return server


@asynccontextmanager
async def dial(address: Address, route: str, secret: bytes) -> AsyncIterator[Socket]:
    """Connect by whichever of the controller's addresses works. Raises Disconnected."""
    # trust_env is off, so a site's http_proxy is never used.
    async with aiohttp.ClientSession(trust_env=False) as session:
        errors = []
        for host in address.hosts:
            try:
                socket = await _connect(session, host, address, route, secret)
            except (OSError, aiohttp.ClientError, Disconnected) as error:
                errors.append(f"{host}: {str(error) or type(error).__name__}")
                continue
            yield socket
            return
        raise Disconnected(f"no answer on port {address.port} ({'; '.join(errors)})")


async def _connect(
    session: aiohttp.ClientSession, host: str, address: Address, route: str, secret: bytes
) -> Socket:
    netloc = f"[{host}]" if ":" in host else host
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        socket = await session.ws_connect(
            f"ws://{netloc}:{address.port}/{route}", max_msg_size=MAX_FRAME_BYTES
        )
    await _prove(socket, secret, address, ours=b"peer", theirs=b"controller")
    return socket


async def _prove(
    socket: Socket, secret: bytes, address: Address, ours: bytes, theirs: bytes
) -> None:
    """Each side signs the other's nonce. Whoever took over a dead record's port learns nothing."""

    def signature(side: bytes, nonce: bytes) -> bytes:
        place = f"/{address.incarnation}/{address.port}/".encode()
        return hmac.digest(secret, side + place + nonce, "sha256")

    nonce = secrets.token_bytes(_NONCE_BYTES)
    try:
        await socket.send_bytes(nonce)
        await socket.send_bytes(signature(ours, await _frame(socket, _HANDSHAKE_SECONDS)))
    except (OSError, aiohttp.ClientError) as error:
        raise Disconnected(str(error)) from error
    if not hmac.compare_digest(await _frame(socket, _HANDSHAKE_SECONDS), signature(theirs, nonce)):
        raise Disconnected("it does not belong to this run")


async def _frame(socket: Socket, silence_limit: float | None) -> bytes:
    try:
        # The limit starts again with every frame, pongs included.
        frame = await socket.receive(silence_limit)
    except TimeoutError:
        raise Disconnected(f"silent for {silence_limit:g} s") from None
    if frame.type is not aiohttp.WSMsgType.BINARY:
        raise Disconnected("the connection closed")
    return bytes(frame.data)
