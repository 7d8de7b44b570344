import asyncio
from pathlib import Path

import pytest

from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.generation import Chunk, Token
from hpc_rl.lm.rollout.actor import LanguageActor
from hpc_rl.lm.rollout.workflow_engine import GroupSettings
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import DataSettings, Job
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from tests.lm.engines.models import TOKENIZER_EOS, save_llama

MINE = Path(__file__).with_name("mine.py")


class Bench:
    """A replica's actor on the torch engine, and one task for it."""

    def __init__(self, run, model, rollout):
        self.run, self.rollout = run, rollout
        job = Job(name="test", run_dir="unused", data=DataSettings(train="unused"), rollout=rollout)
        self.actor = LanguageActor(job, Inputs(folder=str(model), train_items=0, model=str(model)))

    def script(self, *replies):
        """The model says these in turn, each followed by its stop token, whatever it is asked."""
        replies, encode = iter(replies), self.actor.engine.model.vocabulary.tokenizer.encode

        async def recite(generation):
            ids = [*encode(next(replies)), TOKENIZER_EOS][: generation.sampling.max_new_tokens]
            stop = self.actor.engine._stop_finder(generation)
            count = next((n for n, token in enumerate(ids, 1) if stop.add(token)), len(ids))
            yield Chunk([Token(token, -1.0, 0) for token in ids[:count]], at_stop_string=stop.found)

        self.actor.engine._sample_chunks = recite
        return self

    def samples(self, is_eval=False, **keywords):
        rollout = self.rollout
        settings = GroupSettings(
            rollout.workflow,
            keywords,
            rollout.group_size,
            rollout.sampling,
            is_eval,
            rollout.filter,
        )
        making = self.actor.runner.run(Task(id=5, item=1), Row("2+3?", "5", {}, []), settings)
        return [sample for siblings in self.run(making) for sample in siblings]

    def within(self, body, is_eval=False):
        """Run `body` as the workflow or the agent. It needs no import string."""
        return self.samples(is_eval, body=body)

    def texts(self, sample):
        """All that the model saw, and the part of it that is trained."""
        decode = self.actor.engine.model.vocabulary.tokenizer.decode
        pairs = zip(sample.response_tokens, sample.loss_mask, strict=True)
        return decode(sample.tokens), decode([token for token, trained in pairs if trained])


@pytest.fixture(scope="package")
def model(tiny_llama, tmp_path_factory):
    """It never stops by itself."""
    return save_llama(tiny_llama, tmp_path_factory.mktemp("model"), seed=0)


@pytest.fixture
def bench(model):
    benches = []

    def start(folder=model, max_new_tokens=200, top_p=1.0, **settings):
        defaults = {
            "workflow": f"{MINE}:calling",
            "reward": f"{MINE}:length",
            "group_size": 1,
            "sampling": Sampling(max_new_tokens=max_new_tokens, top_p=top_p),
        }
        benches.append(Bench(runner.run, folder, RolloutSettings(**defaults | settings)))
        runner.run(benches[-1].actor.start())
        return benches[-1]

    with asyncio.Runner() as runner:
        yield start
        for each in benches:
            runner.run(each.actor.close())
