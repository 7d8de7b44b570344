"""`served_model` reaches a model under the job's `serve`. While that is away, a call waits."""

from hpc_rl import Sample, served_model


async def on_topic(sample: Sample) -> dict[str, float | str]:
    """1 if the reply ended by itself, and the judge finds that it keeps to the topic."""
    question = (
        f"Text: {sample.answer}\n\nIs this text about {sample.metadata['topic']}? Say yes or no."
    )
    verdict = await served_model("judge").chat(question, max_new_tokens=4)
    is_good = sample.status == "completed" and verdict.strip().lower().startswith("yes")
    # The verdict shows beside the reward in `hpc-rl rollouts`.
    return {"reward": float(is_good), "verdict": verdict}
