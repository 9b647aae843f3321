"""Runs the real RMM wheel with no GPU, over a resource that hands out made-up addresses."""

import itertools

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
