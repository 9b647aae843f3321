"""A kernel for `cupyx.jit`, which reads its source from a file."""

import warnings

from cupyx import jit

with warnings.catch_warnings(action="ignore", category=FutureWarning):

    @jit.rawkernel()
    def jitted(a):
        a[jit.threadIdx.x] = 1
