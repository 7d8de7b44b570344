"""How long a short Python program takes in a new sandbox, in one that is open, and outside.

Usage: python benchmarks/sandbox.py [--repeats N] [--image IMAGE]
"""

import argparse
import asyncio
import statistics
import sys
import time

from hpc_rl import Sandbox

PROGRAM = "print(sum(int(word) for word in input().split()))"


async def outside() -> str:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PROGRAM, stdin=pipe, stdout=pipe
    )
    return (await process.communicate(b"1 2"))[0].decode()


async def inside(box: Sandbox) -> str:
    return (await box.run(["python3", "main.py"], {"main.py": PROGRAM}, "1 2")).stdout


async def main(repeats: int, image: str | None) -> None:
    async def in_a_new_one() -> str:
        async with Sandbox(image=image) as box:
            return await inside(box)

    async with Sandbox(image=image) as kept:
        ways = {
            "outside": outside,
            "open sandbox": lambda: inside(kept),
            "new sandbox": in_a_new_one,
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(repeats):
            for name, way in ways.items():
                began = time.perf_counter()
                assert await way() == "3\n"
                times[name].append(time.perf_counter() - began)
    for name, seconds in times.items():
        ratio = statistics.median(seconds) / statistics.median(times["outside"])
        print(f"{name}: {1000 * statistics.median(seconds):.1f} ms, {ratio:.2f} times outside")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--image")
    asyncio.run(main(**vars(parser.parse_args())))
