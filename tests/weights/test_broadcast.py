"""The sender and receivers over real gloo, each on a thread of its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from hpc_rl.spec.job import Job, WeightsSettings
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupMember, GroupSpec
from hpc_rl.weights.broadcast.process_group import digest
from hpc_rl.weights.broadcast.receiver import Receiver
from hpc_rl.weights.broadcast.sender import Sender
from hpc_rl.weights.buckets import plan_buckets
from hpc_rl.weights.disk.version_folders import seal_of
from hpc_rl.weights.export import Export, ExportPart


class Station:
    """Sends an export to engines in this process."""

    def __init__(self, sender, export, timeout, bucket_size, keep_copies):
        self.sender, self.timeout = sender, timeout
        self.buckets = plan_buckets(export, bucket_size)
        sender.set_buckets(self.buckets, keep_copies=keep_copies)

    def member(self, group_spec, rank=1):
        port, layout = self.sender.store_address().port, [bucket.entries for bucket in self.buckets]
        return GroupMember(group_spec, "127.0.0.1", port, rank, self.timeout, layout)

    def send(self, group_spec):
        return seal_of(self.sender.send(group_spec)().checksums)


@contextmanager
def station_for(export, folder, timeout=60, bucket_size=50_000, keep_copies=False, device="cpu"):
    cluster = ClusterSettings(executor="local")
    job = Job(name="j", run_dir="", cluster=cluster, weights=WeightsSettings(timeout=timeout))
    with ThreadPoolExecutor(1) as thread:
        sender = Sender(job, folder, torch.device(device), thread)
        yield Station(sender, export, timeout, bucket_size, keep_copies)
        sender.close()


def export_of(tensors):
    return Export([ExportPart([v], lambda v, k=k: {k: v}) for k, v in tensors.items()], {})


def listen(receiver, member):
    receiver.join_group(member)
    return receiver.receive(member)


@pytest.fixture
def tensors():
    return {
        f"w{n}": torch.randn(100, 101).to(t)
        for n, t in enumerate([torch.bfloat16, torch.float] * 3)
    }


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as threads:
        yield threads


def assert_all_receive(station, threads, receivers, group_spec, tensors):
    seats = [station.member(group_spec, rank) for rank in range(1, group_spec.size)]
    listening = threads.map(listen, receivers, seats)
    seal = station.send(group_spec)
    for received, checksum in listening:
        torch.testing.assert_close(received, tensors, rtol=0, atol=0)
        assert checksum == seal
    return seal


@pytest.mark.parametrize("keep_copies", [True, False])
def test_a_group_serves_many_updates_and_is_formed_again_for_a_newcomer(
    tmp_path, tensors, threads, keep_copies
):
    receivers, seals = [Receiver(), Receiver()], set()
    with station_for(export_of(tensors), tmp_path, keep_copies=keep_copies) as station:
        assert len(station.buckets) > 3
        for group_spec in [
            GroupSpec("a", "gloo", 2),
            GroupSpec("a", "gloo", 2),
            GroupSpec("b", "gloo", 3),
        ]:
            tensors["w3"][5, 5] += 1
            seals.add(assert_all_receive(station, threads, receivers, group_spec, tensors))
    assert len(seals) == 3


@pytest.mark.parametrize("fault", ["dies", "hangs", "never comes"])
def test_a_member_that_fails_blocks_nobody_and_the_rest_meet_again(
    tmp_path, tensors, threads, fault
):
    survivor, victim, group_spec = Receiver(), Receiver(), GroupSpec("a", "gloo", 3)
    # One that dies is noticed at once, long before this limit and the test's own.
    timeout = 3600 if fault == "dies" else 2

    def fail(member):
        if fault != "never comes":
            listen(victim, member._replace(buckets=member.buckets[:1]))
        if fault == "dies":
            victim.close()

    with station_for(export_of(tensors), tmp_path, timeout) as station:
        failing = threads.submit(fail, station.member(group_spec, 2))
        listening = threads.submit(listen, survivor, station.member(group_spec, 1))
        seal = station.send(group_spec)
        failing.result()
        with pytest.raises(BroadcastFailed):
            listening.result()
        station.timeout = 60
        assert seal == assert_all_receive(
            station, threads, [survivor], GroupSpec("b", "gloo", 2), tensors
        )


@pytest.mark.parametrize("at", [0, 8191, 8192, 19_999])
def test_a_flipped_bit_changes_a_buckets_checksum(at):
    payload = torch.randint(256, [20_000], dtype=torch.uint8)
    before = digest(payload)
    payload[at] ^= 128
    assert digest(payload) != before
