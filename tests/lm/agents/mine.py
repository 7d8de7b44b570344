"""A user's tools, rewards and filters."""

from typing import Literal


def add(a: int, b: int = 0) -> int:
    """The sum."""
    return a + b


def echo(text: str, times: int = 1) -> str:
    """Say it several times."""
    return " ".join([text] * times)


async def look_up(city: Literal["Oslo", "Rome"]):
    return {"Oslo": {"degrees": 3}}[city]


def takes_anything(*words):
    return words


def length(sample):
    return len(sample.response)


def in_parts(sample, **extra):
    return {"right": 1, "short": -0.25, **extra}


def forgets_to_return(samples):
    pass


async def has_an_even_rollout(samples):
    return any(sample.rollout_id % 2 == 0 for sample in samples)


def calling(*arguments, body):
    """A workflow or an agent that the test supplies."""
    return body(*arguments)
