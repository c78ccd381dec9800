"""The little of CuPy that convtune uses, over NumPy arrays that the simulated device can see."""

import types
import weakref

import numpy as np


class Device:
    id = 0

    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


class ndarray(np.ndarray):
    device = Device()

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)


def make(simulator):
    cupy = types.ModuleType("cupy")
    cupy.stream = types.SimpleNamespace(ptr=0, is_capturing=lambda: False)

    def empty(shape, dtype):
        owner = np.empty(shape, dtype)
        if owner.size:
            simulator.register(owner.ctypes.data, owner.nbytes)
            weakref.finalize(owner, simulator.unregister, owner.ctypes.data)
        return owner.view(ndarray)

    def asarray(values):
        array = empty(values.shape, values.dtype)
        array[...] = values
        return array

    cupy.ndarray, cupy.empty, cupy.asarray = ndarray, empty, asarray
    cupy.zeros = lambda shape, dtype: asarray(np.zeros(shape, dtype))
    cupy.ascontiguousarray = lambda array: array if array.flags.c_contiguous else asarray(array)
    cupy.cuda = types.SimpleNamespace(get_current_stream=lambda: cupy.stream, Device=Device)
    cupy.get_default_memory_pool = lambda: types.SimpleNamespace(free_all_blocks=lambda: None)
    return cupy
