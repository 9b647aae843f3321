"""Puts `cuda_on_host` beneath the first `import cupy`. A process that has none pays nothing."""

import sys
from importlib.machinery import PathFinder


class CupyOnHost:
    def find_spec(self, name, path=None, target=None):
        installed = getattr(sys.modules.get("tests.support.cuda_on_host"), "installed", None)
        spec = PathFinder.find_spec(name) if name == "cupy" and not installed else None
        if spec:
            spec.loader.exec_module = self.install
        return spec

    def install(self, placeholder):
        from tests.support import cuda_on_host

        del sys.modules["cupy"]  # the import returns whatever takes its place
        cuda_on_host.install_unless_real()


sys.meta_path.insert(0, CupyOnHost())
