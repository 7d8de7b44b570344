"""Models, data and real components that several test packages share."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from hpc_rl.host.memory import raise_gc_threshold
from tests.tiny_llama import save_tiny_llama

CHECKOUT = Path(__file__).parent.parent
# No site profile of this machine reaches the tests.
os.environ["HPC_RL_SITE"] = ""
raise_gc_threshold()

SLURM_PROGRAMS = [
    *("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd"),
    *("ip", "nsenter", "unshare", "bindfs"),
]
# Their tests start whole runs or replicas. The slowest folder is first.
SLOW_FOLDERS = ["slurm", "runs", "scripting"]
SLOW_FIXTURES = {"slurm_available", "sglang_python", "smollm", "trial_of", "wheel"}
SLOW_FIXTURES |= {"openenv_python"}
SLOW_MARKS = {"slurm", "sglang", "gpu"}


# Before `-m` chooses among them.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    for item in filter(is_slow, items):
        item.add_marker("slow")
    ranks = {folder: rank for rank, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: ranks.get(folder_of(item), len(ranks)))


def folder_of(item):
    return item.path.relative_to(CHECKOUT / "tests").parts[0]


def is_slow(item):
    marks = {mark.name for mark in item.iter_markers()}
    needs = SLOW_MARKS & marks or SLOW_FIXTURES & set(item.fixturenames)
    return "quick" not in marks and bool(needs or folder_of(item) in SLOW_FOLDERS)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        import torch

        if (found := torch.cuda.device_count()) < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} CUDA device(s), and this machine has {found}")


def missing(reason):
    """Skip, except where the environment promised every real component."""
    if os.environ.get("HPC_RL_TEST_REQUIRE_ALL"):
        pytest.fail(f"{reason} (HPC_RL_TEST_REQUIRE_ALL is set)", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def no_users_code_left_behind(tmp_path_factory):
    """Files of tests run in any order, and several load a user's mine.py into this process."""
    path, environment = list(sys.path), dict(os.environ)
    yield
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    scratch = str(tmp_path_factory.getbasetemp())
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(scratch):
            del sys.modules[name]


@pytest.fixture(scope="session")
def slurm_available():
    """This machine can run tests/testbed/slurm-cluster, with all its options."""
    if os.geteuid() != 0:
        missing("the Slurm testbed needs root")
    if absent := [program for program in SLURM_PROGRAMS if not shutil.which(program)]:
        missing(f"the Slurm testbed needs {', '.join(absent)}: .ci/run lists the packages")
    if not os.path.exists("/dev/fuse"):
        missing("the Slurm testbed needs /dev/fuse")


@pytest.fixture(scope="session")
def sglang_python():
    """The path, as text, of an interpreter that has SGLang."""
    python = os.environ.get("HPC_RL_TEST_SGLANG_PYTHON", "")
    if not shutil.which(python):
        missing(
            "no SGLang: run tests/testbed/install-sglang-cpu DIR, "
            "and set HPC_RL_TEST_SGLANG_PYTHON to DIR/bin/python-cpu"
        )
    return os.path.abspath(shutil.which(python))


@pytest.fixture(scope="session")
def openenv_python():
    """The path of an interpreter that has OpenEnv, whose many packages have a venv of their own."""
    python = os.environ.get("HPC_RL_TEST_OPENENV_PYTHON", "")
    if not shutil.which(python):
        missing("no OpenEnv: set HPC_RL_TEST_OPENENV_PYTHON to an interpreter that has openenv")
    return os.path.abspath(shutil.which(python))


@pytest.fixture(scope="session")
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("the sandbox needs bubblewrap: .ci/run lists the packages")


@pytest.fixture(scope="session")
def gsm8k_data():
    """The folder that holds GSM8K's train.jsonl and test.jsonl."""
    folder = Path(os.environ.get("HPC_RL_TEST_GSM8K", CHECKOUT.parent / "shared/data/gsm8k"))
    if not (folder / "train.jsonl").is_file():
        pytest.skip("no GSM8K: set HPC_RL_TEST_GSM8K to a folder with train.jsonl and test.jsonl")
    return folder.absolute()


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2-135M-Instruct, downloaded if it is not in the cache."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "*.safetensors", "*.txt"],
        ignore_patterns=["*/*"],
    )
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
