"""Every probe, in the order in which a session starts them. It stops them in reverse."""

from gpudebug import libraries
from gpudebug.capture.probe import Probe
from gpudebug.capture.probes.calls import CallsProbe, PytestProbe
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.probes.children import ChildrenProbe
from gpudebug.capture.probes.dask import DaskProbe
from gpudebug.capture.probes.diagnosis import DiagnosisProbe
from gpudebug.capture.probes.disk import DiskProbe
from gpudebug.capture.probes.ending import EndingProbe
from gpudebug.capture.probes.logs import LogProbe
from gpudebug.capture.probes.process import ProcessProbe
from gpudebug.capture.probes.rmm_log import RmmLogProbe
from gpudebug.capture.probes.tensors import ResultsProbe, TensorProbe
from gpudebug.capture.probes.threads import ThreadsProbe
from gpudebug.capture.probes.unseen import UnseenProbe
from gpudebug.capture.probes.vitals import VitalsProbe
from gpudebug.gil import require_gil


def probe_types() -> list[type[Probe]]:
    require_gil("record")
    adapters = libraries.adapters()
    return [
        RmmLogProbe,
        LogProbe,
        VitalsProbe,
        DaskProbe,
        DiagnosisProbe,
        UnseenProbe,
        ChildrenProbe,
        ThreadsProbe,
        *(adapter.memory_probe for adapter in adapters if adapter.memory_probe),
        *(adapter.transfer_probe for adapter in adapters if adapter.transfer_probe),
        *(adapter.role_probe for adapter in adapters if adapter.role_probe),
        TensorProbe,
        *(adapter.tensor_probe for adapter in adapters if adapter.tensor_probe),
        ChecksProbe,
        *(probe for adapter in adapters for probe in adapter.check_probes),
        CallsProbe,
        PytestProbe,
        ResultsProbe,
        *(adapter.training_probe for adapter in adapters if adapter.training_probe),
        DiskProbe,
        EndingProbe,
        ProcessProbe,
    ]
