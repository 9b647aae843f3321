"""With the real cuDF, which `make test-matrix` installs. With no GPU it still makes its proxies."""

import importlib.util
import os

import pytest

from tests.support.subprocesses import run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cudf"), reason="needs cuDF")


@pytest.mark.parametrize("before", ["pass", "gpudebug.record"])
def test_our_tables_never_become_proxies_and_the_users_do(before, tmp_path):
    code = f"""
        import gpudebug
        {before}
        import cudf.pandas
        cudf.pandas.install()
        import numpy as np, pandas as pd, rmm
        from cudf.pandas import fast_slow_proxy
        from tests.support.rmm_on_host import base_resource

        proxied, call = [], fast_slow_proxy._fast_slow_function_call
        def spy(*arguments, **keywords):
            proxied.append(arguments)
            return call(*arguments, **keywords)
        fast_slow_proxy._fast_slow_function_call = spy

        rmm.mr.set_current_device_resource(base_resource())
        with gpudebug.record(tensors=True) as rec:
            kept = np.ones(1 << 18)
            try:
                rmm.DeviceBuffer(size=1 << 42)
            except MemoryError:
                pass
        rec.save({str(tmp_path / "saved.gpudebug")!r})
        loaded = gpudebug.load({str(tmp_path / "saved.gpudebug")!r})
        tables = [loaded.by_line(), rec.events, rec.findings, gpudebug.holders()]
        assert "out_of_memory" in set(rec.findings.kind) and "failed: " not in rec.report()
        assert not any(map(cudf.pandas.is_proxy_object, tables)) and not proxied, proxied
        assert cudf.pandas.is_proxy_object(pd.DataFrame()) and proxied
    """
    run_python(code, env=os.environ | {"RAPIDS_NO_INITIALIZE": "1"})
