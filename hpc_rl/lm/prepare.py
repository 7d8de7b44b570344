"""Fetching and checking all that a language job names, before anything is queued."""

import subprocess
import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.fs.checksums import checksum
from hpc_rl.host.isolated import call_isolated
from hpc_rl.lm.check.job_checks import check_chat, check_functions, check_model, context_length
from hpc_rl.lm.check.traffic import estimate_traffic
from hpc_rl.lm.data.columns import RowRequirements
from hpc_rl.lm.data.ingest import Ingester, RowCounts
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.data.rows import ROW_FILES, write_rows
from hpc_rl.lm.model.chat_template import Tools
from hpc_rl.lm.model.files import (
    TEMPLATE_FILE,
    count_parameters,
    custom_template,
    empty_network,
    fetch_model,
    model_file_stamps,
    read_without_weights,
)
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.document import read_small_text
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.data import Part

Show = Callable[[str], None]

_FIND_SGLANG = "import importlib.util as u; raise SystemExit(u.find_spec('sglang') is None)"


def prepare(job: Job, folder: Path, show: Show) -> Inputs:
    """Write the rows files into `folder`. The quick checks come first, and no reward is called."""
    assert job.model and job.data
    _check_sglang(job)
    needs, tools = call_isolated("importing the workflow and the reward", check_functions, job)
    model = fetch_model(job.model, job.trust_remote_code)
    parameters = count_parameters(model.folder)
    if job.trust_remote_code or (job.trainer.lora and job.trainer.lora.targets):
        call_isolated("building the model", _check_network, job, model.folder)
    folder.mkdir(parents=True, exist_ok=True)
    if job.data.chat_template:
        template = read_small_text(Path(job.data.chat_template), "a chat template")
        (folder / TEMPLATE_FILE).write_bytes(template.encode())
    sizes, notes = call_isolated(
        "reading the data", _write_rows, job, model.folder, folder, needs, tools
    )
    for note in notes:
        show(note)
    estimate, advice = estimate_traffic(job, parameters)
    if advice and sizes["train"]:
        show(f"{estimate} {advice}")
    checksums = {f"data.{part}": checksum(folder / file) for part, file in ROW_FILES.items()}
    return Inputs(
        folder=str(folder),
        train_items=sum(sizes["train"]),
        eval_items=sum(sizes["eval"]),
        train_sizes=sizes["train"],
        model=str(model.folder),
        model_files=model_file_stamps(model.folder, job.trust_remote_code),
        fingerprints={"model": model.fingerprint, **checksums},
    )


def try_out(job: Job, inputs: Inputs, show: Show) -> int:
    """Show each data set's first prompt, and its rewards. Returns the number of warnings."""
    assert inputs.model
    estimate, advice = estimate_traffic(job, count_parameters(Path(inputs.model)))
    if not advice:
        show(estimate)
    doing = "trying the workflow and the reward"
    lines, warnings, failure = call_isolated(doing, _try_job, job, inputs, interactive=True)
    for line in lines:
        show(line)
    if failure:
        raise BadInput(failure)
    return warnings


def _try_job(job: Job, inputs: Inputs) -> tuple[list[str], int, str | None]:
    from hpc_rl.lm.check.trial import try_job

    report = try_job(job, inputs)
    return report.lines, report.warnings, report.failure


def _check_sglang(job: Job) -> None:
    is_elsewhere = job.rollout.servers or job.cluster.container
    if parse_backend(job.rollout.backend).engine != "sglang" or is_elsewhere:
        return
    python = job.rollout.python or sys.executable
    try:
        probe = subprocess.run(
            [python, "-c", _FIND_SGLANG], stdin=subprocess.DEVNULL, capture_output=True, cwd="/"
        )
    except OSError as error:
        raise BadInput(f"rollout.python {python} can't be run: {error.strerror}.") from None
    if probe.returncode:
        raise BadInput(
            f"rollout.backend is {job.rollout.backend}, but {python} has no sglang. Set "
            "rollout.python to an interpreter that has it (`make install-gpu` makes one), or use "
            f"the torch engine.\n{probe.stderr.decode(errors='replace')}".rstrip()
        )


def _check_network(job: Job, model: Path) -> None:
    from hpc_rl.lm.training.lora import check_targets

    if job.trust_remote_code:
        # This also fills transformers' cache of modules, which ranks would race to write.
        try:
            empty_network(model, trust_remote_code=True)
        except Exception as error:  # The model's own code may raise anything.
            raise BadInput(f"The code of the model in {model} can't build it: {error}") from None
    if job.trainer.lora and job.trainer.lora.targets:
        check_targets(job.trainer.lora, model, job.trust_remote_code)


def _write_rows(
    job: Job, model: Path, folder: Path, needs: RowRequirements, tools: Tools
) -> tuple[dict[Part, list[int]], list[str]]:
    """How many rows each data set came to, and what a person should be told."""
    assert job.data
    config, vocabulary = read_without_weights(model, job.trust_remote_code)
    vocabulary.use_template(custom_template(folder))
    check_model(job, config)
    check_chat(job, vocabulary, tools)
    context = context_length(job, config)
    sizes: dict[Part, list[int]] = {}
    tallies: dict[str, RowCounts] = {}
    for part, file in ROW_FILES.items():
        ingesters = {
            f"data.{part}.{name}".rstrip("."): Ingester(
                name, dataset, PromptRenderer(dataset.settings, vocabulary), needs, context
            )
            for name, dataset in job.data.sets(part).items()
        }
        write_rows(
            folder / file, chain.from_iterable(map(Ingester.packed_rows, ingesters.values()))
        )
        sizes[part] = [each.tally.kept for each in ingesters.values()]
        tallies |= {key: each.tally for key, each in ingesters.items()}
    notes = [_summary(key, tally) for key, tally in tallies.items()]
    longest = max((tally.longest for tally in tallies.values()), default=0)
    if context and longest + job.rollout.sampling.max_new_tokens > context:
        notes.append(
            f"The model's context of {context} tokens leaves the longest prompt less room than "
            "rollout.sampling.max_new_tokens. A response ends where the context does."
        )
    return sizes, notes


def _summary(key: str, tally: RowCounts) -> str:
    skipped = f", and {tally.skipped:,} skipped as too long" if tally.skipped else ""
    return f"{key}: {tally.kept:,} prompts of up to {tally.longest:,} tokens{skipped}."
