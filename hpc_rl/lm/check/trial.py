"""What `hpc-rl check` shows of a language job: a prompt, and what two answers to it earn."""

import asyncio
import bdb
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from hpc_rl.errors import BadInput, user_traceback
from hpc_rl.host.children import call_isolated
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.check.scripted import MAX_REPLIES, ScriptedRunner, ScriptEnded
from hpc_rl.lm.check.traffic import estimate_traffic
from hpc_rl.lm.data.rows import ROW_FILES, Row, RowFile
from hpc_rl.lm.model.files import count_parameters, custom_template
from hpc_rl.lm.rewards.built_in import final_part
from hpc_rl.lm.rewards.scores import as_score
from hpc_rl.lm.sample import Sample
from hpc_rl.lm.served.client import NotStarted
from hpc_rl.rollout.actor import ContractError, RolloutRejected
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import DataSettings, Part

# The ways in which models are asked to answer. A reward is tried until it knows one of them.
_FORMS = [
    "Let me work it out. The answer is \\boxed{ANSWER}.",
    "Let me work it out.\n#### ANSWER",
    "Let me work it out.\nAnswer: ANSWER",
    "<think>\nLet me work it out.\n</think>\n<answer>ANSWER</answer>",
    "<think>\nLet me work it out.\n</think>\nThe answer is \\boxed{ANSWER}.",
    "ANSWER",
    "```python\nANSWER\n```",
]
_WITHOUT_LABEL = ["Let me work it out. The answer is \\boxed{42}.", "No."]
# A reward may give no score for a few rows. A data set fails if this many in a row get none.
_ROWS_TRIED = 3
_MAX_SHOWN = 4000
_OUR_FRAMES = (str(Path(__file__).parents[2]), str(Path(asyncio.__file__).parent))
_PLACEHOLDERS = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class _NoReward(Exception):
    """No scripted reply to a row came to a reward. The message says why."""


class TrialReport:
    """The lines to show, the number of warnings among them, and why the trial failed, if it did."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.warnings = 0
        self.failure: str | None = None

    def warn(self, text: str) -> None:
        self.lines.append(f"WARNING: {text}")
        self.warnings += 1


def try_out(job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
    """Show each data set's first prompt, and its rewards. Returns the number of warnings."""
    assert inputs.model
    estimate, advice = estimate_traffic(job, count_parameters(Path(inputs.model)))
    if not (advice or job.trainer.is_supervised):
        show(estimate)
    doing = "trying the workflow and the reward"
    report = call_isolated(doing, _try_job, job, inputs, interactive=True)
    for line in report.lines:
        show(line)
    if report.failure:
        raise BadInput(report.failure)
    return report.warnings


def _try_job(job: Job, inputs: Inputs) -> TrialReport:
    """It runs the user's code, so call it in another process."""
    assert inputs.model and job.data
    report = TrialReport()
    model, template = Path(inputs.model), custom_template(Path(inputs.folder))
    with closing(ScriptedRunner(job, model, template)) as scripted:
        for part, rows in _first_rows(Path(inputs.folder)):
            name, sets = rows[0].dataset, job.data.sets(part)
            if not sets and part == "eval":
                break
            key = f"data.{part}.{name}".rstrip(".") if sets else "rollout.env"
            data = sets[name].settings if sets else job.data
            try:
                _Trial(job, data, scripted, report).try_data_set(key, rows)
            except _NoReward as failure:
                report.failure = f"The first {len(rows)} row(s) of {key} got no reward. {failure}"
                break
            except bdb.BdbQuit:
                raise BadInput("The debugger was left, so the check is not finished.") from None
    return report


def _first_rows(folder: Path) -> Iterator[tuple[Part, list[Row]]]:
    """The first few rows of each data set. A file has its sets one after another."""
    for part, file in ROW_FILES.items():
        rows, start = RowFile(folder / file), 0
        while start < len(rows):
            name = rows[start].dataset
            end = bisect_left(rows, True, start, key=lambda row: row.dataset != name)
            yield part, [rows[n] for n in range(start, min(end, start + _ROWS_TRIED))]
            start = end


