"""Filling a report's template. All text passes through `_shown`, and is then escaped."""

import time
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from hpc_rl.monitor import formatting
from hpc_rl.monitor.samples.turns import as_text, parts_of

_TEXT_CHARACTERS = 6000


def fill(name: str, **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # A template can use every function of `formatting` as a filter.
    environment.filters.update(vars(formatting), clock=_clock, cut=_cut)
    environment.filters.update(parts_of=parts_of, as_text=as_text)
    return environment.get_template(name).render(now=time.time(), **values)


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else formatting.printable(value)


def _cut(value: object, most: int = _TEXT_CHARACTERS) -> str:
    return formatting.shortened(value, most)


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
