"""A run's real controller, with no socket and none of its watches running."""

from hpc_rl.cluster.job_env import Placement
from hpc_rl.cluster.reconcile import Reconciler
from hpc_rl.rollout.controller.training.incarnation import Incarnation
from hpc_rl.rundir.scores import EvaluationSize


def incarnation_of(run):
    state = run.state.read()
    size = EvaluationSize({"": state.inputs.eval_items})
    return Incarnation(run, state, Placement("", ""), Reconciler(run), size)
