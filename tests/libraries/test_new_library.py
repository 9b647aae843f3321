"""A library that the rest of the code has never heard of works once it is in `LIBRARIES`."""

import sys
import weakref

import pytest

import gpudebug
from gpudebug import cli, libraries
from gpudebug.capture.probe import Probe
from gpudebug.capture.probes import unseen
from gpudebug.heap.handle import Handle
from gpudebug.libraries.library import Adapter, Library, PoolCounters, ReleaseSteps, pool_state
from gpudebug.store.events import Action

MIB = 1 << 20


class Array:
    live = weakref.WeakSet()  # noqa: RUF012
    idle_bytes = 0
    probe = None

    def __init__(self, nbytes):
        self.address, self.nbytes = (1 << 60) + (len(self.live) << 32), nbytes
        self.live.add(self)
        if probe := self.probe:
            event = (Action.ALLOCATE, probe.pool_id, self.address, nbytes, nbytes, 0)
            probe.session.recorder.record(*event)


class ToyProbe(Probe):
    def start(self):
        space = {"device": "cuda:0", "allocator": "toy", "memory": "device"}
        self.pool_id = self.session.add_pool(pool="default", **space)
        Array.probe = self

    def stop(self, error):
        Array.probe = None


class ToyAdapter(Adapter):
    memory_probe = ToyProbe

    def handles(self, graph):
        for node in graph.nodes_of((Array,)):
            array, space = graph.objects[node], ("cuda:0", "toy", "device")
            yield Handle(node, array.address, array.nbytes, array.nbytes, space, True, True)

    def counters(self):
        used = sum(array.nbytes for array in Array.live)
        return [PoolCounters("cuda:0", used, used + Array.idle_bytes)]

    def pool_states(self, found):
        return [pool_state(device, "toy", "device", *sizes) for device, *sizes in self.counters()]

    def prepare_release(self, graph, stale_caches):
        return ReleaseSteps(return_idle_blocks=lambda: setattr(Array, "idle_bytes", 0))


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    library = Library(name="toy", title="ToyLib", adapter=ToyAdapter)
    monkeypatch.setattr(libraries, "LIBRARIES", [library])
    monkeypatch.setattr(Array, "idle_bytes", 3 * MIB)
    # Its counters say that a GPU is in use, which the registry would remember.
    registry = sys.modules["gpudebug.capture.vitals.registry"]
    monkeypatch.setattr(registry, "_current", dict(registry._current))


def test_it_is_recorded_sampled_and_named_in_the_report():
    with gpudebug.record() as rec:
        weights = Array(5 * MIB)
    assert "cuda:0 (ToyLib): peak 5.0 MiB" in rec.report()
    sampled = rec.vitals.query("attr == 'pool_reserved_bytes'")["value"]
    assert int(sampled.iloc[-1]) == weights.nbytes + 3 * MIB


def test_its_holders_are_found_and_its_pool_is_released():
    weights = Array(5 * MIB)
    (row,) = gpudebug.holders().query("allocator == 'toy'").itertuples()
    assert (row.nbytes, row.path.rpartition(" ")[2]) == (weights.nbytes, "weights")
    assert gpudebug.release().returned_bytes == 3 * MIB


def test_it_is_no_longer_called_untraced(monkeypatch):
    monkeypatch.setattr(unseen, "UNTRACED", {"toy": "ToyLib", "pytest": "Another"})
    monkeypatch.setitem(sys.modules, "toy", sys.modules[__name__])
    with gpudebug.record() as rec:
        pass
    assert "Not traced: Another." in rec.findings["message"].tolist()


def test_doctor_has_a_line_for_it(capsys):
    assert cli.main(["doctor"]) == 0
    assert "ToyLib   not installed" in capsys.readouterr().out.splitlines()


def test_a_file_may_name_a_library_that_this_release_lacks(tmp_path, monkeypatch):
    with gpudebug.record(save=tmp_path / "toy.gpudebug"):
        Array(MIB)
    monkeypatch.setattr(libraries, "LIBRARIES", [])
    assert "cuda:0 (toy): peak 1.0 MiB" in gpudebug.load(tmp_path / "toy.gpudebug").report()
