import socket
from types import SimpleNamespace

import psutil
import pytest

from hpc_rl.errors import RunError
from hpc_rl.host import addresses


@pytest.fixture
def node(monkeypatch):
    """A pretend node, whose addresses are only compared and never dialled."""
    interfaces = {
        "lo": ["127.0.0.1", "::1"],
        "eth0": ["fe80::1%eth0", "2001:db8::1", "192.0.2.1"],
        "ib0": ["198.51.100.1"],
        "down0": ["203.0.113.1"],
    }

    def entry(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return SimpleNamespace(address=address, family=family)

    def resolve(*_):
        if node.named is None:
            raise socket.gaierror("Name or service not known")
        return [(None, None, None, "", (node.named, 0))]

    node = SimpleNamespace(interfaces=interfaces, named=None)
    states = {name: SimpleNamespace(isup=name != "down0") for name in interfaces}
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {n: [*map(entry, found)] for n, found in interfaces.items()}
    )
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return node


@pytest.mark.parametrize("named", ["127.0.1.1", "127.0.0.1", None])
def test_a_name_that_resolves_to_loopback_or_not_at_all_does_no_harm(node, named):
    node.named = named
    assert addresses.own_addresses() == ["192.0.2.1", "198.51.100.1", "2001:db8::1"]


@pytest.mark.parametrize("named", ["198.51.100.1", "2001:db8::1"])
def test_the_address_of_the_hosts_name_comes_first_and_the_others_follow(node, named):
    node.named = named
    assert addresses.own_addresses()[0] == named and len(addresses.own_addresses()) == 3


def test_a_setting_names_the_interface(node):
    assert addresses.own_addresses("ib0") == ["198.51.100.1"]
    assert addresses.interface_of("::ffff:198.51.100.1") == "ib0"


@pytest.mark.parametrize("name", ["ib9", "down0"])
def test_an_interface_without_an_address_is_refused_with_the_choices(node, name):
    with pytest.raises(RunError, match=f'"{name}".*eth0, ib0, lo'):
        addresses.own_addresses(name)


def test_a_machine_without_a_network_uses_loopback(node):
    del node.interfaces["eth0"], node.interfaces["ib0"]
    assert addresses.own_addresses() == ["127.0.0.1"]


@pytest.mark.parametrize("loopback", [True, False])
def test_a_listener_holds_its_port_from_the_start(loopback):
    with addresses.listener(loopback=loopback) as listener:
        host, port = listener.getsockname()[:2]
        assert (host == "127.0.0.1") == loopback
        socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))
