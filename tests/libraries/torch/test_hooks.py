"""The hooks on small libraries that are linked in each of the ways that libc10 may be."""

import ctypes
from pathlib import Path

import pytest

import gpudebug
from gpudebug.capture import _recorder, session
from gpudebug.libraries.torch import cpu_tensors
from tests.support.builds import build
from tests.support.findings import only

torch = pytest.importorskip("torch")

SOURCE = """
#include <pthread.h>
#include <stdlib.h>

void *alloc_cpu(size_t size) __asm__("_ZN3c109alloc_cpuEm");
void free_cpu(void *address) __asm__("_ZN3c108free_cpuEPv");

#ifdef OWN_HEAP
static char heap[1 << 16], *next = heap;
void *alloc_cpu(size_t size) { return (next += size) - size; }
void free_cpu(void *address) {}
#else
void *alloc_cpu(size_t size) {
    void *address;
    return posix_memalign(&address, 64, size) ? NULL : address;
}
void free_cpu(void *address) { free(address); }
#endif

void *take(size_t size) { return alloc_cpu(size); }
void give(void *address) { free_cpu(address); }

static void *work(void *size) {
    give(take((size_t)size));
    return NULL;
}

void wait_for_a_thread(size_t size) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, (void *)size);
    pthread_join(thread, NULL);
}
"""


@pytest.fixture
def link(monkeypatch):
    """Its functions hold the GIL while they run."""

    def make(*flags):
        path = build("gcc", SOURCE, ["-x", "c", "-shared", "-fPIC", "-pthread", *flags])
        monkeypatch.setattr(cpu_tensors, "ALLOCATING_LIBRARY", path.name)
        library = ctypes.PyDLL(path)
        library.take.restype, library.give.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        return library

    return make


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(cpu_tensors, "_try_hooks", lambda: None)


def sizes(rec):
    return rec.events.query("allocator == 'torch'")["nbytes"].tolist()


def permissions(library):
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in mappings if line.endswith(Path(library._name).name)]


@pytest.mark.parametrize("flags", ["-Wl,-z,lazy", "-Wl,-z,relro,-z,now", "-Wl,-z,relro -fno-plt"])
def test_slots_are_diverted_and_put_back(link, unchecked, flags):
    library = link(*flags.split())
    before = permissions(library)
    for _ in range(2):
        with gpudebug.record() as rec:
            library.give(library.take(100))
            library.wait_for_a_thread(200)  # a hook that waited for the GIL would hang here
        assert sizes(rec) == [100, 100, 200, 200]
    seen = _recorder.torch_calls_seen()
    library.give(library.take(100))
    assert _recorder.torch_calls_seen() == seen
    assert permissions(library) == before


def test_malloc_is_not_asked_about_another_allocators_blocks(link, unchecked):
    library = link("-DOWN_HEAP")
    older = library.take(300)
    with gpudebug.record() as rec:
        library.give(older)
        library.give(library.take(100))
    assert sizes(rec) == [0, 100, 100]
    assert rec.summary(by="pool").query("allocator == 'torch'")["pool"].tolist() == ["built-in"]


@pytest.mark.parametrize(
    ("flags", "why"),
    [("-Wl,-Bsymbolic", "through the linker"), ("-Wl,-z,lazy", "not come from its default")],
)
def test_hooks_that_do_not_fit_are_reported(link, flags, why):
    link(flags)
    with gpudebug.record() as rec:
        torch.ones(3)
    assert "PyTorch's CPU tensors are not traced" in only(rec, "not_checked", why).message
    assert "PyTorch" not in only(rec, "coverage").message


def test_wrong_arguments_are_refused(tmp_path):
    recorder = _recorder.Recorder(bytes(tmp_path), None)
    with pytest.raises(ValueError, match="not hooked"):
        recorder.watch_torch(0, 1, 2)
    with pytest.raises(LookupError, match="absent"):
        recorder.hook_torch("absent.so", "absent.so")
    with pytest.raises(IndexError):
        recorder.codes_since(1)
    recorder.close()
    with pytest.raises(ValueError, match="closed"):
        recorder.hook_torch("libc10.so", "libtorch_cpu.so")
    with gpudebug.record(), pytest.raises(ValueError, match="not a size"):
        session.active[-1].recorder.adopt_torch_block(64, 1 << 50, False)
