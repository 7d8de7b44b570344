"""An agent is a sync or async function that takes the sample, an API address and an API key.

Calls that extend one conversation become one training sample. Any other call starts a new sample
in the same rollout. The agent returns its answer for `rollout.reward` to score, or a reward.
"""

from openai import OpenAI


def solve(sample, base_url: str, api_key: str) -> str:
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": sample.prompt},
    ]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            completion = client.chat.completions.create(model="policy", messages=messages)
            reply = completion.choices[0]
            if reply.finish_reason == "stop":
                break
            messages += [reply.message, {"role": "user", "content": "Only the number, please."}]
    return reply.message.content
