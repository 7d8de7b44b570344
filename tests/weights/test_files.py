"""From a trainer's tensors, through the shared folder, to a node's copy."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from hpc_rl.errors import RunError
from hpc_rl.fs.checksums import Damaged
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.weights.disk import delta, node_cache, version_folders
from hpc_rl.weights.disk.node_cache import NodeCache
from hpc_rl.weights.disk.writer import Writer
from hpc_rl.weights.export import Export, ExportPart

BUCKET = 100_000


class Source:
    """Two ranks' writers, and the least of a controller."""

    def __init__(self, root, keep="pageable"):
        torch.manual_seed(0)
        self.root = root
        self.tensors = {f"w{n}": torch.randn(200, 200).bfloat16() for n in range(4)}
        self.tensors |= {"count": torch.tensor(3), "norm": torch.randn(7), "none": torch.empty(0)}
        pieces = [ExportPart([v], lambda v, k=k: {k: v}) for k, v in self.tensors.items()]
        self.export = export = Export(pieces, {"tokenizer.json": b"x" * 50_000})
        self.writers = [Writer(export, BUCKET, rank, 2, keep) for rank in (0, 1)]
        self.versions = []

    def nudge(self, share=0.01):
        for name in ("w0", "w1", "w3"):
            self.tensors[name][torch.rand(200, 200) < share] += 1
        self.tensors["count"] += 1

    def publish(self, as_delta=False):
        folder = self.root / version_folders.folder_name(len(self.versions), 1, 1)
        folder.mkdir(parents=True)
        for writer in self.writers:
            writer.copy(as_delta=as_delta)
        expected = {name: each.clone() for name, each in self.tensors.items()}
        # As the next step does, while the files are written.
        self.nudge()
        parts = [writer.write(folder) for writer in self.writers]
        files = parts[0].checksums | parts[1].checksums
        base = self.versions[-1].weights if as_delta else Weights(0, "", "")
        deltas, seal = parts[0].deltas + parts[1].deltas, version_folders.seal_of(files)
        manifest = version_folders.Manifest(
            files=files, deltas=deltas, base_folder=base.folder, base_seal=base.seal
        )
        version_folders.write_manifest(folder, manifest)
        weights = Weights(
            len(self.versions), seal, folder.name, "delta" if deltas else "whole", seal
        )
        self.versions.append(
            SimpleNamespace(weights=weights, expected=expected, parts=parts, folder=folder)
        )
        return self.versions[-1]


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path / "shared")


