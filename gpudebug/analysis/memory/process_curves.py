"""The process's own memory over time, on each device."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.errors import FormatError
from gpudebug.store.tables.process import PROCESS_SAMPLES
from gpudebug.store.trace import Trace

MAX_BYTES = 2**50
MAX_TIME_NS = 2**60


@dataclass(frozen=True, eq=False)
class ProcessCurve:
    """Each size lasts until the next time."""

    worker: str
    device: str
    samples: pd.DataFrame  # its rows of PROCESS_SAMPLES

    def column(self, name: str) -> NDArray[np.int64]:
        return self.samples[name].to_numpy(np.int64)

    @property
    def start_bytes(self) -> int:
        return int(self.column("nbytes")[0])

    @property
    def rise_bytes(self) -> int:
        """How far it ever was above its start, with imports."""
        return int(self.column("nbytes").max()) - self.start_bytes


def process_curves(trace: Trace) -> list[ProcessCurve]:
    """Other tools' files and older recordings have none."""
    return trace.derived(split_samples) if PROCESS_SAMPLES.name in trace.tables else []


def process_curve(trace: Trace, worker: str | None, device: str | None) -> ProcessCurve | None:
    curves = process_curves(trace)
    return next((c for c in curves if (c.worker, c.device) == (worker, device)), None)


def split_samples(trace: Trace) -> list[ProcessCurve]:
    samples = trace.table(PROCESS_SAMPLES)
    for name in samples:
        most = {"ns": MAX_TIME_NS, "bytes": MAX_BYTES}.get(
            str(name).removeprefix("n").split("_")[-1]
        )
        if most and np.abs(samples[name].to_numpy(float)).max(initial=0) > most:
            raise FormatError(f"The recording is damaged: a sample's {name} is out of range.")
    keys = list(zip(samples["worker"].tolist(), samples["device"].tolist(), strict=True))
    order = np.argsort(samples["time_ns"].to_numpy(), kind="stable").tolist()
    return [
        ProcessCurve(*key, samples.take([row for row in order if keys[row] == key]))
        for key in dict.fromkeys(keys)
    ]
