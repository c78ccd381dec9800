"""Shares searches through torch.distributed's store. No collective is used, so no rank can hang."""

import contextlib
import datetime
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from convtune import _native
from convtune._errors import FormatError
from convtune._saved.format import Saved, decode, digest, encode

_BEAT_SECONDS = 0.25
# A searcher that is silent for this long is taken for dead. A wrong guess costs one more search.
_SILENCE_SECONDS = 4.0
_LONGEST_WAIT_SECONDS = 60.0
_STORE_TIMEOUT = datetime.timedelta(seconds=10)

_lock = threading.Lock()
# The process group's store, and our own connection to it, which is None once it has failed.
_connection: tuple[Any, Any] = (None, None)


def _store() -> Any:
    global _connection
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    default = distributed.distributed_c10d._get_default_store()
    with _lock:
        if _connection[0] is not default:
            _connection = (default, None)
            # The group's own connection may be held by a blocking call, and has a long timeout.
            own = default.clone()
            own.set_timeout(_STORE_TIMEOUT)
            _connection = (default, distributed.PrefixStore("convtune", own))
        return _connection[1]


@contextlib.contextmanager
def _surviving_the_store() -> Iterator[None]:
    global _connection
    try:
        yield
    except (RuntimeError, FormatError) as error:
        _connection = (_connection[0], None)
        cause = str(error).partition("\n")[0]
        message = f"This rank now searches alone, because the shared store failed: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def _beating(store: Any, key: str) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while not done.wait(_BEAT_SECONDS):
                store.add(f"{key}/beats", 1)

    thread = threading.Thread(target=beat, name="convtune-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _wait_or_claim(store: Any, key: str) -> bytes | None:
    """Another rank's result, or None when this rank is the one to search."""
    me = uuid.uuid4().hex
    give_up = time.monotonic() + _LONGEST_WAIT_SECONDS
    turn, beats, heard = 0, 0, time.monotonic()
    while not store.check([key]):
        now = time.monotonic()
        if now > give_up or store.compare_set(f"{key}/turn{turn}", "", me) == me.encode():
            return None
        if (latest := store.add(f"{key}/beats", 0)) != beats:
            beats, heard = latest, now
        elif now - heard > _SILENCE_SECONDS:
            turn, heard = turn + 1, now
        time.sleep(0.01)
    return bytes(store.get(key))


def share(
    environment: str, problem: _native.Problem, scope: str, search: Callable[[], Saved]
) -> Saved | None:
    """The job's record, if another rank made it. Calls `search` if it is this rank's turn."""
    key = digest(environment, problem, scope)
    claimed = None
    with _surviving_the_store():
        if (store := _store()) is not None:
            if theirs := _wait_or_claim(store, key):
                return decode(theirs)[0]
            claimed = store
    if claimed is None:
        return None
    with _beating(claimed, key):
        ours = encode([search()])
    with _surviving_the_store():
        # The first result published stands, so ranks agree even if two of them searched.
        if (first := bytes(claimed.compare_set(key, "", ours))) != ours:
            return decode(first)[0]
    return None
