"""The connected replicas of served models. They take no tasks and no weights."""

from collections.abc import Callable, Collection

from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.heartbeat import ServedInfo


class ServedReplica:
    """What the controller knows of one of them."""

    def __init__(self, hello: messages.Hello) -> None:
        assert hello.served
        self.hello = hello
        self.name, self.address = hello.served.name, hello.served.address
        self.is_ready = hello.device is not None
        self.draining = False


class ServedPool:
    """Tracks them from their messages. Callers find them through the heartbeat."""

    def __init__(self, names: Collection[str], event: Callable[..., None]) -> None:
        self.replicas: dict[tuple[str, int], ServedReplica] = {}
        # Those that have answered their first call, until the job monitor takes them.
        self.first_results: list[messages.Hello] = []
        self._names = names
        self._event = event

    def join(self, hello: messages.Hello) -> ServedReplica:
        replica = ServedReplica(hello)
        self.replicas[replica.name, hello.index] = replica
        self._report("served_joined", replica, host=hello.host, job=hello.job_id)
        return replica

    def leave(self, replica: ServedReplica, why: str) -> None:
        if self.replicas.get(key := (replica.name, replica.hello.index)) is replica:
            del self.replicas[key]
            self._report("served_left" if replica.draining else "served_lost", replica, reason=why)

    def receive(self, replica: ServedReplica, message: messages.FromReplica) -> None:
        match message:
            case messages.EngineReady():
                replica.is_ready = True
            case messages.ActorCrashed(error):
                replica.is_ready = False
                self._report("served_broken", replica, error=error)
            case messages.Draining():
                replica.draining = True
            case messages.FirstAnswer():
                self.first_results.append(replica.hello)

    def without_replica(self) -> set[str]:
        return set(self._names) - {each.name for each in self.replicas.values()}

    def describe(self) -> list[ServedInfo]:
        return [
            ServedInfo(name, index, r.hello.host, r.hello.pid, r.is_ready, r.address)
            for (name, index), r in sorted(self.replicas.items())
        ]

    def _report(self, event: str, replica: ServedReplica, **details: object) -> None:
        self._event(event, model=replica.name, index=replica.hello.index, **details)
