"""A rank's batches from a real controller, with the benchmark's simulated replicas."""

from benchmarks.speed.simulated import METRICS, new_run, replicas, trainer_of
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal.records import Batched
from hpc_rl.rundir.journal.segments import history
from hpc_rl.train.batches import Batches
from hpc_rl.train.ranks import Ranks
from tests.rollout.controller.test_many_replicas import Varied, data_of


def test_the_next_batch_comes_during_this_step_and_is_not_sent_again(tmp_path, monkeypatch):
    run, trained, sent = new_run(tmp_path, "rollout.max_staleness=2"), [], []
    with trainer_of(run) as trainer, replicas(trainer, 3, Varied):
        client, get_batch = trainer._client, trainer._client.get_batch
        monkeypatch.setattr(client, "get_batch", lambda r: sent.append(get_batch(r)) or sent[-1])
        batches = Batches(client, Ranks(), prefetch=True)
        for step in range(1, 5):
            trained.append(batches.get(step, None))
            # The step lasts until then.
            batches._fetching.join()
            assert sum(isinstance(each, Batched) for each in history(run.journal)) == step
            trainer.step = step
            trainer._report(METRICS)

    assert [len(share.groups) for share in sent] == [4, 0, 0, 0]
    journalled = [each.tasks for each in history(run.journal) if isinstance(each, Batched)]
    assert trained == [[data_of(task.id) for task in tasks] for tasks in journalled]
    assert audit_run(run).ok
