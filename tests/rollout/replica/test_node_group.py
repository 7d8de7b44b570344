import asyncio
from contextlib import contextmanager

import pytest

from hpc_rl.host.children import Child
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.rollout.replica.node_group import NodeGroup, follow
from tests.rundir.builders import make_run


def test_each_start_of_an_engine_begins_and_ends_on_all_its_nodes(tmp_path):
    run, started = make_run(tmp_path), []

    @contextmanager
    def work(order, address):
        started.append((order.port, process := Child(["sleep", "1000"])))
        try:
            yield process
        finally:
            process.stop()

    async def start(crew, port):
        shift = await crew.gather(port, {})
        assert shift.start.nodes == 3
        assert all(process.poll() is not None for _, process in started)
        running = asyncio.create_task(shift.run())
        while len(processes := [process for each, process in started if each == port]) < 2:
            await asyncio.sleep(0.02)
        return running, processes

    async def scenario():
        with pytest.raises(ActorBroken, match=r"2 of the replica's nodes.*cluster\.interface"):
            await NodeGroup(3, 0).gather(2000, {})
        await NodeGroup(3, 60).listen(run, 0, "an earlier start of the job", "lo")
        followers = [
            asyncio.create_task(follow(run, 0, "this", work, lambda: "out of memory"))
            for _ in range(2)
        ]
        await asyncio.sleep(0.1)
        await (crew := NodeGroup(3, 60)).listen(run, 0, "this", "lo")
        running, processes = await start(crew, 2001)
        processes[0].kill()
        assert (await running).endswith("exited with status -9:\nout of memory")
        running, _ = await start(crew, 2002)
        running.cancel()
        running, _ = await start(crew, 2003)
        for task in (running, *followers):
            task.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert all(process.poll() is not None for _, process in started)
