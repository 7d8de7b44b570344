"""The replica that a trainer rank forks onto the trainer's own GPUs."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from hpc_rl.cluster.inside import Place
from hpc_rl.cluster.local import here
from hpc_rl.roles.brood import POLL_SECONDS, Berth, Brood
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.backend import parse_backend
from hpc_rl.spec.job import Job


@contextmanager
def colocated_replicas(run: RunDir, job: Job, place: Place) -> Iterator[None]:
    """Every rank enters it, whatever the layout. Replica i is forked by rank i * tp."""
    tp = parse_backend(job.rollout.backend).tp
    if job.cluster.layout != "colocated" or place.rank % tp:
        yield
        return
    berth = Berth({"CUDA_VISIBLE_DEVICES": ",".join(gpus_of(place, tp, here().gpus))})
    brood, leaving = Brood(run, place, {place.rank // tp: berth}), threading.Event()

    def tend() -> None:
        with closing(brood):
            while not leaving.is_set():
                brood.tend()
                leaving.wait(POLL_SECONDS)

    tending = threading.Thread(target=tend, name="hpc-rl replicas", daemon=True)
    tending.start()
    try:
        yield
    finally:
        leaving.set()
        tending.join()


def gpus_of(place: Place, tp: int, visible: list[str]) -> list[str]:
    """Those of this rank and the next ones. A rank that Slurm has bound sees only its own."""
    return [visible[(place.local_rank + n) % len(visible)] for n in range(tp)] if visible else []
