"""A user's reward function, called in the form that its parameters ask for."""

import asyncio
import inspect
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from hpc_rl.lm.data.columns import ABSENT, VERL_LABEL, value_at
from hpc_rl.lm.rewards import code, gsm8k, math
from hpc_rl.lm.rewards.scores import Score, score_of
from hpc_rl.lm.sample import Sample
from hpc_rl.lm.user_code import resolve_function
from hpc_rl.spec.job import Job

BUILT_IN = {"gsm8k": gsm8k, "math": math, "code": code}
Form = Literal["sample", "verl", "trl"]

VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
TRL_KEYWORDS = ("prompts", "completions", "completion_ids")


class RewardSetup(Struct, frozen=True):
    """One of a job's rewards, with all that a process needs to call it."""

    function: str
    kwargs: dict[str, Any] = {}
    weight: float = 1.0
    # The columns that became prompts and labels.
    prompt_keys: tuple[str, ...] = ("prompt",)
    answer_keys: tuple[str, ...] = ("answer",)


def reward_setups(job: Job) -> dict[str, RewardSetup]:
    """The job's rewards by name. If there is only one, its name is empty."""
    assert job.data
    sets = [*job.data.sets("train").values(), *job.data.sets("eval").values()]
    settings = [job.data, *(each.settings for each in sets)]
    keys = tuple(each.prompt_key for each in settings), tuple(each.answer_key for each in settings)
    return {
        name: RewardSetup(reward.function, reward.kwargs, reward.weight, *keys)
        for name, reward in job.rollout.rewards.items()
    }


class RewardFunction:
    """A reward function in one of three forms.

    Ours takes a sample, verl's a `solution_str`, and TRL's the `completions` of a group.
    """

    def __init__(self, setup: RewardSetup) -> None:
        self.setup = setup
        self.function = resolve_function("rollout.reward", setup.function, BUILT_IN)
        self.is_async = any(
            map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__))
        )
        self.signature = _signature_of(self.function)
        self.form = _form_of(list(self.signature.parameters))
        self._reads_messages = False

    def score(self, samples: Sequence[Sample]) -> list[Score | None]:
        """Call it in this thread, where no loop runs. Only TRL's form takes several samples."""
        try:
            result = self._call(samples)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except (TypeError, AttributeError) as error:
            if not self._switch_to_messages(error):
                raise
            return self.score(samples)
        return self._scores_in(result, len(samples))

    async def score_async(self, samples: Sequence[Sample]) -> list[Score | None]:
        try:
            result = await self._call(samples)
        except (TypeError, AttributeError) as error:
            if not self._switch_to_messages(error):
                raise
            return await self.score_async(samples)
        return self._scores_in(result, len(samples))

    def _call(self, samples: Sequence[Sample]) -> Any:
        if self.form == "sample":
            return self.function(samples[0], **self.setup.kwargs)
        offered = self._for_verl(samples[0]) if self.form == "verl" else self._for_trl(samples)
        parameters = self.signature.parameters
        if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        return self.function(**offered | self.setup.kwargs)

    def _for_verl(self, sample: Sample) -> dict[str, Any]:
        columns = sample.metadata
        # A RolloutController's items are not read as a data set is.
        own = value_at(columns, VERL_LABEL)
        return {
            "data_source": columns.get("data_source", columns.get("dataset", "")),
            "solution_str": sample.response,
            "ground_truth": own if sample.label is None and own is not ABSENT else sample.label,
            "extra_info": columns.get("extra_info") or {},
        }

    def _for_trl(self, samples: Sequence[Sample]) -> dict[str, Any]:
        prompt_keys, answer_keys = self.setup.prompt_keys, self.setup.answer_keys
        rows = [
            dict.fromkeys(prompt_keys, s.prompt) | dict.fromkeys(answer_keys, s.label) | s.metadata
            for s in samples
        ]
        columns = {name: [row.get(name) for row in rows] for each in rows for name in each}
        in_messages = self._reads_messages or isinstance(samples[0].prompt, list)
        return columns | {
            "prompts": [_prompt_messages(s) if in_messages else s.prompt for s in samples],
            "completions": [_reply_messages(s) if in_messages else s.response for s in samples],
            "completion_ids": [sample.response_tokens for sample in samples],
        }

    def _switch_to_messages(self, error: Exception) -> bool:
        """Whether to retry with messages. Only an error shows that a TRL reward wants those."""
        took_text_for_message = re.search("string indices|'str' object has no attr", str(error))
        if self.form != "trl" or self._reads_messages or not took_text_for_message:
            return False
        self._reads_messages = True
        return True

    def _scores_in(self, result: Any, count: int) -> list[Score | None]:
        """None stands for a sample that the reward does not apply to."""
        if self.form == "sample":
            return [score_of(result)]
        if self.form == "verl":
            if isinstance(result, Mapping) and "score" not in result:
                raise ValueError(f'In verl\'s form a dict needs a "score": {reprlib.repr(result)}.')
            return [score_of(result, total="score")]
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != count:
            raise ValueError(
                f"In TRL's form a reward returns a list, with a number for each of its {count} "
                f"completion(s), but this one returned {reprlib.repr(result)}."
            )
        return [None if value is None else score_of(value) for value in values]


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its signature, or the wrapped function's if a decorator only passes arguments on."""
    try:
        own = inspect.signature(function, follow_wrapped=False)
        kinds = {parameter.kind for parameter in own.parameters.values()}
        passes_on = kinds <= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
        return inspect.signature(function) if passes_on else own
    except ValueError:  # Compiled functions may have none.
        return inspect.signature(lambda *arguments, **keywords: None)


def _form_of(parameters: list[str]) -> Form:
    if parameters[:1] == ["sample"]:
        return "sample"
    if "solution_str" in parameters:
        return "verl"
    return "trl" if {"completions", "completion_ids"} & set(parameters) else "sample"


def _prompt_messages(sample: Sample) -> list[dict[str, Any]]:
    is_chat = isinstance(sample.prompt, list)
    return list(sample.prompt) if is_chat else [{"role": "user", "content": str(sample.prompt)}]


def _reply_messages(sample: Sample) -> list[dict[str, Any]]:
    """All that follows the prompt, which in a conversation includes the tools' results."""
    roles = [message["role"] for message in sample.messages]
    given = sum(message.get("role") == "assistant" for message in _prompt_messages(sample))
    replies = [number for number, role in enumerate(roles) if role == "assistant"][given:]
    earlier = sample.messages[replies[0] : -1] if replies else []
    return [*earlier, {"role": "assistant", "content": sample.response}]
