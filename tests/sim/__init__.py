"""Two simulated H100s, in a library that is loaded in place of libcuda and cuDNN.

The real cuDNN plans, a reference convolution executes, and convtune's kernels run as host code.
A broken rule fails its call and is listed by `violations()`. No time from here is a measurement.
"""

import ctypes
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convtune import _libraries

# In the order of Fault in reference.h.
FAULTS = (None, "wrong_band", "wrong", "unwritten", "overrun", "fail", "sticky", "out_of_memory")

_Hook = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)
# Never dropped: another thread may be inside a hook while it is replaced.
_hooks = []


class SimulatorError(RuntimeError):
    pass


class Execution(NamedTuple):
    """One run of a plan. Shapes are as cuDNN saw them, so a 1-D problem has a height of 1."""

    direction: str
    engine: int
    x_shape: tuple
    w_shape: tuple
    beta: float
    stream: int
    device: int
    workspace_bytes: int
    y_shape: tuple
    dtype: str
    knobs: tuple
    tensor_cores: bool
    multiplications: int


@dataclass(frozen=True)
class Counters:
    """Since `reset`, over both devices. `syncs` counts waits for a stream, event or context."""

    launches: Counter
    allocations: int = 0
    frees: int = 0
    held_bytes: int = 0
    peak_bytes: int = 0
    mem_info_calls: int = 0
    syncs: int = 0
    handles: int = 0
    plans_built: int = 0
    heuristic_queries: int = 0
    executions: int = 0
    memsets: int = 0


def _frozen(value):
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class Simulator:
    """Controls the library. Make one before loading it as cuDNN; all instances share one state."""

    def __init__(self, library_path, real_cudnn_path):
        self.path = str(library_path)
        self._library = ctypes.CDLL(self.path)
        description = Path(__file__).with_name("h100.json").read_text()
        _libraries.stand_in_for_driver(str(real_cudnn_path))
        self._do("open", str(real_cudnn_path), description)

    def reset(self):
        """Clear all but live allocations, registered memory, streams and graphs."""
        self._call("reset")

    def violations(self):
        return self._text("violations").split("\x1f")[:-1]

    def counters(self):
        counts, launches = json.loads(self._text("counters"))
        return Counters(Counter(launches), **counts)

    def executions(self):
        """Failed ones too. Captured ones are logged at each replay, and not before."""
        return [Execution(*entry) for entry in self._log("executions")]

    def built(self):
        """A (graph, engine, knobs) for each plan built."""
        return self._log("built")

    def listed(self):
        """A (graph, heuristic mode) for each heuristic query."""
        return self._log("listed")

    def register(self, address, nbytes, device=0):
        """Treat host memory as device memory. Ranges may repeat and overlap, and are counted."""
        self._do("register", address, nbytes, device)

    def unregister(self, address):
        self._do("unregister", address)

    def set_capacity(self, nbytes):
        """What cuMemAlloc may hold on both devices together. 2 GiB after `reset`."""
        self._call("set_capacity", nbytes)

    def create_stream(self, device=0):
        """The lowest free handle, so a destroyed stream's is reused, with a new id."""
        return self._make("create_stream", device)

    def destroy_stream(self, stream):
        self._do("destroy_stream", stream)

    def begin_capture(self, stream):
        self._do("begin_capture", stream)

    def end_capture(self, stream):
        return self._make("end_capture", stream)

    def replay(self, graph):
        """Raises SimulatorError if memory or a plan that the graph uses is gone."""
        self._do("replay", graph)

    def set_clock(self, seconds_of):
        """`seconds_of(execution)` becomes all that takes time. None restores the default."""
        self._hook("clock", seconds_of, lambda entry: seconds_of(Execution(*entry)))

    def set_fault(self, fault_of):
        """`fault_of(execution)` returns one of FAULTS."""
        self._hook("fault", fault_of, lambda entry: FAULTS.index(fault_of(Execution(*entry))))

    def set_build_failure(self, fails):
        """No plan builds for an engine number of which `fails` is true."""
        self._hook("build_failure", fails, lambda engine: bool(fails(engine)))

    def set_cudnn_version(self, version):
        """What cudnnGetVersion reports, such as 90800. The real cuDNN still plans."""
        self._call("set_cudnn_version", version)

    def skip_arithmetic(self, skip=True):
        """Keep the rules, logs and clock, but leave results unwritten and let checks pass."""
        self._call("skip_arithmetic", int(skip))

    def _call(self, name, *arguments, result=None):
        def convert(value):
            if isinstance(value, str):
                return value.encode()
            return ctypes.c_size_t(value) if hasattr(value, "__index__") else value

        function = self._library[f"sim_{name}"]
        function.restype = result
        return function(*map(convert, arguments))

    def _text(self, name, *arguments):
        return (self._call(name, *arguments, result=ctypes.c_char_p) or b"").decode()

    def _do(self, name, *arguments):
        if error := self._text(name, *arguments):
            raise SimulatorError(f"{name}: {error}")

    def _make(self, name, *arguments):
        made = ctypes.c_size_t()
        self._do(name, *arguments, ctypes.byref(made))
        return made.value

    def _log(self, name):
        return list(_frozen(json.loads(self._text("log", name))))

    def _hook(self, name, function, answer):
        def hook(text):
            # No exception can cross the C boundary, and ctypes would only print it.
            try:
                return float(answer(_frozen(json.loads(text))))
            except BaseException as error:
                self._call("log_violation", f"the {name} hook", repr(error))
                return 0.0

        _hooks.append(_Hook(hook))
        self._call("set_hook", name, _hooks[-1] if function else None)
