import asyncio
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from hpc_rl.lm import family
from hpc_rl.lm.data.rows import EVAL_FILE, TRAIN_FILE, Row, encode_row, write_rows
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import DataSettings, EvalSettings, Job
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from tests.lm.engines.models import save_llama

USER_CODE = Path(__file__).parent.with_name("user_code.py")


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def inputs(tiny_llama, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for file, questions in {TRAIN_FILE: ["1+1?", "2+2?"], EVAL_FILE: ["3+3?"]}.items():
        rows = [Row(each, "4", {"level": 1}, tokenizer.encode(chat(each))) for each in questions]
        write_rows(folder / file, (encode_row(row, "") for row in rows))
    model = save_llama(tiny_llama, folder / "model", seed=0)
    return Inputs(folder=str(folder), train_items=2, eval_items=1, model=str(model))


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def start(run, inputs):
    actors = []

    def start(how=None, seed=0, **rollout):
        if how:
            rollout |= {"workflow": f"{USER_CODE}:by_name", "workflow_kwargs": {"how": how}}
        defaults = {
            "reward": f"{USER_CODE}:index_reward",
            "group_size": 3,
            "sampling": Sampling(max_new_tokens=4),
        }
        job = Job(
            name="test",
            run_dir=inputs.folder,
            seed=seed,
            data=DataSettings(train="unused"),
            rollout=RolloutSettings(**defaults | rollout),
            eval=EvalSettings(samples=2, sampling=Sampling(max_new_tokens=1)),
        )
        actors.append(family.build_actor(job, inputs))
        run(actors[-1].start())
        run(actors[-1].load(Path(inputs.model), 3))
        return actors[-1]

    yield start
    for actor in actors:
        run(actor.close())
