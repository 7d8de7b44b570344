"""This host's network addresses, and a socket to listen on."""

import ipaddress
import resource
import socket
from contextlib import suppress

import psutil

from hpc_rl.errors import RunError

LOOPBACK = "127.0.0.1"


def own_addresses(interface: str | None = None) -> list[str]:
    """Every address of this host that a peer should try, best first. Only it can tell which works.

    The host's name is no more than a hint: it often resolves to loopback, or not at all.
    """
    found = _interfaces()
    if interface:
        if addresses := [address for address, name in found.items() if name == interface]:
            return addresses
        raise RunError(
            f'cluster.interface is "{interface}", which has no address on {socket.gethostname()}. '
            f"Use one of: {', '.join(sorted(set(found.values())))}."
        )
    named: set[object] = set()
    with suppress(OSError):
        named = {info[4][0] for info in socket.getaddrinfo(socket.gethostname(), None)}
    outward = [address for address in found if not ipaddress.ip_address(address).is_loopback]
    return sorted(outward, key=lambda address: (address not in named, ":" in address)) or [LOOPBACK]


def interface_of(address: str) -> str:
    return _interfaces()[address.removeprefix("::ffff:")]


def is_own(address: str) -> bool:
    return address in _interfaces()


def listener(*, loopback: bool) -> socket.socket:
    """A listening socket on a port that the system chooses, so that nobody can take it first."""
    if loopback:
        return socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
    )


def allow_many_connections() -> None:
    """Raise the limit on open files, which starts at 1,024 on most systems, to its maximum."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _interfaces() -> dict[str, str]:
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up
        and entry.family in (socket.AF_INET, socket.AF_INET6)
        and not ipaddress.ip_address(entry.address).is_link_local
    }
