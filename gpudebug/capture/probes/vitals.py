"""Turns vitals on, samples, and writes the history."""

from gpudebug.capture.probe import Probe
from gpudebug.capture.vitals import registry as vitals
from gpudebug.capture.vitals.gauges import Sampler
from gpudebug.capture.vitals.registry import Vital
from gpudebug.heap import nvml
from gpudebug.store.tables.vitals import VITALS

# Samples are written a five-hundredth of the recording's age apart, so a day takes little room.
SPACING = 1 / 500
MAX_SPACING_NS = 5_000_000_000


class VitalsProbe(Probe):
    def prepare(self) -> None:
        nvml.gpus()  # loads NVML

    def start(self) -> None:
        self._written: dict[tuple[str, str], Vital] = {}
        self._latest: dict[tuple[str, str], Vital] = {}
        self._write_due_ns = 0
        self._sampler = Sampler()
        vitals.notice_cuda(ask_driver=True)
        self._write(vitals.cuda_used())
        vitals.subscribe(self._hear)
        self.flush(hurried=True)

    def poll(self) -> None:
        self._sampler.sample_if_due()
        now_ns = self.session.now_ns()
        if now_ns >= self._write_due_ns:
            self._write_due_ns = now_ns + min(int(now_ns * SPACING), MAX_SPACING_NS)
            self._write_samples()

    def flush(self, hurried: bool = False) -> None:
        nvml.identify()
        vitals.notice_cuda(ask_driver=True)
        self._sampler.sample(hurried)
        self._write_samples()

    def stop(self, error: BaseException | None) -> None:
        try:
            self.flush(hurried=True)
        finally:
            vitals.unsubscribe(self._hear)

    def _hear(self, vital: Vital) -> None:
        if vital.worker:  # it is in that worker's own recording
            return
        if not vital.sampled:
            if not self.session.is_crowded(VITALS):
                self._write(vital)
                return
            self.session.note_bound("info", "later values of your vitals are only sampled")
        self._latest[vital.name, vital.attr] = vital

    def _write_samples(self) -> None:
        for key, vital in self._latest.copy().items():
            if self._written.get(key) != vital:
                self._written[key] = vital
                self._write(vital)

    def _write(self, vital: Vital) -> None:
        self.session.append(VITALS, time_ns=self.session.now_ns(), **vital._asdict())
