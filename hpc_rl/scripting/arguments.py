"""A script's arguments, checked and made into what a replica can be sent."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import storable
from hpc_rl.lm.data.ingest import row_of
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.rollout.actor import ScriptRequest, group_settings_for
from hpc_rl.lm.rollout.workflow_engine import GroupSettings
from hpc_rl.lm.rollout.workflows import resolve_filter, resolve_workflow
from hpc_rl.spec.checks.job import checked_untrained_job
from hpc_rl.spec.job import Job
from hpc_rl.spec.load import JobSource, job_layers
from hpc_rl.spec.parsing import scalars

# A task travels in one frame, and a replica that reconnects lists those that it runs in another.
MAX_REQUEST_BYTES = 2**20

JobLike = Job | JobSource


def job_of(given: JobLike, overrides: Sequence[str] = ()) -> Job:
    if isinstance(given, Job):
        if not given.data:
            raise BadInput("A RolloutController needs a language job, with a model.")
        return given
    return checked_untrained_job(job_layers(given, overrides))


def group_settings(
    job: Job,
    workflow: str | None = None,
    workflow_kwargs: Mapping[str, Any] | None = None,
    should_accept_fn: str | None = None,
    is_eval: bool = False,
    group_size: int | None = None,
) -> GroupSettings:
    """What is left out is as in the job, but None is no filter."""
    settings = group_settings_for(job, is_eval)._replace(filter=None, needs_reward=False)
    if workflow is not None:
        settings = settings._replace(workflow=_importable("workflow", workflow), workflow_kwargs={})
    if workflow_kwargs is not None:
        settings = settings._replace(workflow_kwargs=dict(workflow_kwargs))
    if should_accept_fn is not None:
        settings = settings._replace(filter=_importable("should_accept_fn", should_accept_fn))
    if group_size is not None:
        if not isinstance(group_size, int) or group_size < 1:
            raise BadInput(f"group_size is {group_size!r}. Give a whole number above 0.")
        settings = settings._replace(group_size=group_size)
    return settings


def request_for(job: Job, item: object, settings: GroupSettings) -> bytes:
    """An item is a row's columns, or only its prompt: text or chat messages."""
    assert job.data
    if not isinstance(item, Row):
        columns = item if isinstance(item, Mapping) else {job.data.prompt_key: item}
        item = row_of(storable(dict(columns)), job.data)
    try:
        request = msgspec.msgpack.encode(ScriptRequest(item, settings.for_row(item, job.data)))
    except TypeError as error:
        raise BadInput(f"workflow_kwargs must be plain values: {error}.") from None
    if len(request) > MAX_REQUEST_BYTES:
        raise BadInput(f"A task may hold {MAX_REQUEST_BYTES:,} bytes. Pass a path to larger data.")
    return request


def _importable(argument: str, name: object) -> str:
    if not isinstance(name, str):
        raise BadInput(
            f"{argument} runs on the replicas, so it can't be a {type(name).__name__}. "
            'Pass an import string, such as "mine.py:name".'
        )
    return _imported(argument, name, Path.cwd())


@cache
def _imported(argument: str, name: str, folder: Path) -> str:
    try:
        name = scalars.import_string(name, folder)
    except ValueError as expected:
        raise BadInput(f'Can\'t import {argument} "{name}". Give {expected}.') from None
    (resolve_workflow if argument == "workflow" else resolve_filter)(name)
    return name
