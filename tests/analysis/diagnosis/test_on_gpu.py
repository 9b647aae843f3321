"""What only a real device can show."""

import re
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.gpu

SHEET = """
from gpudebug.heap import search
from gpudebug.views.holders import current_sheets
(sheet,) = current_sheets(search.survey())
"""


@pytest.fixture
def nb(gpu_notebook):
    gpu_notebook.ok("cp.zeros(1).get(); free, total = (n >> 20 for n in cp.cuda.Device().mem_info)")
    yield gpu_notebook
    gpu_notebook.ok("for name in ('a', 'b', 'x', 'layer', 'loss'): globals().pop(name, None)")
    gpu_notebook.ok("%gpu_release")


@pytest.fixture
def torch_nb(nb):
    pytest.importorskip("torch")
    if not nb.eval("__import__('torch').cuda.is_available()"):
        pytest.skip("needs a CUDA build of PyTorch")
    nb.ok("import torch\ntensor = lambda n: torch.empty(n << 20, dtype=torch.uint8, device='cuda')")
    return nb


def test_history_fills_the_whole_device(nb):
    # In an object, so that showing it copies nothing to the host.
    nb.ok("class Box:\n    def __init__(self, data): self.data = data")
    shown = nb.ok("Box(gpu(free * 6 // 10))").count
    text = nb.trace("x = gpu(free * 6 // 10)", status="error")
    assert re.match(r"Out of memory on line 2: asked for \S+ GiB, \S+ GiB free.\n  It should", text)
    assert f"Out[{shown}].data, _" in text and "Next: %gpu_release (frees" in text
    nb.ok("%gpu_release\nx = gpu(free * 6 // 10)")


def test_live_data_fills_the_whole_device(nb):
    text = nb.trace("a = gpu(free * 6 // 10)\nb = gpu(free * 6 // 10)", status="error")
    assert re.search(r"is live data, \S+ GiB from line 2\.", text)


def test_the_whole_device_fills_up_to_its_last_pages(nb):
    text = nb.trace("a = [gpu(free - 512)]\nwhile True: a.append(gpu(2))", status="error")
    assert "is live data" in text


def test_a_request_larger_than_the_whole_device(nb):
    assert "larger than the device" in nb.trace("gpu(total * 2)", status="error")


def test_fft_plan_cache(nb):
    nb.trace("x = cp.ones(3_000_017, 'c8')\ncp.fft.fft(x)\ndel x")
    assert [row[1:] for row in nb.holders()] == [("cache", "cuFFT plan cache")]
    assert f"In[{nb.count}] line 3, fft" in nb.ok("%gpu_holders").stdout
    nb.ok("%gpu_release")
    assert nb.eval("pool.total_bytes()") == 0
    assert nb.eval("cp.fft.fft(cp.ones(8)).real.get().tolist()") == [8] + [0] * 7


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs nvidia-smi")
def test_the_balance_sheet_of_the_whole_device_agrees_with_nvidia_smi(nb):
    nb.ok("x = gpu(1000); gpu(500);" + SHEET)
    query = ["nvidia-smi", "--query-gpu=memory.total,memory.free", "--format=csv,noheader,nounits"]
    total, free = map(int, subprocess.check_output(query, text=True).splitlines()[0].split(","))
    parts = nb.eval(
        "[sheet.in_use['cupy'], sheet.cached['cupy'], sheet.free_bytes, sheet.outside_bytes, "
        "sheet.other_process_bytes, sheet.unsplit_bytes, sheet.driver_bytes, "
        "sheet.in_use.get('torch', 0), sheet.cached.get('torch', 0)]"
    )
    assert [nbytes >> 20 for nbytes in parts[:2]] == [1000, 500] and min(parts) >= 0
    assert parts[2] >> 20 == pytest.approx(free, abs=16)
    assert sum(parts) >> 20 == pytest.approx(total, abs=1)


def test_torch_cuda_tensors(torch_nb):
    nb = torch_nb
    shown = nb.ok("x = tensor(64)[:8]\na = cp.asarray(tensor(32))\ntensor(16).zero_()").count
    assert [row for row in nb.holders() if row[1] != "unknown"] == [
        (64, "view", "x"),
        (32, "variable", "a"),
        (16, "history", f"Out[{shown}]"),
    ]
    assert "released 16.0 MiB of arrays" in nb.ok("%gpu_release").stdout


def test_torch_fails_while_cupys_pool_idles_on_the_whole_device(torch_nb):
    torch_nb.ok("gpu(free * 6 // 10);")
    text = torch_nb.trace("x = tensor(free * 6 // 10)", status="error")
    assert re.search(r"It should fit: CuPy's pool holds \S+ GiB idle", text)
    torch_nb.ok("%gpu_release\nx = tensor(free * 6 // 10)")


def test_cupy_fails_while_torchs_pool_idles_on_the_whole_device(torch_nb):
    torch_nb.ok("tensor(free * 6 // 10);")
    text = torch_nb.trace("x = gpu(free * 6 // 10)", status="error")
    assert re.search(r"It should fit: PyTorch's pool holds \S+ GiB idle", text)
    torch_nb.ok("%gpu_release\nx = gpu(free * 6 // 10)")


def test_an_rmm_pool_that_idles_on_the_whole_device(nb):
    pytest.importorskip("rmm")
    nb.ok("""
        import rmm
        size = free * 6 // 10 * M
        driver = rmm.mr.CudaMemoryResource()
        rmm.mr.set_per_device_resource(0, rmm.mr.PoolMemoryResource(driver, size))
        a = rmm.DeviceBuffer(size=8 * M)
    """)
    try:
        assert (8, "variable", "a") in nb.holders()
        text = nb.trace("x = gpu(free * 6 // 10)", status="error")
        assert re.search(r"RMM's pool holds \S+ GiB idle", text)
    finally:
        nb.ok("del a; rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource())")
