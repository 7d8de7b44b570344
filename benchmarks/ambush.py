"""The chaos run's own code. Its callback holds the trainer in a phase, so that a kill lands there.

The chaos run makes the file `armed-PHASE`. The trainer renames it to `sprung` when it is in that
phase, and goes on when `sprung` has gone.
"""

import asyncio
import os
import random
import time
from pathlib import Path

import hpc_rl


@hpc_rl.repeatable
async def two_turns(engine, sample):
    """Some last long enough for their progress to be saved."""
    await engine.generate(sample)
    await asyncio.sleep(0.3 if sample.group_index % 12 else 4)
    return await engine.generate(sample)


def pause_in(phase):
    # By listing the folder, since NFS remembers the answer to a lookup.
    if f"armed-{phase}" not in os.listdir():
        return
    try:
        Path(f"armed-{phase}").rename("sprung")
    except FileNotFoundError:
        return
    while "sprung" in os.listdir():
        time.sleep(0.01)


class Ambush:
    def on_algorithm_init(self, trainer):
        from hpc_rl.weights.disk.writer import Writer

        learner = trainer.learner
        trained = trainer.run.metrics.read_text().count("\n")

        def wrap(owner, method, phase, applies=lambda step: True):
            work = getattr(owner, method)

            def wrapped(*arguments):
                here, early = applies(learner.step), random.Random(learner.step).random() < 0.5
                if here and early:
                    pause_in(phase)
                result = work(*arguments)
                if here and not early:
                    pause_in(phase)
                return result

            setattr(owner, method, wrapped)

        wrap(learner, "save", "checkpoint")
        wrap(Writer, "write", "publish")
        wrap(learner, "update", "replay", lambda step: step < trained)

    def on_step_end(self):
        time.sleep(0.1)
