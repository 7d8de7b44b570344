"""The environment `reasoning_gym`: one question of a reasoning-gym task, made from the seed."""

import pickle
import threading
from functools import cache
from pathlib import Path
from typing import Any

from hpc_rl.errors import BadInput, SandboxError, did_you_mean
from hpc_rl.lm.repeatable import repeatable
from hpc_rl.sandbox.sandbox import Sandbox

_INSTRUCTION = "Give your final answer between <answer> and </answer>."
# Some tasks seed and use the global generator, which rollouts in other threads share.
_GENERATING = threading.Lock()


@repeatable
class ReasoningGymTask:
    """Several of the library's scorers evaluate the answer as code, so all run in the sandbox."""

    def __init__(self, task: str, instruction: str = _INSTRUCTION, **config: Any) -> None:
        """`config` is the task's own. Raises BadInput."""
        try:
            from reasoning_gym.factory import DATASETS
        except ImportError:
            raise BadInput(
                "rollout.env reasoning_gym needs the extra: pip install 'hpc-rl[reasoning-gym]'."
            ) from None
        if task not in DATASETS:
            fix = did_you_mean(task, DATASETS) or " Name one in rollout.env_kwargs.task."
            raise BadInput(f'reasoning-gym has no task "{task}".{fix}')
        self._instruction = instruction
        self._kind, make_config = DATASETS[task]
        try:
            self._config = make_config(seed=0, size=1, **config)
            if hasattr(self._config, "validate"):
                self._config.validate()
        except (TypeError, ValueError, AssertionError) as error:
            raise BadInput(f"rollout.env_kwargs don't suit the task {task}: {error}.") from None

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        self._config.seed = seed
        with _GENERATING:
            self._entry = self._kind(self._config)[0]
        options["sample"].label = self._entry["answer"]
        return f"{self._entry['question'].strip()}\n\n{self._instruction}".strip(), {}

    async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        from reasoning_gym.utils import extract_answer

        answer = extract_answer(action) or action.strip()
        question = pickle.dumps((self._kind, self._config, self._entry, answer))
        async with Sandbox() as box:
            result = await box.run(["python3", "-c", _scorer_source()], stdin=question)
        ready, *score = result.stdout.split() or [""]
        if ready != "ready":
            why = f"it passed sandbox.{result.limit}" if result.limit else result.stderr
            raise SandboxError(f"reasoning-gym's scorer can't start in the sandbox: {why}")
        # After that, only the answer can make it fail or run too long.
        return "", 0.0 if result.returncode or not score else float(score[-1]), True, False, {}


@cache
def _scorer_source() -> str:
    return Path(__file__).with_name("reasoning_gym_scorer.py").read_text()
