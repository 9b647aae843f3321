"""PyTorch's copies and waits: on a GPU, or else in a small library that calls CUDA as it does."""

import ctypes

import pytest

import gpudebug
from gpudebug.capture.muting import muted
from gpudebug.libraries.torch import counters, cpu_tensors, transfers
from tests.support.builds import build
from tests.support.findings import only
from tests.support.notes import notes

torch = pytest.importorskip("torch")

SHARED = ["-x", "c", "-shared", "-fPIC", "-pthread"]
RUNTIME = """
#include <string.h>
#include <unistd.h>

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, void *stream) {
    return size > 64 ? 1 : !memcpy(to, from, size);
}
int cudaStreamSynchronize(void *stream) { return usleep(1000); }
int cudaDeviceSynchronize(void) { return 0; }
"""
CALLER = """
#include <pthread.h>

int cudaMemcpyAsync(void *, const void *, size_t, int, void *);
int cudaStreamSynchronize(void *), cudaDeviceSynchronize(void);

int copy(char *to, const char *from, size_t size, int direction, int blocks) {
    int error = cudaMemcpyAsync(to, from, size, direction, (void *)7);
    return error || !blocks ? error : cudaStreamSynchronize((void *)7);
}
int synchronize(void) { return cudaDeviceSynchronize(); }

static void *work(void *unused) { return (void *)(long)synchronize(); }
void wait_for_a_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    pthread_join(thread, NULL);
}
"""
TO_DEVICE, TO_HOST, WITHIN_DEVICE = 1, 2, 3


@pytest.fixture
def link(monkeypatch):
    def make(*flags, source=CALLER):
        runtime = build("gcc", RUNTIME, SHARED)
        path = build("gcc", source, [f"-Wl,--no-as-needed,{runtime}", *SHARED, *flags])
        monkeypatch.setattr(transfers, "LIBRARIES", (path.name, "absent.so", "absent.so"))
        return path

    return make


def rows(rec):
    assert notes(rec, "fault") == []
    table = rec.transfers.sort_values(["lineno", "kind"])
    return table[["kind", "count", "nbytes"]].to_numpy().tolist()


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-Wl,-z,relro,-z,now"])
def test_copies_and_waits_are_seen_without_the_gil(link, flags):
    path = link(flags)
    library, to = ctypes.CDLL(path), ctypes.create_string_buffer(64)
    for _ in range(2):
        with gpudebug.record() as rec:
            for _ in range(3):
                assert library.copy(to, b"abcd", 4, TO_HOST, True) == 0
            library.copy(to, b"xy", 2, TO_DEVICE, False)
            library.copy(to, b"x", 1, WITHIN_DEVICE, False)
            assert library.copy(to, b"", 100, TO_DEVICE, True) == 1
            library.synchronize()
            ctypes.PyDLL(path).wait_for_a_thread()  # a hook that waited for the GIL would hang
            with muted():
                library.copy(to, b"x", 1, TO_HOST, True)
        library.synchronize()
        assert rows(rec) == [
            ["wait", 1, 0],  # the thread's, which has no line
            ["to_host", 3, 12],
            ["to_device", 1, 2],
            ["to_device", 1, 0],
            ["wait", 1, 0],
        ]
        assert rec.transfers.query("kind == 'to_host'")["wait_ns"].item() >= 3e6
    assert to.value == b"xycd"


def test_a_build_that_does_not_fit_is_reported_only_if_it_used_a_gpu(link, monkeypatch):
    library = ctypes.CDLL(link("-Wl,-Bsymbolic", source=RUNTIME + CALLER))
    for started in (False, True):
        with gpudebug.record() as rec:
            assert library.synchronize() == 0
            monkeypatch.setattr(counters, "cuda_started", lambda started=started: started)
            monkeypatch.setattr(counters, "read", list)
        assert rec.transfers.empty and ("copies and waits" in rec.report()) == started
    assert "through the linker" in only(rec, "not_checked", "copies and waits").message


def test_nothing_is_hooked_while_the_logs_have_no_lock(link, monkeypatch):
    library = ctypes.CDLL(link())
    monkeypatch.setattr(cpu_tensors, "ALLOCATING_LIBRARY", "absent.so")
    with gpudebug.record() as rec:
        library.synchronize()
    assert rec.transfers.empty


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["", "tensors", "check"])
def test_on_a_gpu(option):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    host = torch.ones(100)
    host.cuda().sum().item()
    with gpudebug.record(**({option: True} if option else {})) as rec:
        x = host.cuda()
        x.sum().item()
        x.cpu()
        x.clone() / 0
        torch.cuda.synchronize()
    assert rows(rec) == [
        ["to_device", 1, 400],
        ["to_host", 1, 4],
        ["to_host", 1, 400],
        ["wait", 1, 0],
    ]
