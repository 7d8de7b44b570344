"""The user's file of every trial. It and the test talk through files in the working directory."""

import asyncio
import copy
import json
import os
import signal
import subprocess
import sys
import time
from functools import partialmethod
from pathlib import Path

import hpc_rl


def note(name, value):
    with open(f"{name}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


class Pace:
    def on_step_end(self, step):
        while f"pace-hold-{step}" in os.listdir():
            time.sleep(0.02)
        if "pace-slow" in os.listdir():
            time.sleep(1)


# Rewards.


def counted(sample):
    note("rewarded", [sample.index, sample.prompt])
    return sample.index % 2


def raises(sample):
    return {}["the verifier is down"]


def unreliable(sample):
    """One prompt hangs in a child process and one gives NaN."""
    if sample.prompt == "Say 0.":
        subprocess.run(["sleep", "1000"])
    return float("nan") if sample.prompt == "Say 1." else counted(sample)


# Workflows.


async def hangs_in_a_child(engine, sample):
    if sample.prompt == "Say 2.":
        child = await asyncio.create_subprocess_exec("sleep", "1001")
        await child.wait()
    return await engine.generate(sample)


@hpc_rl.repeatable
async def held_between_turns(engine, sample):
    await engine.generate(sample)
    note("first_turns", [sample.index, sample.response_tokens])
    while "hold-rollouts" in os.listdir():
        await asyncio.sleep(0.05)
    return await engine.generate(sample)


# Environments. Those that reach into hpc-rl cause faults that no setting can.


def cartpole(crash_at=None):
    import gymnasium

    class Crashing(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == crash_at and "mended" not in os.listdir():
                raise KeyError("the simulator fell over")
            return super().step(action)

    return Crashing(gymnasium.make("CartPole-v1"))


def uneven(slow_task, staleness):
    """One task lasts as long as the bound lets training go on, and replica 1 is slow to load."""
    from hpc_rl.control.rollout.actor import ControlActor

    if not hasattr(ControlActor, "patched"):
        run, load, ControlActor.patched = ControlActor.run, ControlActor.load, True

        async def slow_run(self, task):
            group = await run(self, task)
            await asyncio.sleep(0.3)
            if task.id == slow_task:
                while Path("run/metrics.jsonl").read_text().count("\n") < group.version + staleness:
                    await asyncio.sleep(0.05)
                # Long enough for a trainer that didn't wait to pass the bound.
                await asyncio.sleep(1)
            if task.eval_step is None:
                note("made", {"task": task.id, "replica": int(sys.argv[-1])})
            return group

        async def slow_load(self, folder, version):
            await asyncio.sleep(0.15 * int(sys.argv[-1]))
            await load(self, folder, version)

        ControlActor.run, ControlActor.load = slow_run, slow_load
    return cartpole()


def faulty_update(fault):
    """Replica 1 has one fault, in the first update after version 2."""
    from hpc_rl.control.rollout.actor import ControlActor

    if not hasattr(ControlActor, "patched"):
        load, ControlActor.patched = ControlActor.load, True

        async def faulty_load(self, folder, version):
            if sys.argv[-1] == "1" and version > 2 and "struck" not in os.listdir():
                Path("struck").touch()
                os.kill(os.getpid(), {"dies": signal.SIGKILL, "hangs": signal.SIGSTOP}[fault])
            await load(self, folder, version)

        ControlActor.load = faulty_load
    return cartpole()


# Callbacks.


class Bug:
    """Every try at step 4 raises inside the trainer."""

    def on_algorithm_init(self, trainer):
        update = trainer.learner.update

        def buggy(groups):
            if trainer.learner.step == 3:
                raise ZeroDivisionError("a bug in step 4")
            return update(groups)

        trainer.learner.update = buggy


class OutOfMemory:
    """Step 2 has room only under ZeRO 3."""

    def on_algorithm_init(self, trainer):
        import torch

        learner, update = trainer.learner, trainer.learner.update
        note("settings", [learner._settings.zero, learner._settings.activation_checkpointing])

        def crowded(groups):
            if learner.step == 1 and learner._settings.zero < 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return update(groups)

        learner.update = crowded


class KilledWhileSaving:
    """The first incarnation dies with the checkpoint of step 4 written but not committed."""

    def on_algorithm_init(self, trainer):
        save = trainer.learner.save

        def fatal(folder):
            files = save(folder)
            files.result()
            if trainer.learner.step == 4 and "struck" not in os.listdir():
                Path("struck").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return files

        trainer.learner.save = fatal


class SlowDisk:
    """In the first incarnation, the checkpoint of step 4 never reaches the disk."""

    def on_algorithm_init(self, step):
        from hpc_rl.train import checkpointer

        write_rank_manifest = checkpointer.write_rank_manifest

        def stuck(folder, *rest):
            while not step and "00000004" in folder.name:
                time.sleep(1)
            write_rank_manifest(folder, *rest)

        checkpointer.write_rank_manifest = stuck


class Withhold:
    """Publish the weights of step 1 under every later version's number, probe and all."""

    def on_step_end(self, trainer, step):
        if step != 1:
            return
        network, publish = trainer.learner.objective.network, trainer._publisher.publish
        withheld = copy.deepcopy(network.state_dict())

        def publish_withheld(**options):
            trained = copy.deepcopy(network.state_dict())
            network.load_state_dict(withheld)
            publish(**options)
            network.load_state_dict(trained)

        trainer._publisher.publish = publish_withheld


class Flip:
    """A byte of version 2 changes on the disk, before any replica is told of it."""

    def on_algorithm_init(self, trainer):
        from hpc_rl.weights.disk.writer import Writer

        write = Writer.write

        def write_and_flip(writer, folder):
            sent = write(writer, folder)
            if trainer.learner.step == 2 and not Path("flipped").exists():
                Path("flipped").touch()
                with next(folder.glob("*.safetensors*")).open("r+b") as file:
                    byte = os.pread(file.fileno(), 1, at := file.seek(-3, os.SEEK_END))
                    os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
            return sent

        Writer.write = write_and_flip


class HoldBroadcast:
    """The first broadcast to two replicas stops after one bucket, while `halfway` is there."""

    def on_algorithm_init(self, trainer):
        from hpc_rl.weights.broadcast.process_group import BroadcastGroup

        broadcast, held = BroadcastGroup.broadcast, []

        def broadcast_and_wait(group, payload):
            broadcast(group, payload)
            if group.group_spec.size == 3 and not held:
                held.append(Path("halfway").touch())
                while Path("halfway").exists():
                    time.sleep(0.02)

        BroadcastGroup.broadcast = broadcast_and_wait


def varied(sample):
    return sum(sample.response_tokens) % 7 / 7 + 2 * Path("enough").exists()


class Diary:
    def write(self, hook, step, metrics, **kwargs):
        if hook == "on_step_end":
            metrics.add("steps seen")
        note("hooks", [hook, step, metrics.get("steps seen", "never")])

    on_algorithm_init = partialmethod(write, "on_algorithm_init")
    on_checkpoint_loaded = partialmethod(write, "on_checkpoint_loaded")
    on_step_end = partialmethod(write, "on_step_end")
    on_checkpoint = partialmethod(write, "on_checkpoint")
    on_evaluation = partialmethod(write, "on_evaluation")
    on_preemption = partialmethod(write, "on_preemption")
    on_run_end = partialmethod(write, "on_run_end")


def on_step_end():
    raise LookupError("the dashboard is down")


# To be called on replicas.


def version_held(actor):
    return actor._served[1]


def raises_on_one(actor, index):
    return 1 / (int(sys.argv[-1]) - index)


# For evaluations.


def by_set(sample):
    """In "hard", one rollout in four is right. Anywhere else, all are."""
    note("rewarded", [sample.index, sample.prompt])
    return float(sample.metadata["dataset"] != "hard" or sample.index % 4 == 0)


async def placed(engine, sample):
    note("placed", [engine.is_eval, int(sys.argv[-1])])
    await engine.generate(sample)
    if engine.is_eval:
        note("versions", sorted(set(sample.versions)))
    else:
        engine.record("depth", 3)
    return sample


def on_replicas_recreated(indices, is_evaluation):
    note("recreated", [indices, is_evaluation])


# Hooks that could never run.


async def on_preemption():
    pass


def on_run_end(figures):
    pass


# A run whose time goes into sleeping, as if each process had a GPU of its own.


def sleepy(seconds):
    import gymnasium

    class Sleepy(gymnasium.Wrapper):
        def step(self, action):
            time.sleep(seconds)
            return super().step(action)

    return Sleepy(cartpole())


class SharedWork:
    """The ranks share the seconds of work that the file `work` gives for a step."""

    def on_step_end(self):
        time.sleep(float(Path("work").read_text()) / int(os.environ["SLURM_NTASKS"]))
