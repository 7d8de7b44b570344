import json
import re

import pytest

from hpc_rl.cli.init import starter_names, write_starter
from hpc_rl.errors import BadInput
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.load import SHIPPED_JOBS, load_job


def test_arithmetic_is_the_default():
    assert starter_names()[0] == "arithmetic" and {"cartpole", "gsm8k"} < set(starter_names())


@pytest.mark.parametrize("name", starter_names())
def test_starter_loads_alone_and_with_the_example_site(name, tmp_path):
    file = write_starter(name, tmp_path / "new folder")
    if (first := file.with_suffix("") / "first.yaml").exists():
        # The folders that its run would leave.
        earlier = load_job(first)
        for module in earlier.modules:
            (RunDir(earlier.run_dir).final / module).mkdir(parents=True)
    assert load_job(file).name == name
    site = SHIPPED_JOBS.parent / "templates/sites/example.yaml"
    assert load_job(file, [f"cluster.site={site}"]).cluster.sbatch["account"] == "my-lab"


def test_arithmetic_holds_out_a_fifth_of_all_sums(tmp_path):
    data = load_job(write_starter("arithmetic", tmp_path)).data
    with open(data.train) as train, open(data.eval) as held_out:
        parts = [[json.loads(line) for line in file] for file in (train, held_out)]
    assert [len(part) for part in parts] == [80, 20]
    answers = {row["prompt"]: row["answer"] for part in parts for row in part}
    assert len(answers) == 100
    for prompt, answer in answers.items():
        assert sum(map(int, re.findall(r"\d", prompt))) == int(answer)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "arithmetic.yaml").write_text("mine")
    with pytest.raises(BadInput, match="already exists"):
        write_starter("arithmetic", tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_unknown_starter_gets_a_suggestion(tmp_path):
    with pytest.raises(BadInput, match="Did you mean gsm8k"):
        write_starter("gsm8", tmp_path)
