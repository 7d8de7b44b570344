"""Finding the keys that would do nothing in a job, and refusing those that the user has set."""

from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name

from hpc_rl.errors import BadInput
from hpc_rl.spec.defaults import family_defaults
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.document import COMMAND_LINE, MAPPING
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.parsing.sbatch import names_gpus
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.trainer import LOSSES, TrainerSettings

# An import string, because `spec` lies below `train`.
_BACKEND_KEYS = "hpc_rl.train.backends.deepspeed.keys:unused_keys"

# A dotted key, and the rest of the sentence that begins with it, which ends with the fix.
Unused = Iterator[tuple[str, str]]

# Writing out a default is harmless, except for these: it would promise what does not happen.
_MISLEADING_DEFAULTS = (
    *("trainer.scale_advantages", "trainer.skip_flat_groups"),
    *("rollout.max_sequences", "rollout.max_staleness"),
)

# A run's own job.yaml, which spells out every default, is recognised by having all of these.
_FULL_DUMP_KEYS = ("name", "run_dir", "seed", "callbacks", "wandb", "cluster.drop_options")


def refuse_unused(job: Job, layer: Layer, unused_in: Callable[[Job], dict[str, str]]) -> None:
    """Refuse an unused override or key of the file, but not a site's, a preset's or a stored run's.

    A key of the file may be switched off from outside it, as `server_args` is by the override
    `rollout.backend=torch`. So it is refused only if the file by itself has no use for it either.
    """
    unused = {key: why for key, why in unused_in(job).items() if key in layer.places}
    for key, why in unused.items():
        # Its options have no places of their own, so a site's can't be told from an override's.
        is_mixed = key == "rollout.sbatch" and job.cluster.site
        if layer.places[key] in (COMMAND_LINE, MAPPING) and not is_mixed:
            raise layer.invalid(key, why)
    if not (unused and "" in layer.places and Path(layer.places[""]).is_file()):
        return
    file = Layer.from_file(Path(layer.places[""]))
    run_dir = str(Path(file.get("cluster.runs") or "", job.name))
    beneath = Layer({"name": job.name, "run_dir": run_dir}) | family_defaults(job.family, file)
    try:
        unused_in_file = unused_in((beneath | file).to_job())
    except BadInput:
        # The file makes sense only with the overrides or the site profile.
        unused_in_file = unused
    for key, why in unused.items():
        if key in unused_in_file and _is_set(key, file, beneath):
            raise file.invalid(key, why)


def unused_keys(job: Job) -> dict[str, str]:
    """Each unused key with its reason, whoever set it. A key at its default does not count."""
    found = [*_of_optimizer(job.trainer), *_of_evaluation(job), *_of_placement(job)]
    if job.family == "control":
        found += _of_control(job)
    else:
        found += [*_of_advantages(job.trainer), *resolve_name(_BACKEND_KEYS)(job.trainer)]
        found += [*_of_publishing(job), *_of_supervised(job)]
    return _without_defaults(job, found) | unused_replica_keys(job)


def unused_replica_keys(job: Job) -> dict[str, str]:
    """The unused keys of a job that has no trainer."""
    return _without_defaults(job, [*_of_engine(job), *_of_cluster(job)])


def _without_defaults(job: Job, found: list[tuple[str, str]]) -> dict[str, str]:
    values, defaults = Layer.from_job(job), Layer.from_job(Job(name="", run_dir=""))
    return {
        key: reason
        for key, reason in found
        if key in _MISLEADING_DEFAULTS or values.get(key) != defaults.get(key)
    }


def _needs(needed: str) -> str:
    return f"does nothing without {needed}. Add that, or remove it."


def _of_optimizer(trainer: TrainerSettings) -> Unused:
    if trainer.lr_schedule == "constant":
        for name in ("decay_until", "lr_floor"):
            yield f"trainer.{name}", _needs("trainer.lr_schedule")
    if trainer.passes * trainer.minibatches == 1 and trainer.loss in LOSSES:
        reason = (
            "does nothing with one update a step, in which the policy ratio is always 1. "
            "Raise trainer.minibatches or trainer.passes, or remove it."
        )
        yield from ((f"trainer.{name}", reason) for name in ("clip", "clip_high"))


def _of_advantages(trainer: TrainerSettings) -> Unused:
    if trainer.advantage != "gae":
        for name in ("gamma", "gae_lambda", "value_weight", "critic_lr"):
            yield f"trainer.{name}", _needs("a critic, as with trainer.algorithm ppo")
    if not trainer.teacher:
        yield "trainer.teacher_weight", _needs("trainer.teacher")
    if trainer.advantage == "none":
        yield "trainer.overlong_buffer", "does nothing while no reward is in the loss. Remove it."
    if trainer.scale_advantages and trainer.advantage not in ("group", "gae"):
        reason = (
            f"does nothing with trainer.advantage {trainer.advantage}, whose advantages are used "
            "as they are. Remove it, or use trainer.advantage: group."
        )
        yield "trainer.scale_advantages", reason
    if trainer.skip_flat_groups and not trainer.skips_flat_groups:
        reason = (
            "does nothing with a critic, a teacher, kl_weight, entropy_weight or another loss, "
            "under which a flat group may have a gradient. Remove it."
        )
        yield "trainer.skip_flat_groups", reason


