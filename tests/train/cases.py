"""What each rank does for test_learner.py. Starting ranks is slow, so one start runs every case.

Usage: python -m tests.train.cases 0|1|alone FOLDER MODEL
"""

import gc
import json
import sys
import threading
import time
from contextlib import closing
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from msgspec.structs import replace

from hpc_rl.lm.sample import encode_group
from hpc_rl.lm.training import logprobs
from hpc_rl.lm.training.objective import LanguageObjective
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings
from hpc_rl.stats import Count
from hpc_rl.train import checkpoint_files
from hpc_rl.train.backends.base import create_backend
from hpc_rl.train.learner import Learner
from hpc_rl.train.ranks import join_ranks
from hpc_rl.weights.disk.writer import Writer
from hpc_rl.weights.export import UNSHARDED
from tests.control.fragments import random_fragment, small_objective
from tests.lm.training.plain_grpo import TEMPERATURE, random_groups

STAGES = (0, 1, 2, 3)
PRECISIONS = ("float32", "bfloat16")
FAMILIES = ("lm", "lm-parts", "control")
KINDS = [(f, zero) for f, zero in product(FAMILIES, STAGES) if (f, zero) != ("control", 3)]
REPLAYS = [
    (family, zero, precision)
    for (family, zero), precision in product(KINDS, PRECISIONS)
    if precision == "float32" or family == "lm" or zero == 2
]
OFFLOADS = [(2, "optimizer"), (3, "all")]
SETTINGS = {
    "lm": {},
    "lm-parts": {
        "advantage": "gae",
        "critic_lr": 3e-3,
        "loss": "gspo",
        "kl_weight": 0.1,
        "entropy_weight": 0.01,
        "lora": LoraSettings(rank=2),
        "minibatches": 2,
        "warmup_steps": 4,
        "activation_checkpointing": True,
    },
    "control": {"passes": 2, "minibatches": 2},
}
LAYOUTS = {
    "one-row": {"micro_batch_tokens": 1000},
    "split-groups": {"micro_batch_tokens": 20},
    "padded": {"micro_batch_tokens": 60, "share_prompts": False},
}
CLIPPED_NORM = 0.01
# By stage, settings that a job may give, and round_robin_gradients, which a stored run may have.
TUNED = {
    0: {"prescale_gradients": True, "gradient_predivide_factor": 2.0},
    2: {
        "zero_optimization": {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
        | {"reduce_scatter": False, "overlap_comm": True, "contiguous_gradients": False}
        | {"round_robin_gradients": True, "use_multi_rank_bucket_allreduce": False}
    },
    3: {
        "zero_optimization": {"sub_group_size": 5000, "memory_efficient_linear": False}
        | {"leaf_module": {"name_suffixes": ["mlp"]}, "stage3_prefetch_bucket_size": 0}
        | {"stage3_param_persistence_threshold": 100, "stage3_model_persistence_threshold": 100}
        | {"stage3_max_live_parameters": 5000, "stage3_max_reuse_distance": 0}
        | {"stage3_module_granularity_threshold": 100, "stage3_allgather_sequential": True}
        | {"stage3_use_all_reduce_for_fetch_params": True}
    },
}
OWN_ADAM = {"adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-3}
HOLDINGS = [*((zero, "none") for zero in STAGES), *OFFLOADS]
# Otherwise ZeRO 3 would keep every parameter of so small a model whole.
SCATTER_ALL = {"zero_optimization": {"stage3_param_persistence_threshold": 1000}}


def objective_for(family, model, settings, sharding=UNSHARDED):
    torch.manual_seed(0)
    if family != "control":
        return LanguageObjective(
            model, settings, Sampling(temperature=TEMPERATURE), sharding=sharding
        )
    return small_objective(settings)


def batch_for(family, step, count=3):
    if family != "control":
        return [encode_group(group) for group in random_groups(count, seed=step, version=step)]
    return [random_fragment(task=step * count + number) for number in range(count)]


def saved_tensors(folder):
    return dict(checkpoint_files.read_tensors(folder))


class Cases:
    def __init__(self, ranks, folder, model):
        self.ranks, self.folder, self.model = ranks, folder, model
        self.results = {}

    def run_all(self):
        self.collectives()
        self.prefetching()
        for zero in STAGES:
            self.gradients(zero)
        for family, zero in KINDS:
            learner = self.learner(family, zero=zero, max_grad_norm=1e9)
            self.step_and_save(f"one-group-{family}-{zero}", learner, batch_for(family, 0, count=1))
        for zero, precision in product(STAGES, PRECISIONS):
            self.overflow(zero, precision)
        for replay in REPLAYS:
            self.replay(*replay)
        for zero, offload in OFFLOADS:
            self.replay("lm", zero, "float32", offload=offload)
        for zero, offload in HOLDINGS:
            self.save_to_a_slow_disk(zero, offload)
            learner = self.learner("lm", zero=zero, offload=offload, max_grad_norm=1e9, **OWN_ADAM)
            for step in range(2):
                self.step_and_save(f"adam-{zero}-{offload}-{step}", learner, batch_for("lm", step))

    def close(self):
        (self.folder / f"results-{self.ranks.rank}.json").write_text(json.dumps(self.results))
        self.ranks.close()

    def learner(self, family, **settings):
        settings = TrainerSettings(
            **{
                "precision": "float32",
                "lr": 1e-3,
                # One rank at stage 0 so does without DeepSpeed, and the tests compare the two.
                "deepspeed": SCATTER_ALL if settings.get("zero") == 3 else {},
                **SETTINGS[family],
                **settings,
            }
        )
        backend = create_backend(settings, self.ranks)
        objective = objective_for(family, self.model, settings, backend.sharding)
        return Learner(objective, backend, settings, seed=7)

    def update(self, learner, groups):
        ranks = learner.mesh.data
        return learner.update(groups[ranks.rank :: ranks.size])

    def step_and_save(self, name, learner, groups):
        figures = self.update(learner, groups)
        written = learner.save(self.folder / name).result()
        self.ranks.barrier()
        self.results[name] = {"figures": figures, "written": [file.name for file in written]}

    def publish(self, name, learner):
        writer = Writer(learner.objective.export(), 100_000, self.ranks.rank, self.ranks.size)
        writer.copy(as_delta=False)
        (published := self.folder / f"weights-{name}").mkdir(exist_ok=True)
        writer.write(published)
        if probe := learner.objective.probe():
            self.results[f"probe-{name}"] = probe.logprobs

    def save_to_a_slow_disk(self, zero, offload):
        """The disk takes nothing until the next step has made all of its passes."""
        learner = self.learner("lm", zero=zero, offload=offload, micro_batch_tokens=1000)
        self.update(learner, batch_for("lm", 0))
        learner.save(self.folder / f"quick-{zero}-{offload}").result()
        computed = threading.Event()
        learner.objective.register_forward_hook(
            lambda *_: threading.Timer(0.2, computed.set).start()
        )

        def slow_folder(folder):
            assert computed.wait(120)
            folder.mkdir(exist_ok=True)

        with patch.object(checkpoint_files, "make_folder", slow_folder):
            written = learner.save(self.folder / f"slow-{zero}-{offload}")
            self.update(learner, batch_for("lm", 1))
            written.result()

    def gradients(self, zero):
        for name, layout in LAYOUTS.items():
            learner = self.learner("lm", zero=zero, max_grad_norm=1e9, **layout)
            self.step_and_save(f"gradient-{zero}-{name}", learner, batch_for("lm", 0))
        if zero in TUNED:
            learner = self.learner("lm", zero=zero, max_grad_norm=1e9, deepspeed=TUNED[zero])
            self.step_and_save(f"tuned-{zero}", learner, batch_for("lm", 0))
        # As after a resume, so the optimizer has begun with other settings.
        learner = self.learner("lm", zero=zero, max_grad_norm=1e9, adam_beta1=0.5)
        changed = replace(learner._settings, max_grad_norm=CLIPPED_NORM, adam_beta1=0.9)
        learner._backend.use_settings(changed)
        self.step_and_save(f"clipped-{zero}", learner, batch_for("lm", 0))

    def replay(self, family, zero, precision, **more):
        name = "-".join([family, str(zero), precision, *more.values()])
        settings = {"zero": zero, "precision": precision, "micro_batch_tokens": 40, **more}
        learner = self.learner(family, **settings)
        self.step_and_save(f"first-{name}", learner, batch_for(family, 0))
        self.step_and_save(f"second-{name}", learner, batch_for(family, 1))
        self.publish(name, learner)
        revived = self.learner(family, **settings)
        revived.load(self.folder / f"first-{name}")
        self.step_and_save(f"replayed-{name}", revived, batch_for(family, 1))

    def take_over(self, earlier):
        """From other ranks, and from another stage."""
        for family, zero in KINDS:
            learner = self.learner(family, zero=(zero + 1) % (3 if family == "control" else 4))
            learner.load(earlier / f"first-{family}-{zero}-float32")
            self.step_and_save(f"taken-over-{family}-{zero}", learner, batch_for(family, 1))

    def overflow(self, zero, precision):
        name = f"overflow-{zero}-{precision}"
        learner = self.learner("lm", zero=zero, precision=precision, micro_batch_tokens=40)
        factor = torch.inf if self.ranks.rank == self.ranks.size - 1 else 1
        norm = learner.objective.network.model.norm
        hook = norm.register_forward_hook(lambda _, inputs, output: output * factor)
        learner.save(self.folder / f"before-{name}")
        self.update(learner, batch_for("lm", 0))
        self.results[name] = learner.skip_reason
        learner.save(self.folder / f"after-{name}").result()
        hook.remove()
        learner.step = 0
        self.step_and_save(f"next-{name}", learner, batch_for("lm", 0))

    def prefetching(self):
        """Whether ZeRO 3 knew what to gather ahead, in each pass of a third step and its probe."""
        learner, known = self.learner("lm", zero=3, micro_batch_tokens=40), []
        coordinator = learner._backend._engine.optimizer.parameter_offload.get_param_coordinator()
        norm = learner.objective.network.model.norm
        norm.register_forward_hook(lambda *_: known.append(coordinator.is_complete_trace()))
        for step in range(3):
            known.clear()
            self.update(learner, batch_for("lm", step))
            learner.objective.probe()
        self.results["prefetching"] = known
        # What the probe has gathered ahead must not outlive a load.
        self.step_and_save("before-load", learner, batch_for("lm", 3))
        self.results["probes"] = [learner.objective.probe().logprobs]
        self.update(learner, batch_for("lm", 4))
        learner.objective.probe()
        learner.load(self.folder / "before-load")
        self.results["probes"].append(learner.objective.probe().logprobs)

    def collectives(self):
        ranks = self.ranks
        self.results["collectives"] = {
            "sum": ranks.sum([1, ranks.rank + 0.5]),
            "max": ranks.max([ranks.rank, -ranks.rank]),
            "gather": ranks.gather("x" * 300 * ranks.rank, str),
            "merge": ranks.merge({"n": Count(3 + 2 * ranks.rank)})["n"].total,
        }


def join(rank, size, folder, model):
    """A launch's folder is also where its ranks meet."""
    folder.mkdir(exist_ok=True)
    store = dist.FileStore(str(folder / "store"), size)
    ranks = join_ranks(rank, size, rank, store, timeout=300)
    create_backend(TrainerSettings(zero=1), ranks)
    # DeepSpeed collects garbage several times for each learner, which is slow after these imports.
    gc.freeze()
    return Cases(ranks, folder, model)


def main(role, root, model):
    """Two ranks and one alone, side by side. Each then goes on from the other's checkpoints."""
    checkpoint_files.CHUNK, checkpoint_files.SHARD_BYTES = 1000, 100_000
    # So that ranks differ in how many chunks of logits they make.
    logprobs.LOGITS_AT_ONCE["cpu"] = 2000
    rank, size = (0, 1) if role == "alone" else (int(role), 2)
    with closing(join(rank, size, root / str(size), model)) as cases:
        cases.run_all()
        (cases.folder / "trained").touch()
        other = root / str(3 - size)
        while not (other / "trained").exists():
            time.sleep(0.2)
        cases.take_over(other)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
