"""Shows each CuPy call to the comparison, and reports what that finds."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.capture.calls import effects
from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.calls.memory import is_device_array
from gpudebug.capture.checks.calls import CallCheck, CheckedCall, When
from gpudebug.capture.probes.checks import ChecksProbe
from gpudebug.capture.tensors.places import Place
from gpudebug.libraries.cupy.against import twins
from gpudebug.libraries.cupy.against.host_call import HostCall, is_basic, is_on_device
from gpudebug.libraries.cupy.against.judging import Difference, How, Judge
from gpudebug.libraries.cupy.against.twins import NotCompared
from gpudebug.libraries.cupy.against.wording import Account
from gpudebug.replay.steps import is_cupy
from gpudebug.store.calls import Form
from gpudebug.units import first_few, format_count

NOTABLY_MORE = 1000  # times the rounding of the last note, for another one
MOST_NAMED = 4


class AgainstNumpy(CallCheck):
    """Both libraries get the GPU's inputs, so a difference does not spread to later calls."""

    def __init__(self, checks: ChecksProbe) -> None:
        self._log, self._scratch, self._cuda = checks.log, checks.scratch, checks.calls.cuda
        self._left_out: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._compared = self._sampled = self._rounded = 0
        self._notable_share = 0.0
        self._has_differed = False

    def wants(self, place: Place, function: Any) -> When:
        if not twins.computes(place):
            return When.NEVER
        return When.ALWAYS if is_cupy(place.scopes[0]) else When.GIVEN_DEVICE_ARRAYS

    def before(self, call: CheckedCall) -> HostCall | str | None:
        """Gives the reason instead, if it cannot be compared."""
        form, operands = call.place.target.form, call.operands
        is_view = form is Form.GETITEM and is_device_array(operands[0]) and is_basic(operands[1])
        if is_view or twins.is_upload(call):
            return None
        if _device_values(operands) and not self._scratch.is_usable():
            return None
        try:
            return HostCall(call, self._cuda, self._scratch)
        except NotCompared as reason:
            return str(reason)
        except Unreadable:
            return "whose arrays could not be read"

    def after(self, call: CheckedCall, twin: HostCall | str, result: Any) -> None:
        given, made = _device_values(call.operands), _device_values(result)
        if not (given or made) or _are_views(made, given) or not self._scratch.is_usable():
            return
        try:
            if isinstance(twin, str):
                raise NotCompared(twin)
            with np.errstate(all="ignore"):
                judge = Judge(twin, result)
                if found := judge.difference():
                    self._report(call, twin, judge, found)
        except NotCompared as reason:
            self._left_out[str(reason)][call.where.op] += 1
        except Unreadable:
            self._left_out["whose arrays could not be read"][call.where.op] += 1
        else:
            self._compared += 1
            self._sampled += bool(twin.steps)

    def close(self) -> None:
        rounded = f", {self._rounded:,} of which differed by rounding" * bool(self._rounded)
        self._log.tally("{} against NumPy" + rounded, "CuPy call").count = self._compared
        for reason, names in self._left_out.items():
            listed = first_few([name for name, _ in names.most_common()], MOST_NAMED)
            self._log.leave_out(f"{format_count(names.total(), 'call')} {reason} ({listed})")
        if self._sampled:
            calls = format_count(self._sampled, "large elementwise call")
            self._log.leave_out(f"all but a sample of the elements of {calls}")

    def _report(self, call: CheckedCall, twin: HostCall, judge: Judge, found: Difference) -> None:
        where, is_real = call.where, found.how >= How.VALUES
        if found.how is How.ROUNDING:
            self._rounded += 1
            if found.share < self._notable_share:
                return
            self._notable_share = NOTABLY_MORE * found.share
        topic = (where.op, found.how, self._notable_share * (found.how is How.ROUNDING))
        if self._log.repeats(Kind.DIVERGENCE, where, topic):
            return
        account, arrays = Account(call, twin, judge, found), list(map(call.name_of, twin.arrays))
        is_first = is_real and not self._has_differed
        self._has_differed |= is_real and not self._log.is_ignored(where, arrays)
        self._log.report(
            *(Severity.ERROR if is_real else Severity.REMARK, Kind.DIVERGENCE, where),
            *account.words(is_first),
            arrays=arrays,
            topic=topic,
            evidence={"how": found.how.name.lower()},
        )


def _device_values(value: Any) -> list[Any]:
    return list(filter(is_on_device, effects.leaves(value)))


def _are_views(made: list[Any], given: list[Any]) -> bool:
    """Whether the call gave only new views of its operands, and so computed nothing."""
    memories = {id(array.data.mem) for array in given if is_device_array(array)}
    views = [x for x in made if is_device_array(x) and id(x.data.mem) in memories]
    return 0 < len(views) == len(made) and set(map(id, given)).isdisjoint(map(id, made))
