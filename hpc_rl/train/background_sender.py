"""A thread that works during the next step, with its own connection to the controller."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.messages import describe_error
from hpc_rl.rollout.protocol.requests import BackgroundFailure, FromBackground
from hpc_rl.rollout.protocol.wire import Disconnected


class BackgroundSender:
    """Runs slow work, and sends its result to the controller. `failure` begins an error's text."""

    def __init__(self, controller: ControllerClient, failure: str) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="background")
        self._connect = controller.connect_again
        self._failure = failure
        self._controller: ControllerClient | None = None
        self._last: Future[None] | None = None

    def send(self, work: Callable[[], FromBackground]) -> None:
        self._last = self.thread.submit(self._send, work)

    def wait(self) -> None:
        """Until the controller has acted on the last result."""
        if self._last:
            self._last.result()

    def close(self) -> None:
        self.thread.submit(self._disconnect)
        self.thread.shutdown()

    def _send(self, work: Callable[[], FromBackground]) -> None:
        """A failure goes to the controller too: the trainer may be waiting for a batch."""
        try:
            result = work()
        except Exception as error:
            result = BackgroundFailure(f"{self._failure}:\n{describe_error(error)}")
        self._controller = self._controller or self._connect()
        self._controller.tell(result)

    def _disconnect(self) -> None:
        if self._controller:
            with suppress(Disconnected):
                self._controller.close()
