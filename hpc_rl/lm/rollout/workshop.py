"""What the rollouts of one replica share: the engine, the tools, the reward and the figures."""

from typing import Any

from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.agents.endpoint import Endpoint
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.engines import Engine
from hpc_rl.lm.model.chat_template import Message
from hpc_rl.lm.rewards.pool import RewardScorer
from hpc_rl.lm.rewards.scores import as_score, score_of
from hpc_rl.lm.rollout.workflow_rules import WorkflowRuleError
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.stats import Count, Distribution, Mean, Stats, merge


class Workshop:
    """What the rollouts of one replica share."""

    def __init__(self, job: Job, engine: Engine, scorer: RewardScorer | None) -> None:
        """Slow: call it in a thread."""
        assert job.data
        self.settings = rollout = job.rollout
        self.endpoint = Endpoint(job.model or engine.model.folder.name)
        self.toolbox = Toolbox(rollout.tools)
        self.engine = engine
        self.stats: Stats = {}
        self._data = job.data
        # By what a named data set may set of the shaping.
        self._prompters: dict[tuple[str | None, ...], PromptRenderer] = {}
        self.chat = ChatFormat(self._prompter_for(job.data).template, rollout.tool_parser)
        self._scorer = scorer

    async def close(self) -> None:
        await self.endpoint.close()
        await self.engine.close()

    def tokens_of(self, sample: Sample, data: DataSettings | None) -> list[int]:
        """Its prompt, shaped like the rows of its data set, or else of the job's `data`."""
        data = data or self._data
        return self._prompter_for(data).tokens(sample.prompt, _columns_of(sample, data))

    def messages_of(self, sample: Sample, data: DataSettings | None) -> list[Message]:
        data = data or self._data
        messages = self._prompter_for(data).messages(sample.prompt, _columns_of(sample, data))
        if messages[-1]["role"] == "assistant":
            raise WorkflowRuleError(
                "a conversation begins a new reply, so it can't continue a prefill"
            )
        return messages

    async def score(self, samples: list[Sample], required: bool) -> None:
        for sample in samples:
            if sample.reward is not None:
                score_of(sample.reward).give_to(sample)
        unscored = [sample for sample in samples if sample.reward is None]
        if unscored and self._scorer:
            await self._scorer.score(unscored)
        elif unscored and required:
            raise WorkflowRuleError(
                "it must set sample.reward, since the job has no rollout.reward"
            )

    def record(self, name: str, value: float | Count | Mean | Distribution) -> None:
        try:
            stat = (
                value if isinstance(value, Count | Mean | Distribution) else Mean(as_score(value))
            )
        except ValueError:
            raise WorkflowRuleError(
                f"the figure {name} must be a finite number, not {value!r}"
            ) from None
        if type(self.stats.get(name, stat)) is not type(stat):
            raise WorkflowRuleError(f"the figure {name} must always be of one kind")
        self.stats = merge([self.stats, {name: stat}])

    def _prompter_for(self, data: DataSettings) -> PromptRenderer:
        key = (data.prompt_key, data.system, data.template)
        if key not in self._prompters:
            self._prompters[key] = PromptRenderer(data, self.engine.model.vocabulary)
        return self._prompters[key]


def _columns_of(sample: Sample, data: DataSettings) -> dict[str, Any]:
    return {data.answer_key: sample.label, **sample.metadata}
