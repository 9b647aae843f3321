"""Traces the calls that the user's code makes to NumPy, SciPy and CuPy."""

import ast

from gpudebug.capture.probe import Probe


class ApiProbe(Probe):
    def rewrite(self, tree: ast.Module) -> ast.Module:
        return tree
