import shutil
from pathlib import Path

import pytest


def with_theirs(trial):
    shutil.copy(Path(__file__).with_name("theirs.py"), trial.folder)
    return trial


@pytest.fixture
def llama(llama):
    return lambda **changes: with_theirs(llama(**changes))


@pytest.fixture
def cartpole(cartpole):
    return lambda **changes: with_theirs(cartpole(**changes))
