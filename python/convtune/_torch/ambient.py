"""Carries `override` from forward to backward where no autograd context can.

Compiled graphs and `enable()` see the two as unrelated calls, often on different threads. They
are matched by shape, and backward gets the override of the latest matching forward.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from convtune._settings import overridden

_MOST_ENTRIES = 8192
_lock = threading.Lock()
_latest: OrderedDict[Hashable, str] = OrderedDict()


def for_forward(key: Hashable) -> str:
    text = overridden.get()
    with _lock:
        _latest[key] = text
        _latest.move_to_end(key)
        if len(_latest) > _MOST_ENTRIES:
            _latest.popitem(last=False)
    return text


def for_backward(key: Hashable) -> str:
    return _latest.get(key, overridden.get())
