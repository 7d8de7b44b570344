"""A thread beside the training step, with a connection of its own to the controller."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import BackgroundFailure, FromBackground
from hpc_rl.rollout.protocol.wire import Disconnected
from hpc_rl.rollout.replica.actor_supervisor import describe_error


class BackgroundSender:
    """`failure` says what has gone wrong if an errand raises."""

    def __init__(self, link: ControllerClient, failure: str) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="courier")
        self._dial = link.sibling
        self._failure = failure
        self._link: ControllerClient | None = None
        self._delivery: Future[None] | None = None

    def send(self, errand: Callable[[], FromBackground]) -> None:
        """Run it after the thread's other work, and tell the controller its result."""
        self._delivery = self.thread.submit(self._deliver, errand)

    def wait(self) -> None:
        """Until the controller has acted on the last errand."""
        if self._delivery:
            self._delivery.result()

    def close(self) -> None:
        self.thread.submit(self._hang_up)
        self.thread.shutdown()

    def _deliver(self, errand: Callable[[], FromBackground]) -> None:
        """A failure goes to the controller too: the trainer may be waiting for a batch."""
        try:
            news = errand()
        except Exception as error:
            news = BackgroundFailure(f"{self._failure}:\n{describe_error(error)}")
        self._link = self._link or self._dial()
        self._link.tell(news)

    def _hang_up(self) -> None:
        if self._link:
            with suppress(Disconnected):
                self._link.close()
