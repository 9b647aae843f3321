"""The ways in which notebook users lose memory, each through a real kernel."""

import re

import pytest

pytestmark = pytest.mark.examples


def test_the_saved_traceback_keeps_every_frames_arrays(gpu_notebook):
    nb = gpu_notebook
    nb.ok("""
        pool.set_limit(100 * M)
        def forward():
            h, attn = gpu(60), gpu(30)
            return gpu(50)
    """)
    failed = nb.run("forward()")  # untraced
    assert "OutOfMemoryError" in failed.error
    cell = f"In[{failed.count}]"
    text = nb.ok("%gpu_holders").stdout
    assert f"90.0 MiB is held only by an error: traceback of {cell}, forward(): h, attn" in text
    assert f"Next: %gpu_release (frees 90.0 MiB; ends %debug for {cell})" in text
    text = nb.ok("%gpu_release").stdout
    assert "released 90.0 MiB of arrays; 90.0 MiB came back to the driver" in text
    assert f"%debug no longer works for {cell}" in text
    assert nb.eval("pool.total_bytes()") == 0
    nb.ok("x = gpu(99)")


def test_displayed_arrays_pile_up(gpu_notebook):
    nb = gpu_notebook
    first, second = (nb.ok(f"cp.zeros({n} * M, 'u1')").count for n in (3, 2))
    assert nb.holders() == [(3, "history", f"Out[{first}]"), (2, "history", f"Out[{second}]")]
    text = nb.ok("%gpu_release").stdout
    assert f"5.0 MiB was held only by notebook history: Out[{first}], __, Out[{second}], _" in text
    assert "5.0 MiB came back" in text
    assert nb.eval("pool.total_bytes()") == 0


def test_clearing_the_output_history_is_not_enough(notebook):
    notebook.ok("host(3).view('u1')")
    notebook.ok("Out.clear(); del _; gc.collect();")
    assert [row[:2] for row in notebook.holders()] == [(3, "history")]
    notebook.ok("%gpu_release")
    assert notebook.holders() == []


def test_memory_grows_each_time_one_cell_is_run_again(gpu_notebook):
    counts = []
    for _ in range(3):
        text = gpu_notebook.trace("x = cp.zeros(4 * M, 'u1')\nx", cell_id="displayed")
        counts.append(gpu_notebook.count)
    assert text.startswith(
        "This is the third run of this cell, and 8.0 MiB that runs 1 and 2 made is still held by "
    )
    assert all(f"Out[{count}]" in text for count in counts[:2])
    assert "Next: %gpu_release (frees 8.0 MiB)" in text


def test_memory_stays_in_use_after_del_flush_and_collection(gpu_notebook):
    gpu_notebook.ok("""
        x = gpu(40)
        callbacks = [(lambda kept: lambda: kept)(x)]
        del x; pool.free_all_blocks(); gc.collect();
    """)
    text = gpu_notebook.ok("%gpu_release").stdout
    assert (
        "40.0 MiB is in use, not cached, so it stays; held by callbacks[0].<closure kept>" in text
    )
    assert gpu_notebook.eval("pool.used_bytes()") == 40 << 20


_WITH_NVML = """
import contextlib, os
from tests.support import fake_nvml
own = lambda: host_cuda.used() + {context} * M
card = fake_nvml.Card(
    total=host_cuda.capacity[0] + ({context} + {other}) * M,
    used=lambda: own() + {other} * M,
    processes=lambda: {{os.getpid(): own()}} | ({{4242: {other} * M}} if {other} else {{}}),
)
nvml = contextlib.ExitStack()
machine = nvml.enter_context(fake_nvml.installed(card))
machine.cuda = machine.contexts = [card]
"""


@pytest.fixture
def with_nvml(small_gpu):
    yield lambda context=0, other=0: small_gpu.ok(_WITH_NVML.format(context=context, other=other))
    small_gpu.ok("nvml.close();")


def test_nvidia_smi_does_not_fall_to_zero(small_gpu, with_nvml):
    with_nvml(context=512)
    small_gpu.ok("gpu(100); pool.free_all_blocks()")
    assert small_gpu.ok("%gpu_holders").stdout.splitlines() == [
        "cuda:0  1.5 GiB = 0 B in use + 0 B cached "
        "+ 512.0 MiB outside any pool (context and libraries) + 1.0 GiB free",
        "No arrays are alive.",
    ]


def test_memory_stays_after_every_array_of_an_fft_is_gone(gpu_notebook):
    # CuPy's own cache, with a stand-in for the plan: cuFFT needs a device.
    gpu_notebook.trace("""
        class Plan: gpus = None
        plan = Plan()
        plan.work_area = cp.cuda.alloc(16 * M)
        cp.fft.config.get_plan_cache()[(1,)] = plan
        del plan
    """)
    text = gpu_notebook.ok("%gpu_holders").stdout
    assert re.search(rf"16.0 MiB +cache +In\[{gpu_notebook.count}\] line 4 +cuFFT plan cache", text)
    assert "16.0 MiB came back" in gpu_notebook.ok("%gpu_release").stdout
    assert gpu_notebook.eval("cp.fft.config.get_plan_cache().get_curr_size()") == 0


def test_cached_blocks_belong_to_other_streams(gpu_notebook):
    text = gpu_notebook.trace("""
        streams = [cp.cuda.Stream() for _ in range(12)]
        for stream in streams:
            with stream:
                gpu(5)
        del streams, stream
    """)
    assert "cuda:0: 60.0 MiB is cached for 12 other streams" in text
    assert "60.0 MiB is cached for 12 other streams" in gpu_notebook.ok("%gpu_holders").stdout
    assert "60.0 MiB came back" in gpu_notebook.ok("%gpu_release").stdout


