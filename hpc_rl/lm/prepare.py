"""Fetching and checking all that a language job names, before anything is queued."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from msgspec import structs

from hpc_rl.errors import BadInput
from hpc_rl.fs.checksums import checksum
from hpc_rl.host.children import call_isolated
from hpc_rl.lm.check.job_checks import (
    check_chat,
    check_functions,
    check_interpreter,
    check_model,
    check_network,
    context_length,
)
from hpc_rl.lm.check.traffic import estimate_traffic
from hpc_rl.lm.data.columns import RowRequirements
from hpc_rl.lm.data.ingest import Ingester, check_needs
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.data.rows import EMPTY_ROW, ROW_FILES, RowFile, encode_row, write_rows
from hpc_rl.lm.engines.generation import top_k_error
from hpc_rl.lm.model.chat_template import Tools
from hpc_rl.lm.model.files import (
    TEMPLATE_FILE,
    count_parameters,
    custom_template,
    fetch_model,
    model_file_stamps,
    read_without_weights,
)
from hpc_rl.lm.served.prepare import prepare_served
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.document import read_small_text
from hpc_rl.spec.sections.data import Part


def prepare(job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
    """Write the rows files into `folder`. The quick checks come first, and no reward is called."""
    assert job.model and job.data
    check_interpreter(job)
    doing = "importing the workflow and the reward"
    needs, tools, uses_sandbox = call_isolated(doing, check_functions, job)
    model = fetch_model(job.model, job.trust_remote_code)
    parameters = count_parameters(model.folder)
    if job.trust_remote_code or (job.trainer.lora and job.trainer.lora.targets):
        call_isolated("building the model", check_network, job, model.folder)
    served = {name: prepare_served(job, name, model.folder) for name in job.serve}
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
    if advice and sizes["train"] and not job.trainer.is_supervised:
        show(f"{estimate} {advice}")
    checksums = {f"data.{part}": checksum(folder / file) for part, file in ROW_FILES.items()}
    return Inputs(
        folder=str(folder),
        train_items=None if job.has_seeds_as_tasks else sum(sizes["train"]),
        eval_items=sum(sizes["eval"]),
        train_sizes=sizes["train"],
        model=str(model.folder),
        model_files=model_file_stamps(model.folder, job.trust_remote_code),
        fingerprints={"model": model.fingerprint, **checksums},
        uses_sandbox=uses_sandbox,
        served=served,
    )


def check_change(job: Job, inputs: Inputs) -> Inputs:
    """The rows are those that the run has, since their files may have changed or gone."""
    if problem := top_k_error(job.rollout, job.rollout.sampling):
        raise BadInput(f"rollout.sampling.{problem}")
    doing = "importing the workflow and the reward"
    uses_sandbox = call_isolated(doing, _check_against_rows, job, Path(inputs.folder))
    return structs.replace(inputs, uses_sandbox=uses_sandbox)


def _check_against_rows(job: Job, folder: Path) -> bool:
    """Returns whether the job uses the sandbox."""
    assert job.data
    needs, _, uses_sandbox = check_functions(job)
    for part, file in ROW_FILES.items():
        rows, sets = RowFile(folder / file), job.data.sets(part)
        is_scored = sets and not (part == "train" and job.trainer.is_supervised)
        for number in range(len(rows) if is_scored else 0):
            row = rows[number]
            data = sets[row.dataset].settings
            columns = row.metadata | ({} if row.label is None else {data.answer_key: row.label})
            try:
                check_needs(row, columns, data, needs)
            except BadInput as error:
                raise BadInput(f"Row {number + 1} of data.{part}: {error}") from None
    return uses_sandbox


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
    notes, longest = [], 0
    for part, file in ROW_FILES.items():
        if job.has_seeds_as_tasks and not job.data.sets(part):
            count = job.eval.episodes if part == "eval" else 1
            write_rows(folder / file, [encode_row(EMPTY_ROW, part)] * count)
            sizes[part] = [count]
            continue
        wanted = replace(needs, response=part == "train" and job.trainer.is_supervised)
        ingesters = {
            f"data.{part}.{name}".rstrip("."): Ingester(
                name, dataset, PromptRenderer(dataset.settings, vocabulary), wanted, context
            )
            for name, dataset in job.data.sets(part).items()
        }
        write_rows(
            folder / file, chain.from_iterable(map(Ingester.encoded_rows, ingesters.values()))
        )
        sizes[part] = [each.row_counts.kept for each in ingesters.values()]
        for key, ingester in ingesters.items():
            rows = ingester.row_counts
            more = f", and {rows.skipped:,} skipped as too long" if rows.skipped else ""
            notes.append(f"{key}: {rows.kept:,} prompts of up to {rows.longest:,} tokens{more}.")
            longest = max(longest, rows.longest)
    if context and longest + job.rollout.sampling.max_new_tokens > context:
        notes.append(
            f"The model's context of {context} tokens leaves the longest prompt less room than "
            "rollout.sampling.max_new_tokens. A response ends where the context does."
        )
    return sizes, notes
