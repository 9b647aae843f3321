"""Sample arrays, and NumPy as the oracle for their statistics."""

import numpy as np
import pytest

LAYOUTS = {
    "contiguous": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "transposed, with long rows last": lambda a: a.transpose(1, 0, 2),
    "short rows": lambda a: a[:, :, :3].T,
    "stepped": lambda a: a[:, ::2, 1::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "rows": lambda a: a[:, :, 1:],
    "column": lambda a: a[:, :, 7],
    "tail": lambda a: a.reshape(-1)[3:],
    "scalar": lambda a: a[1, 2, 3, ...],
}


def sample(dtype, spoiled):
    """With zeros and, if `spoiled` and the type has them, NaN and both infinities."""
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    values = random.normal(1, 3, (5, 13, 301))
    if dtype.kind == "c":
        values = values + 1j * random.normal(0, 1, values.shape)
    specials = [0.0]
    if dtype.kind in "biu" or "int" in dtype.name:
        values = np.abs(values) if dtype.kind == "u" else values.clip(-8, 7)
    elif spoiled:
        specials += [np.nan, np.inf, -np.inf]
    for special in specials:
        values.reshape(-1)[random.integers(5000, values.size, 40)] = special
    return values.astype(dtype)


def checksum(array):
    """As docs/recording-format.md defines it."""
    with np.errstate(all="ignore"):
        values, total = array.astype("c16" if array.dtype.kind == "c" else "f8").ravel(), 0
    for part, offset in ((values.real, 0), (values.imag, 0x3C6EF373)):
        i = np.arange(offset, offset + len(part), dtype="u4")
        weights = (i * (np.uint32(0x9E3779BA) * i + np.uint32(0x6A09E667))).view("i4") / 2**31
        total += (np.where(np.isfinite(part), part, 0) * weights).sum()
    return total


def assert_statistics(found, array):
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            values = np.where(np.isnan(array), np.nan, np.abs(array.astype("c16"))).ravel()
        else:
            values = array.astype(np.float64).ravel()
    nan, inf, finite = np.isnan(values), np.isinf(values), values[np.isfinite(values)]
    counts = [nan.sum(), (values == np.inf).sum(), (values == -np.inf).sum(), (values == 0).sum()]
    firsts = [mask.argmax() if mask.any() else -1 for mask in (nan, inf)]
    assert list(found[4:10]) == counts + firsts
    assert found.checksum == pytest.approx(
        checksum(array), abs=1e-13 * np.abs(finite).sum(), rel=1e-12
    )
    if len(finite):
        assert found[:2] == pytest.approx((finite.min(), finite.max()), rel=1e-6, abs=0)
        assert found.mean == pytest.approx(finite.mean(), abs=1e-5 * np.abs(finite).mean())
        assert found.l2_norm == pytest.approx(np.linalg.norm(finite), rel=1e-5, abs=0)
    else:
        assert np.isnan(found[:3]).all()
        assert np.isnan(found.l2_norm) if len(values) else found.l2_norm == 0