class _Trial:
    """Tries one data set's first rows on the workflow and the rewards."""

    def __init__(
        self, job: Job, data: DataSettings, scripted: ScriptedRunner, report: TrialReport
    ) -> None:
        self._data = data
        self._job = job
        self._scripted = scripted
        self._report = report
        self._vocabulary = scripted.engine.model.vocabulary

    def try_data_set(self, key: str, rows: list[Row]) -> None:
        failures: list[_NoReward] = []
        for row in rows:
            try:
                self._try_row(key, row, rows)
            except _NoReward as failure:
                failures.append(failure)
                continue
            except NotStarted:
                self._show_prompt(key, row, row.tokens)
                self._report.lines.append(
                    "Its reward needs a served model, which `hpc-rl check` doesn't start. "
                    "Try it with `hpc-rl eval --limit 4`."
                )
            except ScriptEnded:
                self._show_prompt(key, row, row.tokens)
                self._report.warn(
                    f"The workflow had not ended after {MAX_REPLIES} scripted replies, "
                    "so no reward was tried."
                )
            if failures:
                self._report.warn(f"The first row of {key} got no reward. {failures[0]}")
            return
        self._show_prompt(key, rows[0], rows[0].tokens)
        raise failures[0]

    def _try_row(self, key: str, row: Row, rows: list[Row]) -> None:
        if row.response:
            return self._show_label(key, row)
        rollout = self._job.rollout
        if rollout.env or not (rollout.reward or self._job.trainer.advantage != "none"):
            return self._show_rollout(key, row)
        if any(reward.function == "code" for reward in rollout.rewards.values()):
            return self._try_empty_program(key, row)
        return self._compare_answers(key, row, rows)

    def _show_label(self, key: str, row: Row) -> None:
        self._show_prompt(key, row, row.tokens)
        trained = [token for token, mask in zip(row.response, row.loss_mask, strict=True) if mask]
        text = _shortened(self._vocabulary.raw_text_of(trained))
        self._report.lines.append(f"It is trained on {len(trained)} tokens:\n{text}")

    def _show_rollout(self, key: str, row: Row) -> None:
        """For a job that has no right answer to try."""
        sample = self._roll_out(row, "1")
        self._show_prompt(key, row, sample.prompt_tokens)
        if sample.turn_rewards:
            text = _shortened(self._vocabulary.raw_text_of(sample.response_tokens))
            earned = _shortened(", ".join(f"{each:g}" for _, each in sample.turn_rewards))
            self._report.lines += [
                f"An episode of scripted replies:\n{text}",
                f"Its turns earn {earned}.",
            ]

    def _try_empty_program(self, key: str, row: Row) -> None:
        """A label holds only tests, so there is no right program to try."""
        sample = self._roll_out(row, "```python\npass\n```")
        self._show_prompt(key, row, sample.prompt_tokens)
        self._report.lines.append(_reward_line("A program that does nothing", sample))
        if "passed" in sample.reward_notes.values():
            self._report.warn("That program passes the tests. Check data.answer_key.")

    def _compare_answers(self, key: str, row: Row, rows: list[Row]) -> None:
        label, failures = row.label, []
        tried: list[tuple[Sample, Sample]] = []
        for right, wrong in _replies_to(label, [other.label for other in rows]):
            try:
                tried.append((self._roll_out(row, right), self._roll_out(row, wrong)))
            except _NoReward as failure:
                failures.append(failure)
                continue
            if _margin(tried[-1]) > 0:
                break
        if not tried:
            raise failures[0]
        right_sample, wrong_sample = best = max(tried, key=_margin)
        self._show_prompt(key, row, right_sample.prompt_tokens)
        self._show_tool_turn(right_sample)
        names = ("One reply", "Another") if label is None else ("A right answer", "A wrong answer")
        self._report.lines += map(_reward_line, names, best)
        if failures:
            self._report.warn(
                f"Not every reply that a model might write gets a reward. {failures[0]}"
            )
        self._warn_of_rewards(label, right_sample, wrong_sample)

    def _roll_out(self, row: Row, reply: str) -> Sample:
        """The rollout's last sample."""
        try:
            return self._scripted.roll_out(row, self._data, [*self._tool_calls(), reply])[-1]
        except (ScriptEnded, NotStarted, bdb.BdbQuit):
            raise
        except (ContractError, RolloutRejected, BadInput) as error:
            raise _NoReward(f"On the reply {reply!r}: {error}") from None
        except Exception as error:
            raise _NoReward(
                f"On the reply {reply!r}:\n{user_traceback(error, _OUR_FRAMES)}"
            ) from None

    def _tool_calls(self) -> list[str]:
        """For the built-in workflow, a first reply that calls the first tool."""
        if self._job.rollout.workflow != "tools":
            return []
        shared = self._scripted.runner.shared
        function = shared.toolbox.schemas[0]["function"]
        schemas = function["parameters"]["properties"]
        given = {name: _placeholder(schemas[name]) for name in function["parameters"]["required"]}
        return [shared.chat.support.parser.write(ToolCall(function["name"], given))]

    def _show_prompt(self, key: str, row: Row, tokens: list[int]) -> None:
        text = _shortened(self._vocabulary.raw_text_of(tokens))
        label = row.label
        self._report.lines += [
            f"\nA prompt of {key}, in {len(tokens)} tokens:\n{text}",
            "It has no label." if label is None else f"Its label: {_shortened(repr(label))}",
        ]

    def _show_tool_turn(self, sample: Sample) -> None:
        if self._job.rollout.workflow != "tools":
            return
        support = self._scripted.runner.shared.chat.support
        text = _shortened(self._vocabulary.raw_text_of(sample.response_tokens))
        self._report.lines.append(
            f"A scripted call, read by the parser {support.parser_name}, and what follows:\n{text}"
        )
        if support.lists_tools and not support.writes_calls and not self._job.rollout.tool_parser:
            self._report.warn(
                f"The chat template never writes a tool call, so {support.parser_name} is a guess. "
                "Name the model's form in rollout.tool_parser."
            )

    def _warn_of_rewards(self, label: Any, right: Sample, wrong: Sample) -> None:
        hides_score = right.reward != right.reward_parts.get("score", right.reward)
        if hides_score and len(self._job.rollout.rewards) < 2:
            self._report.warn(
                'The reward is the sum of its parts, and not its "score". If it wraps a function '
                'for verl, name that function itself, or return only ["score"].'
            )
        if label is None and right.reward == wrong.reward:
            self._report.warn(
                "The reward can't tell these replies apart. With no label there is no right answer "
                "to try, so try the reward yourself: one that never differs teaches nothing."
            )
        elif label is not None and _margin((right, wrong)) <= 0:
            self._report.warn(
                f"The reward can't tell a right answer from a wrong one, in any of {len(_FORMS)} "
                "usual ways of writing it. Check data.answer_key, and where the reward looks."
            )


