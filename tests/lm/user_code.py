"""Rewards and workflows as users write them, good and bad."""

import asyncio
import copy
import os
import subprocess
import time
from pathlib import Path

from hpc_rl.lm.sample import Sample

calls = 0
arrived = 0


def obedient(sample, scale=1):
    """Does what the response says."""
    global calls
    calls += 1
    print("noise on standard output")
    os.write(1, b"\xff" * 9)
    match sample.response:
        case "raise":
            raise KeyError("the user's mistake")
        case "exit":
            raise SystemExit(0)
        case "die":
            if os.fork() == 0:
                time.sleep(600)
            os._exit(7)
        case "nan":
            return float("nan")
        case "none":
            return None
        case "pid":
            return os.getpid()
        case "hang":
            hang(sample.label)
        case "terminate":
            child = subprocess.Popen(["sleep", "600"])
            child.terminate()
            return child.wait()
    return calls * scale


def hang(pid_file):
    children = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True)]
    Path(pid_file).write_text(" ".join(map(str, [os.getpid(), *(each.pid for each in children)])))
    time.sleep(600)


async def waiting_for_others(sample):
    """Returns only once `label` calls are under way."""
    global arrived
    arrived += 1
    while arrived < sample.label:
        await asyncio.sleep(0.01)
    return arrived


async def gated(sample):
    """Leaves a file named after its process, then waits for the file that `label` names."""
    Path(f"{sample.label}.{os.getpid()}").touch()
    while not Path(sample.label).exists():
        await asyncio.sleep(0.01)
    return os.getpid()


def index_reward(sample):
    return sample.index


def evaluated_reward(sample):
    assert (sample.prompt, sample.response_length) == ("3+3?", 1)
    return sample.index


async def by_name(engine, sample, how):
    """A workflow that is one of many, by its keyword."""
    match how:
        case "odd only":
            return await engine.generate(sample) if sample.index % 2 else None
        case "nothing":
            return None
        case "fan out":
            await engine.generate(sample)
            return [copy.deepcopy(sample) for _ in range(1 + sample.index % 3)]
        case "new prompt":
            sample.prompt += " Be brief."
            sample.metadata["seen"] = sample.metadata.get("seen", 0) + 1
        case "new sample":
            sample = Sample(prompt=[{"role": "user", "content": "Other"}], reward=0.5)
        case "own tokens":
            sample.tokens = [5, 6, 7]
        case "two turns":
            await engine.generate(sample, max_new_tokens=2)
            sample.append_response_tokens(engine.tokenizer.encode("ok"), trainable=False)
            return await engine.generate(sample, max_new_tokens=1)
        case "twice":
            return [await engine.generate(copy.copy(sample)) for _ in range(2)]
        case "text":
            return "an answer"
        case "no generation":
            return sample
        case "unknown setting":
            await engine.generate(sample, repetition_penalty=1.1)
        case "late prompt":
            await engine.generate(sample)
            sample.prompt = "Too late"
        case "raise":
            raise KeyError("the user's mistake")
    return await engine.generate(sample)


async def spoiling(engine, sample, **changes):
    await engine.generate(sample)
    for name, value in changes.items():
        setattr(sample, name, value)
    return sample


def not_async(engine, sample):
    return sample


async def miscounting(engine, sample):
    sample.append_response_tokens([1, 2], [-0.1])


async def narrowing(engine, sample):
    return await engine.generate(sample, top_p=0.5)
