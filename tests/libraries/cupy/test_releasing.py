import pytest

import gpudebug

MIB = 1 << 20


@pytest.mark.examples
def test_releasing_another_gpus_memory_makes_no_context_on_the_current_one(cp, host_cuda):
    class Plan:
        gpus = None

        def __del__(self):  # as CuPy's own plans do
            cp.cuda.runtime.setDevice(cp.cuda.runtime.getDevice())

    gpudebug.release()
    with cp.cuda.Device(1):
        plan, plans = Plan(), cp.fft.config.get_plan_cache()
        plan.work_area = cp.cuda.alloc(MIB)
        plans[(1,)] = plan
        del plan, plans
        cp.empty(MIB, "u1")
        cp.get_default_pinned_memory_pool().malloc(MIB)
    used_bytes = host_cuda.used(1)
    host_cuda.contexts.clear()
    assert gpudebug.release().returned_bytes == used_bytes - host_cuda.used(1) == 2 * MIB
    assert cp.get_default_pinned_memory_pool().n_free_blocks() == 0
    assert (host_cuda.contexts, cp.cuda.runtime.getDevice()) == ({1}, 0)
