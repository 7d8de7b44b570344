"""A user's workflows, filters and calls. They run on the replicas."""

import asyncio
import os
import sys
import time

from hpc_rl.stats import Count, Distribution, Mean


def index():
    return int(sys.argv[-1])


async def tagged(engine, sample, gate=None):
    """It says where and how it ran, and waits until the file `gate` exists."""
    sample.metadata |= {"replica": index(), "is_eval": engine.is_eval, "size": engine.group_size}
    sample.metadata["began"] = time.time()
    while gate and not os.path.exists(gate):
        await asyncio.sleep(0.01)
    await engine.generate(sample)
    sample.metadata["ended"] = time.time()
    return sample


async def broken(engine, sample, diary):
    if sample.prompt != "bad":
        return await engine.generate(sample)
    with open(diary, "a") as file:
        file.write(f"{sample.group_index}\n")
    return "a text"


async def raises(engine, sample):
    raise LookupError("the tool is down")


async def recording(engine, sample):
    figures = [
        {"mean": Mean(1.0, 2), "size": Distribution(2, 30, 10, 20), "calls": Count(3)},
        {"mean": Mean(0.8, 1), "size": Distribution(1, 40, 40, 40), "calls": Count(5)},
        {},
    ]
    for name, value in figures[index()].items():
        engine.record(name, value)
    return await engine.generate(sample)


def even(samples):
    return samples[0].label % 2 == 0


def spy(actor, failing):
    """From now on the engine counts these calls. One replica's fail to pause."""
    actor.calls = []

    def counting(name, method):
        async def counted(*arguments):
            actor.calls.append(name)
            if name == "pause" and index() == failing:
                raise OSError("it is stuck")
            await method(*arguments)

        return counted

    for name in ("set_version", "pause", "resume"):
        setattr(
            actor.engine,
            name,
            counting(name, getattr(type(actor.engine), name).__get__(actor.engine)),
        )


def server_key(actor):
    return actor.engine.server._key


async def by_endpoint(engine, sample):
    from openai import AsyncOpenAI

    async with engine.endpoint() as session:
        client = AsyncOpenAI(base_url=session.base_url, api_key=session.api_key)
        messages = [{"role": "user", "content": sample.prompt}]
        completion = await client.chat.completions.create(model="any", messages=messages)
    (sample,) = session.samples
    sample.metadata["tag"], sample.reward = completion.system_fingerprint, 0
    return sample


def ignore_updates(actor):
    """From now on the engine keeps its weights, and says nothing of it."""

    async def load(folder, version, **options):
        await actor.engine.set_version(version)

    actor.engine.load = load


def refuse_broadcasts(actor):
    from hpc_rl.weights.broadcast.group_spec import BroadcastFailed

    async def join_group(member):
        raise BroadcastFailed("there is no route")

    actor.engine.join_group = join_group
