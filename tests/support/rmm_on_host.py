"""Runs the real RMM wheel with no GPU, over a resource that hands out made-up addresses."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import re
from pathlib import Path

from tests.support import cuda_on_host


class HostResource:
    def __init__(self, capacity):
        self.capacity = capacity
        self.live = {}
        self._addresses = itertools.count(1 << 44, 1 << 32)

    def allocate(self, nbytes, stream):
        if sum(self.live.values()) + nbytes > self.capacity:
            raise MemoryError("the pretend device is full")
        self.live[address := next(self._addresses)] = nbytes
        return address

    def deallocate(self, address, nbytes, stream):
        assert self.live.pop(address) == nbytes


def base_resource(capacity=1 << 30):
    """A new bottom for a stack of resources: the driver's under `make test-gpu`."""
    import rmm
    from rmm.pylibrmm.memory_resource import _memory_resource

    if cuda_on_host.on_real_device():
        return rmm.mr.CudaMemoryResource()
    _memory_resource.getDevice = lambda: 0
    host = HostResource(capacity)
    return rmm.mr.CallbackMemoryResource(host.allocate, host.deallocate)


class CppBuffer:
    """An `rmm::device_buffer` that only C++ holds, as inside one of cuML's models."""

    def __init__(self, nbytes):
        self._this = ctypes.create_string_buffer(256)
        with _cpp_sees_device_zero():
            _buffer_method("C1Ev")(self._this)
        self.allocate(nbytes)

    def allocate(self, nbytes):
        """For an empty buffer. `resize` would copy, which needs a driver."""
        _buffer_method("14allocate_async")(self._this, ctypes.c_size_t(nbytes))

    def destroy(self):
        _buffer_method("D1Ev")(self._this)


class TorchBlock:
    """A block from the two functions that RMM gives to PyTorch as its allocator."""

    def __init__(self, nbytes):
        import rmm

        self._library = ctypes.CDLL(Path(rmm.__file__).parent / "librmm" / "_torch_allocator.so")
        self._library.allocate.restype = ctypes.c_void_p
        self._arguments = (ctypes.c_size_t(nbytes), _cpp_device(), None)
        importlib.import_module("rmm.allocators.torch")
        with _cpp_sees_device_zero():
            self._address = ctypes.c_void_p(self._library.allocate(*self._arguments))

    def destroy(self):
        with _cpp_sees_device_zero():
            self._library.deallocate(self._address, *self._arguments)


@functools.cache
def _buffer_method(mangled_start):
    """Its full symbol has RMM's version in it, and the types of the arguments."""
    import librmm

    path = Path(librmm.__file__).parent / "lib64" / "librmm.so"
    pattern = rf"\0(_ZN3rmm(?:\d+_RMM_\d+_\d+)?13device_buffer{mangled_start}\w*)"
    return ctypes.CDLL(path)[re.search(pattern.encode(), path.read_bytes())[1].decode()]


def _cpp_device():
    """With no driver, RMM's C++ takes the current device to be -1."""
    return 0 if cuda_on_host.on_real_device() else -1


@contextlib.contextmanager
def _cpp_sees_device_zero():
    """It leaves an entry for device -1 in RMM's table, so use it in a process of its own."""
    from rmm.pylibrmm import memory_resource as table

    table.set_per_device_resource(_cpp_device(), table.get_per_device_resource(0))
    yield
    if _cpp_device() < 0:
        table.set_per_device_resource(-1, table.CudaMemoryResource())
