"""What a tap keeps alive, with RMM's real C++. A mistake here crashes, hence the processes."""

import pytest

from tests.support.subprocesses import run_python

pytest.importorskip("rmm")
pytestmark = pytest.mark.cupy  # so that `make test-gpu` runs them too

PRELUDE = """
        import gc, sys, weakref, gpudebug, rmm
        from tests.support.rmm_on_host import CppBuffer, TorchBlock, base_resource

        class Pool(rmm.mr.StatisticsResourceAdaptor):
            pass

        base = base_resource()

        def new_pool():
            rmm.mr.set_current_device_resource(Pool(base))
            return weakref.ref(rmm.mr.get_current_device_resource())

        def used(pool):
            return pool().allocation_counts.current_bytes

        def allocations(rec):
            return list(rec.events.query("allocator == 'rmm' and action == 'allocate'").nbytes)
"""


def test_cpp_uses_a_tap_after_the_recording_and_a_replaced_pool_is_let_go():
    run_python(f"""{PRELUDE}
        # A C++ buffer is freed, or first filled, long after the recording.
        pool = new_pool()
        with gpudebug.record() as rec:
            full, empty = CppBuffer(512), CppBuffer(0)
        gc.collect()
        assert (allocations(rec), used(pool)) == ([512], 512)
        full.destroy()
        empty.allocate(256)
        assert used(pool) == 256
        with gpudebug.record() as rec:
            CppBuffer(128).destroy()
        assert allocations(rec) == [128]

        # Its pool stays until it is freed, and no longer.
        new_pool()
        assert used(pool) == 256
        empty.destroy()
        assert pool() is None

        # The tap's last owner in Python is garbage in a cycle.
        pool = new_pool()
        with gpudebug.record():
            buffer, cycle = CppBuffer(512), [rmm.DeviceBuffer(size=64)]
        cycle.append(cycle)
        del cycle
        gc.collect()
        buffer.destroy()
        assert used(pool) == 0

        # PyTorch frees through whatever is current: around the tap, and through a later one.
        with gpudebug.record() as rec:
            first, second = TorchBlock(1024), TorchBlock(2048)
        assert allocations(rec) == [1024, 2048]
        first.destroy()
        with gpudebug.record():
            buffer = CppBuffer(512)
            second.destroy()
        new_pool()
        assert used(pool) == 512
        buffer.destroy()
        assert pool() is None

        # So does an allocator that is written in Python.
        pool, current = new_pool(), rmm.mr.get_current_device_resource
        with gpudebug.record() as rec:
            address = current().allocate(256)
        current().deallocate(address, 256)
        new_pool()
        assert (allocations(rec), pool()) == ([256], None)

        with gpudebug.record():
            at_exit = rmm.DeviceBuffer(size=64)
    """)


def test_old_cuml_is_left_untapped(tmp_path):
    (tmp_path / "cuml").mkdir()
    (tmp_path / "cuml/__init__.py").write_text("import rmm\nfrom cuml._version import __version__")
    (tmp_path / "cuml/_version.py").write_text("__version__ = '25.08.00'")
    run_python(f"""{PRELUDE}
        def is_noted(rec):
            notes = rec.findings.query("kind == 'not_checked'").message
            return notes.str.contains("cuML 25.08.00").any()

        sys.path.append({str(tmp_path)!r})
        pool = new_pool()
        with gpudebug.record() as rec:
            CppBuffer(512).destroy()
            import cuml
            CppBuffer(256).destroy()
        assert allocations(rec) == [512] and is_noted(rec)
        with gpudebug.record() as rec:
            pool = new_pool()
            assert rmm.pylibrmm.memory_resource.get_current_device_resource() is pool()
        assert is_noted(rec)

        cuml._version.__version__ = "25.10.00"
        with gpudebug.record() as rec:
            CppBuffer(128).destroy()
        assert allocations(rec) == [128] and not is_noted(rec)
    """)
