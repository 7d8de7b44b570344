"""The keys for served models, teachers, supervised training, environments and the sandbox."""

import pytest

from hpc_rl.cluster.resources import options_for, replica_count

JUDGE = "serve.judge.model=org/judge"
GAME = "model: org/model\nrollout: {workflow: env, env: my.games:Game}\ntrainer:\n  steps: 3\n"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([JUDGE, "trainer.teacher=jugde"], 'names "jugde", which is not under serve. Did you mean'),
        (["trainer.algorithm=distill"], "distill needs trainer.teacher"),
        (["trainer.teacher_weight=2"], "does nothing without trainer.teacher"),
        (["serve.a b.model=org/judge"], "also names a job"),
        ([JUDGE, "serve.judge.backend=vllm"], 'serve.judge.backend "vllm" is not a backend'),
        ([JUDGE, "serve.judge.server_args.dtype=half"], "Set serve.judge.backend: sglang"),
        ([JUDGE, "serve.judge.sbatch.nodes=2"], "a served replica has one"),
        (["trainer.algorithm=sft", "rollout.group_size=2"], "trains on no rollouts"),
        (["trainer.algorithm=sft", "trainer.loss=gspo"], "needs rollouts"),
        (["trainer.loss=cross_entropy"], "is for trainer.algorithm: sft"),
        (["rollout.workflow=env"], "Workflow env needs rollout.env"),
        (["rollout.env=my.games:Game"], "Set rollout.workflow: env"),
        (["eval.episodes=5"], "tasks are seeds"),
        (["sandbox.memory=512"], "Give a unit"),
    ],
)
def test_a_wrong_key_is_refused(refusal, overrides, message):
    assert message in refusal("", *overrides)


def test_seeds_need_no_data_and_no_reward_but_cannot_be_counted_in_epochs(read, refusal):
    assert read("", "eval.every=5", base=GAME).is_evaluated
    assert "needs the rows of data.train" in refusal(
        "", "trainer.steps=null", "trainer.epochs=1", base=GAME
    )


def test_sft_has_a_replica_only_to_evaluate_and_then_needs_a_reward(read, refusal):
    sft = ["trainer.algorithm=sft", "rollout.reward=null"]
    assert replica_count(read("", *sft)) == 0
    assert replica_count(read("", sft[0], "data.eval=org/rows")) == 1
    assert "rollout.reward is missing" in refusal("", *sft, "data.eval=org/rows")


def test_a_served_model_goes_where_the_replicas_do_unless_it_names_a_partition(read):
    replicas = ["rollout.backend=sglang:d1t4", "rollout.sbatch={partition: a, qos: b, gpus: 4}"]
    judge = [JUDGE, "serve.judge.backend=sglang:d1t2", "cluster.sbatch.account=lab"]

    def options(*more):
        found = options_for(read("", *replicas, *judge, *more), "serve.judge")
        return [
            found.get(name) for name in ("account", "partition", "qos", "gpus", "gpus-per-node")
        ]

    assert options() == ["lab", "a", "b", None, "2"]
    assert options("serve.judge.sbatch.partition=old") == ["lab", "old", None, None, "2"]
    assert options("rollout.sbatch.gpus=a100:4") == ["lab", "a", "b", None, "a100:2"]
    assert options("serve.judge.sbatch.partition=old", "rollout.sbatch.account=b")[0] == "b"
