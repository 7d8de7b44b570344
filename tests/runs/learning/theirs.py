"""The user's file of these trials."""

import os

SCALE = 1


def by_label(sample):
    """The label says what a prompt earns."""
    if sample.label == "broken":
        raise KeyError("no such test")
    right = {"never": 0, "always": 1, "sometimes": sample.index % 2}[sample.label]
    return {"reward": right, "length": sample.response_length}


def varied(sample):
    return sum(sample.response_tokens) % 7 / 7


def raised(sample):
    return 10 + varied(sample)


def reinforce(actions, settings):
    return -SCALE * actions.advantages * actions.logprobs, {}


def surer(actions, settings):
    """It makes the model ever surer of whatever it has said."""
    return -actions.logprobs, {}


class Save:
    """The first run's state at step 3, which has no checkpoint."""

    def on_step_end(self, trainer, step):
        if step == 3 and not os.path.exists("at-3"):
            trainer.save("at-3")
