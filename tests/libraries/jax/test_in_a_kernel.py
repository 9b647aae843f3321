"""JAX on its CPU backend, in one kernel: importing it starts threads, after which a fork warns."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.kernel import Kernel

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
MIB = 1 << 20
SETUP = """
import sys, gpudebug, jax, jax.numpy as jnp, numpy as np
from tests.support.findings import alarms
vars(sys).update(last_exc=None, last_value=None, last_traceback=None)
get_ipython().InteractiveTB.tb = None
def mib(count):
    return jnp.ones((count * 256, 1024))
"""


@pytest.fixture(scope="module")
def started():
    two_devices = "--xla_force_host_platform_device_count=2"
    kernel = Kernel(env={"JAX_PLATFORMS": "cpu", "XLA_FLAGS": two_devices})
    kernel.first_report = (
        kernel.ok("%%trace_alloc\nimport jax").text + kernel.ok("%gpu_holders").text
    )
    kernel.first_backends = kernel.eval("list(jax._src.xla_bridge._backends)")
    # Each collection and search of the heap would go through all of JAX.
    kernel.ok("import gc; gc.freeze()")
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(started):
    started.ok(f"%reset -f{SETUP}")
    return started


def trace(kernel, code, status="ok"):
    reply = kernel.run(f"%%trace_alloc -o rec\n{code}")
    assert reply.status == status, reply.traceback
    assert "fault in gpudebug" not in reply.text
    return reply.text


def rows(kernel, table, *columns):
    """Of JAX's memory, less its scalars."""
    found = kernel.eval(f"{table}.query('allocator == \"jax\"')[{list(columns)}].values.tolist()")
    return [
        [cell // MIB if "bytes" in name else cell for name, cell in zip(columns, row, strict=True)]
        for row in found
    ]


def totals(kernel):
    (row,) = rows(kernel, "rec.summary()", "start_bytes", "peak_bytes", "end_bytes")
    return row


def test_looking_starts_no_backend(started):
    assert started.first_backends == []
    assert "fault" not in started.first_report


def test_holders_and_their_lines_need_no_recording(kernel):
    count = kernel.ok(
        "w = jnp.ones((4096, 4096))\nparams = {'layers': [jnp.zeros((2048, 1024))]}\nmib(4)"
    ).count
    text = kernel.ok("%gpu_holders").text
    assert "76.0 MiB on host" in text
    assert re.search(rf"64.0 MiB +variable +In\[{count}\] line 1, ones +w\n", text)
    assert re.search(r"8.0 MiB +variable .* line 2, zeros +params\['layers'\]\[0\]", text)
    assert re.search(rf"4.0 MiB +history .* Out\[{count}\]", text)
    kernel.ok("%gpu_release")
    assert kernel.eval("sum(each.nbytes for each in jax.live_arrays()) >> 20") == 72


def test_a_recording_has_lines_older_arrays_and_what_it_missed(kernel):
    kernel.ok("old, stays = mib(4), mib(1)")
    text = trace(kernel, "a = mib(2)\nb = (a + 1).block_until_ready()\ndel old\na.delete()")
    assert totals(kernel) == [5, 9, 3]
    lines = rows(kernel, "rec.by_line()", "source", "peak_bytes", "end_bytes")
    assert ["b = (a + 1).block_until_ready()", 2, 2] in lines
    assert ["return jnp.ones((count * 256, 1024))", 2, 0] in lines
    assert "temporaries inside jit are not seen" in text
    kernel.ok("rec.save('jax.gpudebug'); rec = gpudebug.load('jax.gpudebug')")
    assert totals(kernel) == [5, 9, 3]
    assert "inside jit" not in trace(kernel, "c = np.ones(10)")


def test_memory_that_is_shared_counts_once(kernel):
    trace(
        kernel,
        "w = mib(4)\n"
        "same, view = jax.device_put(w), np.asarray(w)\n"
        "halves = jax.NamedSharding(jax.make_mesh((2,), ('i',)), jax.sharding.PartitionSpec('i'))\n"
        "spread = jax.device_put(mib(2), halves).block_until_ready()\n"
        "shards = [each.data for each in spread.addressable_shards]\n"
        "raw = np.zeros((1 << 20) + 64, 'u1')\n"
        "lent = jnp.from_dlpack(raw[-raw.ctypes.data % 64 :][: 1 << 20])",
    )
    assert totals(kernel)[2] == 6
    assert rows(kernel, "gpudebug.holders().query('nbytes > 999')", "nbytes") == [[4], [1], [1]]


def test_growth_names_its_line_and_holder(kernel):
    kernel.ok("step = jax.jit(lambda x: x + 1); x = mib(1)")
    text = trace(kernel, "seen = []\nfor _ in range(20):\n    x = step(x)\n    seen.append(x)")
    assert "line 4 has added 20.0 MiB in 20 arrays on host" in text
    assert "Held by seen[*]" in text


@pytest.mark.parametrize("passes", [20, 400])
def test_healthy_loops_are_quiet(kernel, passes):
    kernel.ok(
        "update = jax.jit(lambda xs: ([x + 1 for x in xs], xs[0][0, 0]), donate_argnums=0)\n"
        "state, x = [mib(1) + i for i in range(4)], mib(1)"
    )
    trace(
        kernel,
        "losses, window = [], []\n"
        f"for _ in range({passes}):\n"
        "    state, loss = update(state)\n"
        "    losses.append(loss)\n"
        "    window = [*window[-2:], x + loss]",
    )
    assert kernel.eval("alarms(rec)") == []
    assert totals(kernel)[::2] == [5, 8]
    assert kernel.eval("float(losses[-1])") == passes


def test_sampling_keeps_nothing_alive_and_lets_any_thread_donate(kernel):
    trace(
        kernel,
        "import weakref\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "step = jax.jit(lambda x: x + 1, donate_argnums=0)\n"
        "def count(_):\n"
        "    x = jnp.zeros(1000)\n"
        "    for _ in range(500):\n"
        "        before = weakref.ref(x)\n"
        "        x = step(x)\n"
        "        assert before() is None\n"
        "    return int(x[0])\n"
        "with ThreadPoolExecutor(2) as threads:\n"
        "    others = threads.map(count, range(2))\n"
        "    counts = [count(0), *others]",
    )
    assert kernel.eval("counts") == [500] * 3


def test_a_request_beyond_the_host_gets_a_verdict(kernel):
    text = trace(kernel, "jnp.ones((1 << 24, 1 << 24)).block_until_ready()", "error")
    assert "Out of host memory on line 2: asked for 1.0 PiB" in text
    assert "It can never fit" in text
    assert totals(kernel) == [0, 0, 0]


def test_the_c_refuses_wrong_arguments(kernel):
    kernel.ok(
        "import pytest\n"
        "from gpudebug.capture import session\n"
        "from gpudebug.libraries.jax import _turnover\n"
        "code = mib.__code__\n"
        "with gpudebug.record():\n"
        "    recorder = session.active[-1].recorder\n"
        "    for function, *arguments in [\n"
        "        (_turnover.watch, type('Plain', (), {}), print),\n"
        "        (_turnover.watch, type(jnp.ones(1)), None),\n"
        "        (_turnover.watch, list, print),\n"
        "        (recorder.stack_id, [code], []),\n"
        "        (recorder.stack_id, [1], [0]),\n"
        "        (recorder.stack_id, [code], [10**6]),\n"
        "        (recorder.record_sampled, 9, 0, 1, 1, -1),\n"
        "        (recorder.record_sampled, 1, 0, 1, 1, 10**6),\n"
        "    ]:\n"
        "        pytest.raises((TypeError, ValueError), function, *arguments)"
    )


def test_the_manuals_example_gives_its_output(kernel):
    page = (Path(__file__).parents[3] / "docs/jax.md").read_text()
    code, output = re.findall(r"^```(?:py)?\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)[:2]
    text = re.sub(r"In\[\d+\]", "In[2]", kernel.ok(code).text)
    assert " ".join(output.split()) in " ".join(text.split())


class TestOnAPretendGpu:
    @pytest.fixture
    def gpu(self, kernel):
        kernel.ok(
            "from tests.support import jax_on_host\n"
            "pretence = jax_on_host.installed()\n"
            "pool = pretence.__enter__()"
        )
        yield kernel
        kernel.ok("pretence.__exit__(None, None, None)")

    def test_the_pool_its_setting_and_the_counters_peak_are_named(self, gpu):
        text = trace(
            gpu,
            "w = mib(16)\npool.temporary_bytes = 100 << 20\npool.stats()\npool.temporary_bytes = 0",
        )
        assert "JAX preallocated 300.0 MiB of cuda:0" in text
        assert "counter peaked at 116.0 MiB on cuda:0, and its sampled arrays at 16.0 MiB" in text
        sheet = gpu.ok("%gpu_holders").text
        assert "400.0 MiB = 16.0 MiB in use + 284.0 MiB cached + 8.0 MiB outside any pool" in sheet
        assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in sheet

    def test_a_full_pool_is_told_from_a_full_gpu(self, gpu):
        text = trace(gpu, "kept = mib(16)\npool.refuse('290.00MiB')", "error")
        assert "asked for 290.0 MiB, 284.0 MiB free under a limit of 300.0 MiB" in text
        assert "XLA_CLIENT_MEM_FRACTION=0.9" in text
        assert "donate_argnums" in trace(gpu, "pool.refuse('100.00MiB')", "error")

    @pytest.mark.examples
    def test_the_pool_is_blamed_when_cupy_runs_out(self, gpu):
        if not importlib.util.find_spec("cupy"):
            pytest.skip("needs CuPy")
        gpu.ok("from tests.support import cuda_on_host\nhost = cuda_on_host.install_unless_real()")
        if gpu.eval("host is None"):
            pytest.skip("needs the pretend machine")
        gpu.ok("import cupy\nhost.capacity[0] = 92 << 20\nw = mib(16)")
        text = trace(gpu, "cupy.empty(150 << 20, 'u1')", "error")
        assert "JAX's pool holds 284.0 MiB idle, which no other pool can use" in text
        assert "Next: restart with XLA_PYTHON_CLIENT_PREALLOCATE=false" in text
