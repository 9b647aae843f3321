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


def random_program(seed, length=25, gpu=False):
    """Returns code to run untraced first, and the code to trace after it."""
    rng = random.Random(seed)
    templates = [t for t in TEMPLATES if not (gpu and any(x in t for x in _NOT_ON_GPU))]
    statements = []
    for _ in range(length):
        t, x, y = rng.choices(NAMES, k=3)
        numbers = {"i": rng.randrange(4), "j": rng.randrange(4), "axis": rng.randrange(2)}
        statements.append(
            rng.choice(templates).format(t=t, x=x, y=y, f=rng.uniform(-1, 1), **numbers)
        )
    body = "\n".join(statements) + "\n"
    prelude = PRELUDE.replace("import numpy", "import cupy") if gpu else PRELUDE
    return (prelude, body) if seed % 2 else ("", prelude + body)