@pytest.fixture(params=["linked", "copied"])
def replica_on(request, tmp_path, monkeypatch):
    """A node's disk may or may not be the one that has the run."""

    def elsewhere(source, target, link=os.link):
        if "shared" not in str(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(source, target)

    if request.param == "copied":
        monkeypatch.setattr(os, "link", elsewhere)
    made = []

    def make(node, run="run"):
        made.append(NodeCache(tmp_path / "shared", tmp_path / node, run, private=True))
        return made[-1]

    yield make
    for copies in made:
        copies.close()


def assert_holds(folder, version):
    found = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    torch.testing.assert_close(found, version.expected, rtol=0, atol=0)
    assert (folder / "tokenizer.json").stat().st_size == 50_000


def fetch(copies, version):
    assert_holds(folder := copies.fetch(version.weights), version)
    copies.release()
    return folder


def flip(file, at=-5):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("keep", ["pageable", None])
def test_ranks_share_the_writing_of_the_weights_as_they_were_when_taken(tmp_path, keep):
    version = Source(tmp_path, keep).publish()
    assert_holds(version.folder, version)
    shards = [[name for name in part.checksums if name.endswith("ors")] for part in version.parts]
    assert list(map(len, shards)) == [2, 2]


def test_deltas_are_small_and_lossless_for_a_node_that_follows_skips_or_comes_late(
    source, replica_on
):
    follower, skipper = replica_on("a"), replica_on("b")
    first = source.publish()
    fetch(follower, first), fetch(skipper, first)
    for _ in range(3):
        version = source.publish(as_delta=True)
        assert sum(p.size for p in version.parts) < 0.03 * sum(p.size for p in first.parts)
        fetch(follower, version)
    fetch(replica_on("c"), version)
    assert_holds(first.folder, first)
    shutil.rmtree(first.folder)
    assert len(os.listdir(fetch(skipper, version).parent)) == 2, "one version, and the bench"


def test_a_file_is_written_whole_where_its_delta_would_be_larger(source, replica_on):
    fetch(node := replica_on("a"), source.publish())
    source.tensors["w1"].normal_()
    version = source.publish(as_delta=True)
    assert [file.name for file in version.folder.glob("*ors")] == [
        "model-00002-of-00004.safetensors"
    ]
    fetch(node, version)
    later = [source.publish(as_delta=True) for _ in range(8)]
    assert [any(each.folder.glob("*ors")) for each in later] == [True] * 7 + [False]
    fetch(node, later[-1])


def test_a_node_reads_a_version_once_and_never_changes_one_that_is_being_loaded(source, replica_on):
    slow, quick = replica_on("a"), replica_on("a")
    fetch(quick, source.publish())
    old = source.publish(as_delta=True)
    fetch(quick, old)
    shutil.rmtree(old.folder)
    loading = slow.fetch(old.weights)
    fetch(quick, source.publish(as_delta=True))
    assert_holds(loading, old)


@pytest.mark.parametrize(
    ("number", "pattern", "at"),
    [
        (0, "*2-of*", -5),
        (1, "*2-of*", -5),
        (1, "*2-of*", 9),
        (1, "*2-of*", 300),
        (1, "manifest*", 40),
    ],
)
def test_a_flipped_byte_is_caught_and_the_next_whole_version_mends_it(
    source, replica_on, number, pattern, at
):
    node, versions = replica_on("a"), [source.publish(), source.publish(as_delta=True)]
    flip(next(versions[number].folder.glob(pattern)), at)
    with pytest.raises(Damaged):
        node.fetch(versions[1].weights)
    fetch(node, source.publish())


def test_a_version_deleted_under_a_reader_is_never_taken_for_whole(source, replica_on, monkeypatch):
    version, copy = source.publish(), node_cache.link_or_copy

    def copy_then_lose(*paths):
        copy(*paths)
        shutil.rmtree(version.folder)

    monkeypatch.setattr(node_cache, "link_or_copy", copy_then_lose)
    for complaint in ("can't be read", "is not there"):
        with pytest.raises(version_folders.NotVisible, match=complaint):
            replica_on("a").fetch(version.weights)


def test_a_copy_that_a_kill_left_in_part_is_not_believed(source, replica_on, monkeypatch):
    node = replica_on("a")
    fetch(node, source.publish())
    fetch(node, old := source.publish(as_delta=True))
    new = source.publish(as_delta=True)
    if not (child := os.fork()):
        monkeypatch.setattr(delta, "apply", lambda *_: os._exit(0))
        node.fetch(new.weights)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    fetch(node, old), fetch(node, new)


def test_the_last_replica_clears_the_node_and_the_next_run_clears_what_a_kill_left(
    source, replica_on
):
    first, second = replica_on("a"), replica_on("a")
    folder = fetch(first, version := source.publish())
    first.close()
    assert folder.exists()
    second.close()
    assert not folder.parent.exists()
    if not (child := os.fork()):
        replica_on("a").fetch(version.weights)
        os._exit(0)
    os.waitpid(child, 0)
    assert folder.exists()
    replica_on("a", run="another")
    assert not folder.parent.exists()


def test_a_node_without_room_reads_whole_weights_in_place(source, replica_on, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(node_cache, "link_or_copy", full)
    node, version = replica_on("a"), source.publish()
    assert fetch(node, version) == version.folder
    with pytest.raises(RunError, match=r"no room.*weights\.scratch"):
        node.fetch(source.publish(as_delta=True).weights)
    flip(next(version.folder.glob("*2-of*")))
    with pytest.raises(Damaged):
        node.fetch(version.weights)
