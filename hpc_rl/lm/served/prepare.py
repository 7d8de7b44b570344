"""Fetching and checking a job's served models, before anything is queued."""

from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.host.children import call_isolated
from hpc_rl.lm.check.job_checks import check_interpreter, check_model
from hpc_rl.lm.model.files import (
    count_parameters,
    fetch_model,
    model_file_stamps,
    read_without_weights,
)
from hpc_rl.lm.model.shape import is_classifier
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.served import in_served_terms, served_job


def prepare_served(job: Job, name: str, policy: Path) -> Inputs:
    served = served_job(job, name)
    assert served.model
    try:
        check_interpreter(served)
        folder = fetch_model(served.model, job.trust_remote_code).folder
        count_parameters(folder)
        student = policy if job.trainer.teacher == name else None
        call_isolated("reading the model", _check, served, folder, student)
    except BadInput as error:
        raise BadInput(in_served_terms(str(error), name)) from None
    stamps = model_file_stamps(folder, job.trust_remote_code)
    return Inputs(folder="", model=str(folder), model_files=stamps)


def _check(served: Job, folder: Path, student: Path | None) -> None:
    config, vocabulary = read_without_weights(folder, served.trust_remote_code)
    check_model(served, config)
    if not student:
        return
    if is_classifier(config):
        raise BadInput("A reward model can't be trainer.teacher. Name a language model.")
    theirs = vocabulary.tokenizer.get_vocab()
    ours = read_without_weights(student, served.trust_remote_code)[1].tokenizer.get_vocab()
    if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
        token = min(differing, key=ours.__getitem__)
        raise BadInput(
            f"The teacher scores the student's token ids, but {len(differing):,} of those mean "
            f"something else to it: {token!r} is {ours[token]} for the student, and "
            f"{theirs.get(token, 'unknown')} for the teacher. Use a teacher with the same "
            "tokenizer, or train on its texts with trainer.algorithm: sft."
        )
