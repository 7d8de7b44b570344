import asyncio
import os
import signal
from pathlib import Path

import pytest

from hpc_rl.host.children import kill_subprocesses_on_failure
from hpc_rl.lm.rewards.functions import RewardSetup
from hpc_rl.lm.rewards.pool import RewardError, RewardPool
from hpc_rl.lm.sample import Sample
from tests.lm.waiting import is_gone, until

USER_CODE = Path(__file__).parent.with_name("user_code.py")


class Pool(RewardPool):
    async def score(self, samples):
        return [score.total for score in await super().score(samples)]


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def start(run):
    pools = []

    def start(name, size=2, **kwargs):
        setup = RewardSetup(name if name == "math" else f"{USER_CODE}:{name}", kwargs)
        pools.append(Pool(setup, size))
        run(pools[-1].start())
        return pools[-1]

    yield start
    for pool in pools:
        pool.close()


def saying(*responses, label=None):
    return [Sample(response=response, label=label) for response in responses]


def test_a_reward_keeps_its_state_and_may_print(run, start):
    assert run(start("obedient", scale=10).score(saying("a", "b", "c" * 10**6))) == [10, 20, 30]


def test_math_verify_works_in_a_reward_process(run, start):
    assert run(start("math", 1).score(saying(r"\boxed{0.5}", "3", label="1/2"))) == [1, 0]


def test_a_reward_that_gives_no_score_raises_and_the_pool_goes_on(run, start):
    pool = start("obedient")
    for response, message in {
        "raise": r"(?s)user_code.py.*in obedient.*KeyError: .the user's mistake",
        "exit": "SystemExit",
        "nan": "finite number, but it was nan",
        "none": "finite number, but it was None",
        "die": "died with status 7",
    }.items():
        with pytest.raises(RewardError, match=message):
            run(pool.score(saying("fine", response)))
    assert run(pool.score(saying("fine"))) == [1]


def test_a_reward_that_does_not_load_fails_the_start(start):
    with pytest.raises(RewardError, match='defines no "absent"'):
        start("absent")


def test_a_hung_reward_delays_no_other_and_dies_with_its_children(run, start, tmp_path):
    pool, pid_file = start("obedient"), tmp_path / "pids"

    async def scenario():
        hung = asyncio.create_task(pool.score(saying("hang", "hang", "hang", label=pid_file)))
        await until(lambda: pid_file.exists() and pid_file.read_text())
        assert await pool.score(saying("fine")) == [1]
        hung.cancel()
        await until(lambda: all(is_gone(int(pid)) for pid in pid_file.read_text().split()))
        assert await pool.score(saying("fine")) == [2]

    run(scenario())


def test_async_rewards_run_together_in_one_process(run, start):
    assert run(start("waiting_for_others", 1).score(saying(*"abcde", label=5))) == [5] * 5


def test_cancelling_an_async_reward_does_not_fail_its_neighbours(run, start, tmp_path):
    pool = start("gated", 1)

    async def scenario():
        hung = asyncio.create_task(pool.score(saying("", label=tmp_path / "never")))
        neighbour = asyncio.create_task(pool.score(saying("", label=tmp_path / "later")))
        await until(lambda: len(list(tmp_path.iterdir())) == 2)
        pid = int(next(tmp_path.iterdir()).suffix[1:])
        hung.cancel()
        await until(lambda: is_gone(pid))
        (tmp_path / "later").touch()
        assert await neighbour != [pid]

    run(scenario())


def test_job_signals_end_only_the_rewards_own_children(run, start):
    pool = start("obedient", 1)
    [pid] = run(pool.score(saying("pid")))
    for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT):
        os.kill(int(pid), number)
    assert run(pool.score(saying("pid", "terminate"))) == [pid, -signal.SIGTERM]
    pool.close()
    assert is_gone(int(pid))


def test_files_in_the_working_directory_shadow_no_library(run, start, tmp_path, monkeypatch):
    for name in ("numbers", "random", "msgspec", "asyncio"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    assert run(start("obedient").score(saying("fine"))) == [1]


def test_a_failed_rollout_leaves_the_shared_process_that_it_caused(run, start):
    pool = start("obedient", 1)
    pool.close()

    async def rollout():
        with kill_subprocesses_on_failure():
            pids.extend(await pool.score(saying("pid")))
            raise KeyError

    pids = []
    with pytest.raises(KeyError):
        run(rollout())
    assert run(pool.score(saying("pid"))) == pids
