"""docs/job-file.md lists every key of a job correctly. It is checked against the job's schema."""

import re

from msgspec import inspect

from hpc_rl.spec.checks.job import FOREIGN_KEYS
from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import override
from tests.conftest import CHECKOUT

PAGE = (CHECKOUT / "docs/job-file.md").read_text()
TABLES = "".join(re.findall(r"^\| key \| default .*\n((?:\|.*\n)+)", PAGE, re.MULTILINE))
ROWS = re.findall(r"^\| `(.+?)` \|(.*?)\| (?:\*\*([LC])\*\*)?", TABLES, re.MULTILINE)


def leaves(shape, key=""):
    """The dotted keys under a type of the schema."""
    match shape:
        case inspect.StructType(fields=fields):
            return [leaf for f in fields for leaf in leaves(f.type, f"{key}.{f.name}")]
        case inspect.UnionType(types=(inspect.StructType() as section, *_)):
            return leaves(section, key)
        case inspect.DictType(value_type=inspect.StructType() as section):
            return leaves(section, f"{key}.NAME")
    return [key[1:]]


def test_reference_lists_exactly_the_keys_of_a_job():
    assert sorted(key for key, _, _ in ROWS) == sorted(leaves(inspect.type_info(Job)))


def test_reference_marks_each_key_that_one_family_refuses():
    for mark, other_family in (("L", "control"), ("C", "lm")):
        refused = tuple(f"{key}." for key in FOREIGN_KEYS[other_family])
        for key, _, marked in ROWS:
            assert (marked == mark) == f"{key}.".startswith(refused), key


def test_reference_gives_the_true_defaults(read):
    language, control = read(), read(base="env: {id: CartPole-v1}\ntrainer: {steps: 1}")
    for key, defaults, mark in ROWS:
        values = re.findall(r"`(.+?)`", defaults)
        for job, position, foreign in ((language, 0, "C"), (control, -1, "L")):
            if values and mark != foreign:
                setting = f"{key.replace('NAME', 'default')}={values[position]}"
                assert override(job, [setting]) == job, setting