def _replies_to(label: Any, other_labels: list[Any]) -> list[list[str]]:
    """Pairs of a right and a wrong reply, which differ only in the answer."""
    if label is None:
        return [_WITHOUT_LABEL]
    right = _answer_in(label)
    if re.fullmatch(r"-?\d{1,99}", right):
        wrong = str(int(right) + 1)
    else:
        others = (_answer_in(other) for other in other_labels if other is not None)
        wrong = next((other for other in others if right not in other), "unknown")
    pairs = [[form.replace("ANSWER", answer) for answer in (right, wrong)] for form in _FORMS]
    # A label may be a whole solution, which a reward compares as it stands.
    return [*pairs, [label, wrong]] if isinstance(label, str) and label != right else pairs


def _answer_in(label: Any) -> str:
    """The label's answer, as a model would state it."""
    if isinstance(label, dict) and label:
        names = [name for name in ("ground_truth", "target", "answer") if name in label]
        return _answer_in(label[names[0]]) if names else str(label)
    if isinstance(label, list) and label:
        return _answer_in(label[0])
    return final_part(str(label))


def _margin(pair: tuple[Sample, Sample]) -> float:
    return as_score(pair[0].reward) - as_score(pair[1].reward)


def _reward_line(name: str, sample: Sample) -> str:
    parts = [f"{part} {value:g}" for part, value in sample.reward_parts.items()]
    parts += [f"{note} {text!r}" for note, text in sample.reward_notes.items()]
    details = f" ({_shortened(', '.join(parts))})" if parts else ""
    return f"{name} earns {sample.reward:g}{details}: {_shortened(repr(sample.response))}"


def _placeholder(schema: dict[str, Any]) -> Any:
    schema = schema.get("anyOf", [schema])[0]
    return schema["enum"][0] if "enum" in schema else _PLACEHOLDERS.get(schema.get("type", ""), "1")


def _shortened(text: str) -> str:
    if len(text) <= _MAX_SHOWN:
        return text
    half = _MAX_SHOWN // 2
    return f"{text[:half]}\n[{len(text) - _MAX_SHOWN:,} characters are not shown]\n{text[-half:]}"
