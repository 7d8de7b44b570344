"""What each way of moving weights costs the arithmetic job, beside saving and reloading plainly.

Usage: python -m benchmarks.weights FOLDER [--sglang PYTHON] [--via WAY] [key=value ...]
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from hpc_rl import load_job
from tests.conftest import CHECKOUT
from tests.runs.trial import Trial

JOB = CHECKOUT / "jobs/arithmetic.yaml"
WAYS = ("disk", "delta", "broadcast")
STEPS = 6


def plain(job, parent):
    """The bytes and the seconds of `save_pretrained`, and of loading that into a second model."""
    import torch
    from transformers import AutoModelForCausalLM

    from hpc_rl.train.objective import dtype_for

    dtype, device = dtype_for(job.trainer.precision), "cuda" if torch.cuda.is_available() else "cpu"
    trained, served = (
        AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(device) for _ in range(2)
    )
    for parameter in [*trained.parameters(), *served.parameters()]:
        parameter.data = parameter.data.clone()
    timings = []
    for _ in range(STEPS - 1):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            began = time.perf_counter()
            trained.save_pretrained(folder)
            saved = time.perf_counter()
            served.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict())
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            timings.append((size, saved - began, time.perf_counter() - saved))
    return [median(column) for column in zip(*timings, strict=True)]


def train(folder, settings):
    with closing(Trial(folder, {})) as trial:
        trial.cli("run", JOB, "run_dir=run", f"trainer.steps={STEPS}", "eval.every=0", *settings)
        trial.assert_completed(STEPS)
        assert not trial.events("weights_missed") and not trial.events("replica_broken")
    return trial.lines("metrics")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--sglang", metavar="PYTHON", help="serve with SGLang, not the torch engine"
    )
    parser.add_argument("--via", action="append", choices=WAYS, help="only this way")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True)
    settings = options.settings
    if options.sglang:
        settings += ["rollout.backend=sglang", f"rollout.python={options.sglang}"]

    size, saving, loading = plain(load_job(JOB, settings), options.folder)
    print("| way | bytes a step | of whole | trainer's stall | of plain | replica's pause | gap |")
    print("|---|---|---|---|---|---|---|")
    print(f"| plain | {size / 1e6:.0f} MB | | {saving + loading:.3f} s | | {loading:.3f} s | |")
    for way in options.via or WAYS:
        lines = train(options.folder.absolute() / way, [*settings, f"weights.via={way}"])
        # A line has the bytes and the pause of the version before, and version 0 is always whole.
        moved, stall, pause = (
            median(line[key] for line in lines[1:])
            for key in ("weights_bytes", "publish_s", "pause_s")
        )
        gap = max(line["logprob_gap"] for line in lines)
        print(
            f"| `{way}` | {moved / 1e6:.3g} MB | {moved / size:.1%} | {stall:.3f} s "
            f"| {stall / (saving + loading):.0%} | {pause:.3f} s | {gap:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