def test_an_array_fits_in_step_1_and_fails_in_step_2(gpu_notebook):
    text = gpu_notebook.trace(
        """
        pool.set_limit(150 * M)
        for step in range(2):
            gpu(100)
            state = gpu(4)
        """,
        status="error",
    )
    assert text.startswith("Out of memory on line 4: asked for 100.0 MiB, 50.0 MiB free under a")
    assert "fragmentation" in text
    assert "A 100.0 MiB segment is 96% empty, pinned by 4.0 MiB from line 5 (state)" in text


def test_a_slice_of_each_batch_keeps_each_batch(gpu_notebook):
    text = gpu_notebook.trace("""
        features = []
        for _ in range(40):
            batch = gpu(2)
            features.append(batch[:1024])
        del batch
    """)
    assert "Held by features[*] (40 views that show 40.0 KiB; copy them)" in text
    assert "they show 40.0 KiB and keep 80.0 MiB alive" in text


def test_an_object_outlives_del_through_a_cycle(gpu_notebook):
    gpu_notebook.ok("""
        class Frame: pass
        frame = Frame()
        frame.accessor, frame.data = frame, gpu(20)
        gc.disable(); del frame
    """)
    assert gpu_notebook.holders() == [(20, "cycle", "<Frame>.data")]
    assert "unreachable; waits for the collector" in gpu_notebook.ok("%gpu_holders").stdout
    assert gpu_notebook.eval("pool.used_bytes()") == 20 << 20
    assert "20.0 MiB came back" in gpu_notebook.ok("%gpu_release").stdout


def test_one_library_fails_while_anothers_pool_sits_idle(small_gpu):
    pytest.importorskip("rmm")
    small_gpu.ok("""
        import rmm
        from tests.support import rmm_on_host
        before = rmm_on_host.base_resource()
        def take(nbytes, stream):
            try:
                return cp.cuda.runtime.malloc(nbytes)
            except cp.cuda.runtime.CUDARuntimeError:
                raise MemoryError("out of memory") from None
        driver = rmm.mr.CallbackMemoryResource(take, lambda at, *_: cp.cuda.runtime.free(at))
        rmm.mr.set_per_device_resource(0, driver)
        gpu(900);
    """)
    try:
        text = small_gpu.trace("column = rmm.DeviceBuffer(size=500 * M)", status="error")
        assert "It should fit: CuPy's pool holds 900.0 MiB idle" in text
        assert "Next: %gpu_release" in text
        small_gpu.ok("%gpu_release\nrmm.DeviceBuffer(size=500 * M);")
    finally:
        small_gpu.ok("rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())")


def test_work_meant_for_gpu_1_takes_memory_on_gpu_0(small_gpu):
    text = small_gpu.trace("""
        with cp.cuda.Device(1):
            x = gpu(64)
        mask = gpu(1)
    """)
    assert "line 4 first touched cuda:0 (peak 1.0 MiB)" in text


def test_what_changed_since_the_last_run_and_who_holds_it(gpu_notebook):
    gpu_notebook.ok("""
        class Model:
            cache = None
            def step(self):
                self.cache += [gpu(2) for _ in range(12)]
        model = Model(); model.cache = []
    """)
    first, second = (gpu_notebook.trace("model.step()", cell_id="step") for _ in range(2))
    assert "Next:" not in first
    pattern = r"Since the last run: \+24.0 MiB in 12 arrays from In\[\d+\] line 4, held by (\S+)\."
    assert re.search(pattern, second)[1] == "model.cache[*]"


def test_the_first_screen(small_gpu, with_nvml):
    nb = small_gpu
    with_nvml(context=32, other=64)
    nb.trace("data = gpu(256)\nrow = data[:16384]; del data")
    viewed = nb.count
    nb.trace("cp.zeros(192 * M, 'u1')")
    shown = nb.count
    nb.trace("def load():\n    part = gpu(128)\n    raise KeyError\nload()", status="error")
    failed = nb.count
    reply = nb.run("%%trace_alloc\nspec = cp.zeros(260 * M, 'u1')\nout = gpu(400)")
    screen = [re.sub(r"  +", " | ", line.strip()) for line in reply.text.splitlines()]
    assert screen[:10] == [
        "Out of memory on line 3: asked for 400.0 MiB, 188.0 MiB free.",
        "It should fit: 320.0 MiB is held only by notebook history "
        "and an earlier error's traceback.",
        "cuda:0 | 1.1 GiB = 836.0 MiB in use + 0 B cached + 32.0 MiB outside any pool "
        "(context and libraries) + 64.0 MiB other processes + 188.0 MiB free",
        "Size | Made at | Held by",
        "260.0 MiB | line 2, zeros | spec",
        f"256.0 MiB | In[{viewed}] line 2 | row (a 16.0 KiB view; copy it)",
        f"192.0 MiB | In[{shown}] line 2, zeros | Out[{shown}], _",
        f"128.0 MiB | In[{failed}] line 3 | traceback of In[{failed}], load(): part",
        screen[8],
        "",
    ]
    assert screen[8].startswith("Next: %gpu_release (frees ")
    nb.ok("%gpu_release\nout = gpu(400)")


def test_another_process_has_the_memory(small_gpu, with_nvml):
    with_nvml(context=32, other=7168)
    text = small_gpu.trace("x = gpu(100)\ny = gpu(2000)", status="error")
    assert "another process holds 7.0 GiB of cuda:0 (process id 4242)" in text
