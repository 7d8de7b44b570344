import pytest

from hpc_rl.algorithms.user_functions import check_functions
from hpc_rl.errors import BadInput
from hpc_rl.spec.sections.trainer import TrainerSettings

OWN = "tests.algorithms.user_functions"


def test_functions_with_our_signatures_pass():
    check_functions(TrainerSettings(loss=f"{OWN}:reinforce", advantage=f"{OWN}:best_wins"))


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("loss", "best_wins", r"trainer.loss .* Write def best_wins\(actions, settings\)"),
        ("advantage", "reinforce", r"trainer.advantage .* Write def reinforce\(samples\)"),
        ("loss", "awaited", "is not a plain function"),
        ("loss", "reinforc", "Did you mean reinforce"),
    ],
)
def test_a_function_that_could_not_be_called_is_refused(key, name, message):
    with pytest.raises(BadInput, match=message):
        check_functions(TrainerSettings(**{key: f"{OWN}:{name}"}))
