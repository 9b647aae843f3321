"""Seeded NumPy programs that alias memory and write through the aliases."""

import random

NAMES = ["a", "b", "c", "d", "e"]

# Every variable always holds a 4x4 array, so any template fits any variables.
PRELUDE = """\
import numpy as np
block = np.arange(96.0).reshape(8, 12) / 7
a = block[:4, :4]
b = block[2:6, 9:1:-2]
c = np.asfortranarray(np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4))
d = np.eye(4)
e = d.T
kept = []
def bump(x, k):
    x[k] += 1
    return x[::-1]
"""

TEMPLATES = [
    "{t} = {x} + {y} * {f}",
    "{t} = np.sin({x}) - {y}.T",
    "{t} = np.tanh({x} @ {y})",
    "{t} = np.where({x} > {y}, {x}, {f})",
    "{t} = {x} / (1 + abs({y}).max())",
    "{t} = {x}.astype(np.float32)",
    "{t} = {x}.copy()",
    "{t} = np.stack([{x}[{i}], {y}[:, {j}], {x}.diagonal(), {y}.sum(axis=0)])",
    "{t} = {x}",
    "{t}, {x} = {x}, {t}",
    "{t} = {x}.T",
    "{t} = {x}[::-1]",
    "{t} = {x}[:, ::-1].swapaxes(0, 1)",
    "{t} = {x}.reshape(16).reshape(4, 4)",
    "{t} = np.asarray({x}, order='C')",
    "{t} = block[{i}:{i} + 4, {j}:{j} + 8:2]",
    "{t} = bump({x}, {i})",
    "{t} = np.add({x}, {y}, out={t})",
    "{t} += {y}",
    "{t} *= {f}",
    "{t}[{i}] = {y}[:, {j}]",
    "{t}[{i}, {j}] = {f}",
    "{t}[1:3, ::2] -= {y}[:2, :2]",
    "{t}[{x} > {f}] = {f}",
    "{t}[{i}].fill({f})",
    "{t}.T[{i}] += float({y}[{j}, {i}])",
    "{t}.flat[{i}] = {f}",
    "{t}.sort(axis={axis})",
    "np.multiply({x}, {f}, {t})",
    "np.copyto({t}, {y})",
    "np.fill_diagonal({t}, {f})",
    "np.add.at({t}, ([{i}, {i}], [{j}, {j}]), {f})",
    "np.random.shuffle({t})",
    "{t} += np.random.default_rng().normal(size=4)",
    "for row in {t}:\n    row -= row.mean()",
    "top, bottom = np.split({t}, 2)\ntop += bottom",
    "kept.append({x}[{i}])",
    "if {x}.sum() > {y}.sum():\n    {t} = -{x}",
    "try:\n    {x} + {y}[:3]\nexcept ValueError:\n    {t}[0] = 0",
]


# Writes that a tracer cannot foretell, or cannot see, and values that are more than their bytes.
HARD_PRELUDE = """\
import functools, random
import pandas as pd
import scipy.ndimage, scipy.sparse
from scipy.linalg import blas
rng = np.random.default_rng(0)
shuffler = random.Random(0)
long = np.linspace(-1, 1, 5000)
masked = np.ma.masked_less(np.arange(16.0).reshape(4, 4), 3)
labels = np.array([*"abc", 1, None], object)
matrix = scipy.sparse.csr_array(np.eye(4))
curve = np.polynomial.Polynomial([1.0, 2, 3, 4])
frame = pd.DataFrame(np.eye(4))
def untraced(code, **names):
    exec(code, names)
"""
HARD_NAMES = ["block", "kept", "long", "masked", "labels", "matrix", "curve", "frame"]
HARD_TEMPLATES = [
    "blas.dscal({f}, long[{i}::1])",
    "blas.daxpy({x}[{i}].astype(float), long[77:81])",
    "long[77 + {i}] = np.nan\nnp.nan_to_num(long, copy=0, nan={f})",
    "{t}[{i}, {j}] = np.inf\nnp.nan_to_num({t}, False, posinf={f})",
    "np.median({t}, axis={axis}, overwrite_input=1)",
    "scipy.ndimage.uniform_filter1d({x}.copy(), 3, output={t})",
    "{t} = {x} + long[76:80]",
    "long = long[::-1] * {f}",
    "list(map(np.ndarray.sort, [{t}]))",
    "{t} = {x} + sum(map(rng.random, [4, 4]))",
    "{t} = {x} * rng.random()",
    "functools.reduce(np.ndarray.__iadd__, [{t}, {f}])",
    "{t} = np.apply_along_axis(lambda row: np.multiply(row, {f}, out=row), {axis}, {x})",
    "{t} = scipy.ndimage.generic_filter({x}, lambda near: near.max(), 2)",
    "untraced('x[{i}, {j}] = {f}', x={t})",
    "masked[{i}, {j}] = np.ma.masked",
    "masked = np.ma.masked_greater({x}, {f}, copy=False)",
    "masked[{i}] = {x}[{j}]",
    "untraced('x.mask = [{axis}, 0, 1, 0] * 4', x=masked)",
    "{t} = masked.filled({f})",
    "shuffler.shuffle(labels)",
    "labels[{i}] = {f}",
    "labels = labels[::-1]",
    "matrix = matrix + scipy.sparse.csr_array({x})",
    "matrix.data[:1] = {f}",
    "untraced('x.data *= {f}', x=matrix)",
    "{t} = matrix @ {x}",
    "curve = curve * {f}",
    "untraced('x.coef[{i}] = {f}', x=curve)",
    "{t} = curve(np.tanh({x}))",
    "frame = frame + {x}",
    "frame.iloc[{i}, {j}] = {f}",
    "{t} = frame.to_numpy(copy=True)",
]

# What CuPy lacks, or leaves undefined where a kernel's output overlaps its input.
_NOT_ON_GPU = (
    "out=",
    "+= {y}",
    "= {y}[:",
    "-= {y}",
    "{f}, {t})",
    "copyto",
    ".sort",
    "random",
    "flat",
)


def random_program(seed, length=25, gpu=False, hard=False):
    """Returns code to run untraced first, and the code to trace after it."""
    rng = random.Random(seed)
    templates = [t for t in TEMPLATES if not (gpu and any(x in t for x in _NOT_ON_GPU))]
    templates += HARD_TEMPLATES * 2 if hard else []
    statements = []
    for _ in range(length):
        t, x, y = rng.choices(NAMES, k=3)
        numbers = {"i": rng.randrange(4), "j": rng.randrange(4), "axis": rng.randrange(2)}
        statements.append(
            rng.choice(templates).format(t=t, x=x, y=y, f=rng.uniform(-1, 1), **numbers)
        )
    body = "\n".join(statements) + "\n"
    prelude = PRELUDE.replace("import numpy", "import cupy") if gpu else PRELUDE
    prelude += HARD_PRELUDE if hard else ""
    return (prelude, body) if seed % 2 else ("", prelude + body)
