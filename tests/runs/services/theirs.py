"""A user's rewards, workflows and agents, for runs that use the sandbox and served models."""

import json
import os


def note(name, value):
    with open(f"{name}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


async def judged(sample):
    """Never 0, so that a 0 could only come from a call that failed."""
    from hpc_rl import served_model

    note("asked", sample.index)
    verdict = await served_model("judge").chat(sample.prompt, max_new_tokens=2)
    return {"reward": 1 + sample.index % 2, "verdict": verdict}


async def recites(engine, sample):
    """The model writes a token, and the row's program stands in for its text."""
    os.environ["PLANTED"] = "secret"
    await engine.generate(sample)
    sample.response = f"```python\n{sample.metadata['program']}\n```"
    return sample


async def sdk_agent(sample, base_url, api_key):
    """The agent itself is as the SDK's own docs write one."""
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    @function_tool
    def add(a: int, b: int) -> int:
        return a + b

    agent = Agent(name="Adder", instructions="Be brief.", tools=[add])
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await Runner.run(agent, sample.prompt, run_config=config)).final_output


def by_index(sample):
    return sample.index % 2
