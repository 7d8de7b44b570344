"""What a kill of the trainer costs a job on the local executor, and what the journal costs.

The trainer gets SIGKILL just after step 8, and the last checkpoint is of step 5.

Usage: python -m benchmarks.recovery FOLDER [JOB]
"""

import argparse
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from tests.conftest import CHECKOUT
from tests.runs.trial import Trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("job", type=Path, nargs="?", default=CHECKOUT / "jobs/arithmetic.yaml")
    options = parser.parse_args()
    settings = ["run_dir=run", "cluster.executor=local", "callbacks=[mine.py:Pace]"]
    settings += ["trainer.steps=16", "checkpoint.every=5"]

    with closing(Trial(options.folder.absolute(), {})) as trial:
        trial.pace("hold-8")
        trial.cli("submit", options.job.absolute(), *settings)
        trial.until_step(8)
        # Or the replay's publication would be the first, and leave no event.
        trial.until(lambda: any(each["version"] == 8 for each in trial.status()["replicas"]))
        trial.kill("trainer")
        killed = time.time()
        trial.pace(None)
        trial.cli("wait", "run")
        trial.assert_completed(16)

    lines = trial.lines("metrics")
    step = median(line["step_s"] for line in lines)
    moments = {
        "a new controller runs": trial.events("started")[1],
        "the checkpoint is loaded": trial.events("resumed")[0],
        "3 steps are replayed": trial.events("republished")[0],
        "the next new step ends": lines[8],
    }
    for what, line in moments.items():
        since = line["time"] - killed
        print(f"{what}: {since:.1f} s after the kill, or {since / step:.1f} steps of {step:.2f} s")
    journal, whole = (sum(line[key] for line in lines) for key in ("journal_s", "step_s"))
    print(f"the journal: {journal:.2f} s in {whole:.1f} s of steps, {journal / whole:.2%}")


if __name__ == "__main__":
    main()
