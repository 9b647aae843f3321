"""The examples in the installed NumPy's and SciPy's docstrings, as programs to trace."""

import ast
import doctest
import importlib
import re

MODULES = [
    "numpy",
    "numpy.fft",
    "numpy.linalg",
    "numpy.ma",
    "numpy.polynomial.polynomial",
    "numpy.random",
    "scipy.fft",
    "scipy.integrate",
    "scipy.interpolate",
    "scipy.linalg",
    "scipy.ndimage",
    "scipy.signal",
    "scipy.sparse",
    "scipy.spatial.distance",
    "scipy.special",
]

# An example is cut at its first statement that draws, downloads, times, prompts or changes a
# setting of the process. Nothing is left out for being hard to trace.
_OUT_OF_BOUNDS = re.compile(
    r"matplotlib|plt\.|datasets|mpmath|sympy|timeit|\binput\(|\bhelp\(|np\.info|show_config"
    r"|show_runtime|set_printoptions|seterr|setbufsize|set_default_printstyle|_backend\("
    r"|\.test\(|DataSource|urllib|^%"
)


def examples(modules=MODULES):
    """Yields `(name, source)`, in a fixed order. Each shown value is bound, so it gets checked."""
    seen = set()
    for module_name in modules:
        module = importlib.import_module(module_name)
        for name in sorted(module.__all__):
            source = _program(getattr(getattr(module, name, None), "__doc__", None))
            if source and source not in seen:
                seen.add(source)
                yield f"{module_name}.{name}", source


def _program(docstring):
    try:
        steps = doctest.DocTestParser().get_examples(docstring or "")
    except (TypeError, ValueError):
        return ""
    lines, computes = ["import numpy as np"], False
    for number, step in enumerate(steps):
        if _OUT_OF_BOUNDS.search(step.source):
            break
        try:
            tree = ast.parse(step.source)
        except SyntaxError:
            break
        for statement in tree.body:
            computes |= not isinstance(statement, ast.Import | ast.ImportFrom)
            text = ast.unparse(statement)
            if step.exc_msg:
                body = text.replace("\n", "\n    ")
                text = f"try:\n    {body}\nexcept Exception:\n    pass"
            elif isinstance(statement, ast.Expr):
                text = f"shown_{number} = {text}"
            if text != lines[0]:
                lines.append(text)
    return "\n".join(lines) + "\n" if computes else ""