def _of_evaluation(job: Job) -> Unused:
    settings = job.eval
    if job.data and (job.data.eval or not job.has_seeds_as_tasks):
        yield "eval.episodes", "is only for an environment whose tasks are seeds. Remove it."
    if not job.is_evaluated:
        yield "checkpoint.keep_best", _needs("data.eval, on which the steps are compared")
    elif settings.every == 0:
        yield "checkpoint.keep_best", "does nothing while eval.every is 0. Remove one of them."
    if not settings.pass_at:
        yield "eval.pass_reward", _needs("eval.pass_at, as in [1]")
    own = settings.sampling
    if own and own.temperature == 0 and own.top_p not in (1, job.rollout.sampling.top_p):
        yield "eval.sampling.top_p", "does nothing at temperature 0, which is greedy. Remove it."


def _of_supervised(job: Job) -> Unused:
    if not job.trainer.is_supervised:
        return
    reason = "does nothing with trainer.algorithm sft, which trains on no rollouts. Remove it."
    names = ["group_size", "filter", "max_concurrent", "top_p_replay", "routing_replay"]
    yield from ((f"rollout.{name}", reason) for name in names)
    if job.trainer.loss == "cross_entropy":
        names = ["advantage", "clip", "clip_high", "importance_cap", "over_cap", "importance_floor"]
        unused = [*names[job.trainer.advantage == "none" :], "max_sequence_kl"]
        yield from ((f"trainer.{name}", reason) for name in unused)


def _of_publishing(job: Job) -> Unused:
    if job.trainer.lora:
        reason = "does nothing with trainer.lora, whose adapter is always sent by disk. Remove it."
        yield "weights.via", reason
    if job.weights.via != "broadcast":
        yield "weights.timeout", _needs("weights.via: broadcast")


def _of_control(job: Job) -> Unused:
    yield "cluster.gpu_memory", "is only for the estimates of a language job. Remove it."
    start, own = job.warm_start, {name for name, each in job.modules.items() if each.load_from}
    if start and own.issuperset(start.modules or job.modules):
        yield "warm_start", "does nothing, since each of its modules has a load_from. Remove one."


def _of_placement(job: Job) -> Unused:
    cluster = job.cluster
    if cluster.layout != "colocated":
        return
    colocated = "does nothing with cluster.layout colocated"
    inside = f"{colocated}, where the replicas run inside the trainer's job"
    if job.family == "lm" and job.rollout.max_staleness:
        reason = f"{colocated}, where the trainer and the engines take turns. Remove it."
        yield "rollout.max_staleness", reason
    # `hpc-rl submit` gives its flags to both roles.
    if job.rollout.sbatch.items() - job.trainer.sbatch.items():
        yield "rollout.sbatch", f"{inside}. Move its options to trainer.sbatch."
    yield "cluster.replicas_per_node", f"{inside}. Remove it."
    yield "cluster.container.rollout_image", f"{inside}. Use one image for both."


def _of_engine(job: Job) -> Unused:
    rollout = job.rollout
    if rollout.restarts == 0 and rollout.restart_delay:
        yield "rollout.restart_delay", "does nothing while rollout.restarts is 0. Remove it."
    engines = (parse_backend(each.backend).description for each in job.serve.values())
    for_served = ("rollout.python", "cluster.ports") if any(e.package for e in engines) else ()
    unused = parse_backend(rollout.backend).description.unused_keys(rollout)
    yield from ((key, why) for key, why in unused if key not in for_served)


def _of_cluster(job: Job) -> Unused:
    cluster = job.cluster
    if cluster.runs and Path(job.run_dir).parent != Path(cluster.runs):
        yield "cluster.runs", "does nothing in a job that has its own run_dir. Remove it."
    if cluster.spares and cluster.jobs_may_submit and not cluster.container:
        yield "cluster.spares", _needs("cluster.jobs_may_submit: false")
    if cluster.executor == "local":
        yield "cluster.container", "does nothing with cluster.executor local. Remove one of them."
    spans_nodes = job.rollout.sbatch.get("nodes") not in (None, False, "1")
    if spans_nodes:
        reason = "does nothing where a replica has several rollout.sbatch.nodes. Remove it."
        yield "cluster.replicas_per_node", reason
    if job.rollout.servers or (spans_nodes and cluster.executor != "local"):
        reason = (
            "does nothing with rollout.servers or a replica across nodes, which read the weights "
            "from the run directory. Remove it."
        )
        yield "weights.scratch", reason
    if not _asks_for_gpus_by_count(job):
        reason = (
            "does nothing unless GPUs are asked for with gpus-per-node, gpus or gpus-per-task. "
            "Use one of those sbatch options, or remove it."
        )
        yield "cluster.gpu_type", reason
        if cluster.gpu_option != "gres":
            yield "cluster.gpu_option", reason


def _asks_for_gpus_by_count(job: Job) -> bool:
    """A language job's replicas do so by default, unless their options ask for GPUs by gres."""
    sections = (job.cluster.sbatch, job.rollout.sbatch, job.trainer.sbatch)
    if any(each.keys() & {"gpus-per-node", "gpus", "gpus-per-task"} for each in sections):
        return True
    gres = (job.cluster.sbatch | job.rollout.sbatch).get("gres")
    return job.family == "lm" and job.cluster.layout != "colocated" and not names_gpus(gres)


def _is_set(key: str, file: Layer, beneath: Layer) -> bool:
    if key not in file.places:
        return False
    if not all(each in file.places for each in _FULL_DUMP_KEYS):
        return True
    return bool(file.get(key) != Layer.from_job(beneath.to_job()).get(key))
