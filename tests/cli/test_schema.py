"""The schema for editors, and the shell's completion of keys."""

import os
import re
import subprocess

import jsonschema
import yaml

from hpc_rl.spec.load import load_job
from hpc_rl.spec.overrides import dump_job
from hpc_rl.spec.schema import job_schema
from tests.conftest import CHECKOUT
from tests.runs.trial import COMMAND

PROFILES = sorted(CHECKOUT.glob("templates/sites/*.yaml"))


def test_the_schema_takes_what_is_shipped_and_flags_mistakes(file):
    jsonschema.Draft7Validator.check_schema(job_schema())
    validator = jsonschema.Draft7Validator(job_schema())
    shipped = [path.read_text() for path in (*PROFILES, *CHECKOUT.glob("jobs/*.yaml"))]
    for text in (*shipped, dump_job(load_job(file))):
        # Editors read YAML 1.2, where 1e-6 is a number.
        validator.validate(yaml.safe_load(re.sub(r"(?<= \d)e(?=-\d)", ".0e", text)))
    for mistake in ("trainer: {step: 3}", "cluster: {layout: ring}", "rollout: {group_size: 0}"):
        assert not validator.is_valid(yaml.safe_load(mistake))


def test_the_shell_completes_keys():
    asking = {"_HPC_RL_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    asking["COMP_WORDS"] = "hpc-rl submit job.yaml trainer.lr_"
    offered = subprocess.check_output([COMMAND], env=os.environ | asking, text=True)
    assert offered.split() == ["trainer.lr_schedule=", "trainer.lr_floor="]
