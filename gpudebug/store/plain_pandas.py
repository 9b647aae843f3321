"""Keeps our tables in plain pandas under `cudf.pandas`, so that they take no GPU memory.

Its `pandas` module gives real classes to callers in a list of folders, and GPU proxies to all
others. It has no public way to join that list, and its switch would reach the user's threads too.
"""

from pathlib import Path
from typing import Any

import wrapt

_OUR_FOLDER = str(Path(__file__).parents[1])


def opt_out_of_cudf_pandas() -> None:
    """Takes effect at once, or when the user loads `cudf.pandas`."""
    wrapt.register_post_import_hook(_exempt_our_folder, "cudf.pandas.module_accelerator")


def _exempt_our_folder(accelerator: Any) -> None:
    if is_exempt := getattr(accelerator, "_caller_in_denylist", None):
        accelerator._caller_in_denylist = lambda caller, folders: is_exempt(
            caller, (*folders, _OUR_FOLDER)
        )
