"""A connection to torch.distributed's store that can fail, but cannot hang."""

import datetime
import os
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

ANSWER_SECONDS = 10.0

_T = TypeVar("_T")


class StoreFailed(Exception):
    """The user has been warned, and this rank goes on alone."""


class Connection:
    def __init__(self, distributed: Any, default: Any) -> None:
        self.default, self.process, self.failed = default, os.getpid(), False
        self._distributed = distributed
        self._store: Any = None

    def _open(self) -> Any:
        if self._store is None:
            # The group's own connection may be held by a blocking call.
            own = self.default.clone()
            own.set_timeout(datetime.timedelta(seconds=ANSWER_SECONDS))
            self._store = self._distributed.PrefixStore("convtune", own)
        return self._store

    def ask(self, request: Callable[[Any], _T]) -> _T:
        """Runs `request(store)` on a thread that can be left behind.

        Torch retries a dead host for many minutes, and waits for a silent one for ever.
        """
        if self.failed:
            raise StoreFailed
        answer: Future[_T] = Future()

        def run() -> None:
            try:
                answer.set_result(request(self._open()))
            except Exception as error:
                answer.set_exception(error)

        thread = threading.Thread(target=run, name="convtune-store", daemon=True)
        thread.start()
        thread.join(ANSWER_SECONDS)
        if answer.done() and answer.exception() is None:
            return answer.result()
        cause = str(answer.exception()) if answer.done() else f"no answer in {ANSWER_SECONDS:g} s"
        if not self.failed:
            self.failed = True
            first_line = cause.partition("\n")[0]
            message = f"This rank now searches alone, because the shared store failed: {first_line}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise StoreFailed


_current: Connection | None = None


def connection() -> Connection | None:
    """None outside a process group."""
    global _current
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    default = distributed.distributed_c10d._get_default_store()
    # A forked child must not speak on its parent's socket.
    if not _current or _current.default is not default or _current.process != os.getpid():
        _current = Connection(distributed, default)
    return _current
