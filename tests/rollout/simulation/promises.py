"""The promises, checked from outside: on the wire, in the trainer and in the result files."""

import json
from collections import Counter

import msgspec

from hpc_rl.rollout.protocol import messages, wire
from hpc_rl.rundir.journal.records import RejectedTask
from hpc_rl.rundir.journal.segments import history
from tests.rollout.simulation.processes import Made

_decoder = msgspec.msgpack.Decoder(messages.FromReplica | messages.ToReplica)


class Witness:
    def __init__(self, run):
        self.batches = {}
        # The frames of the groups that a controller has told their replica to forget.
        self.acknowledged = {}
        # Made with weights that then failed their check.
        self.tainted = set()
        self._run = run
        self._state = run.state.read()
        self._groups = {}
        self._refused = set()

    def overhear(self, handed_in, is_current, frame):
        """`handed_in` is this connection's own: its last outcome for each task."""
        message, _, data = wire.parse_head(frame, _decoder)
        match message:
            case messages.TaskDone(task) if task.eval_step is None:
                handed_in[task] = frame, msgspec.json.decode(data, type=Made)
            case messages.TaskRejected(task) | messages.TaskFailed(task):
                handed_in.pop(task, None)
                self._refused.add(task)
            case messages.Ack(task) if task in handed_in:
                self.acknowledged[task], self._groups[task.id] = handed_in.pop(task)
            case messages.RunTask(task) if is_current:
                assert task not in self.acknowledged, f"{task} is made again"

    def see_batch(self, step, groups):
        job = self._state.job
        assert len(groups) == job.trainer.batch_size
        assert not self.tainted.intersection(groups)
        for group in groups:
            assert 0 <= step - 1 - group.version <= job.rollout.max_staleness
        assert self.batches.setdefault(step, groups) == groups, "a replay trains other groups"

    def check_completed(self):
        steps, items = self._state.steps, self._state.inputs.train_items
        assert list(self.batches) == list(range(1, steps + 1))
        assert [line["step"] for line in _lines(self._run.metrics)] == list(self.batches)
        assert (self._run.final / "weights").read_text().split()[0] == str(steps)
        every = self._state.job.checkpoint.export_every
        exported = [int(f.read_text().split()[0]) for f in self._run.exports.glob("*/weights")]
        assert set(exported) == set(range(every, steps + 1, every) if every else ())
        trained = [group for batch in self.batches.values() for group in batch]
        assert set(self._groups.values()) <= set(trained), "a group was discarded"

        rejections = [r for r in history(self._run.journal) if isinstance(r, RejectedTask)]
        rejected = [rejection.task for rejection in rejections]
        unscored = {
            r.task for r in rejections if r.task.eval_step is not None and "damaged" in r.reason
        }
        assert set(rejected) <= self._refused | unscored
        rows = [(group.task, group.item) for group in trained]
        rows += [(task.id, task.item) for task in rejected if task.eval_step is None]
        assert sorted(number for number, _ in rows) == list(range(len(rows)))
        assert len({(number // items, item) for number, item in rows}) == len(rows)
        self._check_evaluations(Counter(task.eval_step for task in rejected))

    def _check_evaluations(self, rejected):
        steps, every = self._state.steps, self._state.job.eval.every
        due = sorted({*range(0, steps, every), steps}) if every else []
        count = self._state.inputs.eval_items
        # The pretend engine gives 1 only where it held the evaluated version throughout.
        assert _lines(self._run.evaluations) == [
            {"step": step, "count": count, "failed": failed}
            | {"reward": (count - failed) / count if failed < count else None}
            | ({"failed_reward": 0} if 0 < failed < count else {})
            for step, failed in ((step, rejected[step]) for step in due)
        ]


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
