"""Fetching and checking all that a language job names, before anything is queued."""

import logging
import subprocess
import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.fs.manifest import checksum
from hpc_rl.host.apart import call_apart
from hpc_rl.lm.engine_checks import check_engine
from hpc_rl.lm.ingest import Ingester, Tally
from hpc_rl.lm.model_files import count_parameters, fetch_model
from hpc_rl.lm.prompts import Prompter
from hpc_rl.lm.rows import EVAL_FILE, TRAIN_FILE, Rows, write_rows
from hpc_rl.lm.traffic import traffic
from hpc_rl.lm.user_code import check_functions, try_reward
from hpc_rl.rundir.inputs import Inputs
from hpc_rl.spec.backend import parse_backend
from hpc_rl.spec.data import Part
from hpc_rl.spec.job import Job

Show = Callable[[str], None]

_FILES: dict[Part, str] = {"train": TRAIN_FILE, "eval": EVAL_FILE}
_FIND_SGLANG = "import importlib.util as u; raise SystemExit(u.find_spec('sglang') is None)"


def prepare(job: Job, folder: Path, show: Show) -> Inputs:
    """Write the rows files into `folder`. The quick checks come first, and no reward is called."""
    assert job.model
    _check_sglang(job)
    call_apart("importing the workflow and the reward", check_functions, job.rollout)
    model = fetch_model(job.model)
    parameters = count_parameters(model.folder)
    if job.trainer.lora and job.trainer.lora.targets:
        call_apart("checking trainer.lora", _check_lora, job, model.folder)
    folder.mkdir(parents=True, exist_ok=True)
    sizes, notes = call_apart("reading the data", _write_rows, job, model.folder, folder)
    for note in notes:
        show(note)
    estimate, advice = traffic(job, parameters)
    if advice and sizes["train"]:
        show(f"{estimate} {advice}")
    checksums = {f"data.{part}": checksum(folder / file) for part, file in _FILES.items()}
    return Inputs(
        folder=str(folder),
        train_items=sum(sizes["train"]),
        eval_items=sum(sizes["eval"]),
        train_sizes=sizes["train"],
        model=str(model.folder),
        fingerprints={"model": model.fingerprint, **checksums},
    )


def try_out(job: Job, inputs: Inputs, show: Show) -> None:
    """Show the first prompt as the model gets it, and call the reward on that row's answer."""
    assert inputs.model
    estimate, advice = traffic(job, count_parameters(Path(inputs.model)))
    if not advice:
        show(estimate)
    row = Rows(Path(inputs.folder, TRAIN_FILE))[0]
    response = "" if row.label is None else str(row.label)
    text, tokens = call_apart("tokenizing", _translate, Path(inputs.model), row.tokens, response)
    show(f"The first prompt, in {len(row.tokens)} tokens:\n{text}")
    if job.rollout.reward:
        show(call_apart("trying the reward", try_reward, job.rollout, row, response, tokens))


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


def _check_lora(job: Job, model: Path) -> None:
    from hpc_rl.lm.lora import check_targets

    assert job.trainer.lora
    check_targets(job.trainer.lora, model)


def _write_rows(job: Job, model: Path, folder: Path) -> tuple[dict[Part, list[int]], list[str]]:
    """How many rows each data set came to, and what a person should be told."""
    assert job.data
    config, tokenizer = _read_model(model)
    _check_heads(job, config)
    check_engine(job, config, tokenizer)
    context = _context_length(job, config)
    # Built-in names are bare words, and every built-in reward compares with the answer.
    needs_answers = all(
        name.isidentifier() for name in (job.rollout.reward or "", job.rollout.workflow)
    )
    sizes: dict[Part, list[int]] = {}
    tallies: dict[str, Tally] = {}
    for part, file in _FILES.items():
        own = []
        for name, (source, split, _, data) in job.data.sets(part).items():
            tally = tallies[f"data.{part}.{name}".rstrip(".")] = Tally()
            ingester = Ingester(
                data=data,
                prompter=Prompter(data, tokenizer),
                context_length=context,
                needs_answers=needs_answers,
                needs_numbers=needs_answers and job.rollout.reward == "gsm8k",
                name=name,
            )
            own.append((tally, ingester.read(source, split, tally)))
        write_rows(folder / file, chain.from_iterable(rows for _, rows in own))
        sizes[part] = [tally.kept for tally, _ in own]
    notes = [_summary(key, tally) for key, tally in tallies.items()]
    longest = max((tally.longest for tally in tallies.values()), default=0)
    if context and longest + job.rollout.sampling.max_new_tokens > context:
        notes.append(
            f"The model's context of {context} tokens leaves the longest prompt less room than "
            "rollout.sampling.max_new_tokens. A response ends where the context does."
        )
    return sizes, notes


def _translate(model: Path, tokens: list[int], text: str) -> tuple[str, list[int]]:
    _, tokenizer = _read_model(model)
    decoded = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return decoded, tokenizer.encode(text, add_special_tokens=False)


def _read_model(folder: Path) -> tuple[Any, Any]:
    """Its config and tokenizer. Only for a process apart, since it hides torch for good."""
    # transformers imports torch wherever it finds it, which takes long on a login node.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in record.getMessage())
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise BadInput(f"transformers can't read the model in {folder}: {error}") from None
    if not tokenizer.encode("a", add_special_tokens=False):
        raise BadInput(f"The model in {folder} has no tokenizer. Save it there too.")
    return config, tokenizer


def _check_heads(job: Job, config: Any) -> None:
    tp = parse_backend(job.rollout.backend).tp
    heads = getattr(config, "num_attention_heads", None) or tp
    shared = getattr(config, "num_key_value_heads", None) or heads
    # Key-value heads are divided among the GPUs, or copied where there are fewer.
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (shared % n, n % shared)]
    if tp not in fitting:
        raise BadInput(
            f'rollout.backend "{job.rollout.backend}" splits the model over {tp} GPUs, but it has '
            f"{heads} attention heads and {shared} key-value heads. "
            f"Use {' or '.join(f't{n}' for n in fitting)}."
        )


def _context_length(job: Job, config: Any) -> int | None:
    own = job.rollout.server_options.get("context-length")
    if parse_backend(job.rollout.backend).engine == "sglang" and isinstance(own, int):
        return own
    return getattr(config, "max_position_embeddings", None)


def _summary(key: str, tally: Tally) -> str:
    skipped = f", and {tally.skipped:,} skipped as too long" if tally.skipped else ""
    return f"{key}: {tally.kept:,} prompts of up to {tally.longest:,} tokens{skipped}."
