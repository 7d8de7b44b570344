"""What every measurement is given, and how it times a command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

HPC_RL = Path(sys.executable).with_name("hpc-rl")
# Whoever is measured chooses its own threads.
_UNSET = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "MKL_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")


class Cost(NamedTuple):
    seconds: float
    # The peak of all its processes' resident sets together. Pages that they share count for each.
    memory: int


@dataclass(frozen=True)
class Bench:
    folder: Path
    repeats: int = 3
    gpu: bool = False
    # A JSON Lines file of GSM8K's problems. Without one they are downloaded.
    gsm8k: Path | None = None

    @property
    def precision(self) -> str:
        return "bfloat16" if self.gpu else "float32"

    @property
    def environment(self) -> dict[str, str]:
        """With `gpu`, each side has the first one."""
        kept = {name: value for name, value in os.environ.items() if name not in _UNSET}
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        return kept | {"CUDA_VISIBLE_DEVICES": first if self.gpu else ""}

    def new_folder(self, name: str) -> Path:
        print(f"{time.strftime('%H:%M:%S')} {name}", file=sys.stderr)
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))

    def run(self, folder: Path, *command: object) -> Cost:
        """In that folder, where its output goes to the files `out` and `err`."""
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            began = time.perf_counter()
            process = psutil.Popen(
                list(map(str, command)), cwd=folder, env=self.environment, stdout=out, stderr=err
            )
            memory = _peak_memory(process)
            seconds = time.perf_counter() - began
        if process.returncode:
            sys.exit(f"{command[0]} failed in {folder}:\n{(folder / 'err').read_text()[-4000:]}")
        return Cost(seconds, memory)

    def seconds(self, folder: Path, *command: object) -> float:
        """Of a command that is too short to be watched."""
        words, began = list(map(str, command)), time.perf_counter()
        subprocess.run(words, cwd=folder, env=self.environment, capture_output=True, check=True)
        return time.perf_counter() - began


def lines_of(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def write_lines(file: Path, lines: list[dict]) -> Path:
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return file


def _peak_memory(process: psutil.Popen) -> int:
    """Sampled 20 times a second until it ends."""
    peak, family, listed = 0, [], 0.0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if time.monotonic() - listed > 1:
                family, listed = [process, *process.children(recursive=True)], time.monotonic()
        peak = max(peak, sum(map(_resident, family)))
        time.sleep(0.05)
    return peak


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss
    return 0
