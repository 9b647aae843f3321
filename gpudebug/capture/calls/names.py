"""Finds the name by which a replay can import an object."""

import enum
import sys
from types import ModuleType
from typing import Any

from gpudebug.heap.inert import members_of
from gpudebug.store.calls import CUPY_PACKAGES, Named
from gpudebug.store.filenames import is_user_file

LIBRARIES = ("numpy", "scipy", *CUPY_PACKAGES, "ml_dtypes")
# Installed packages whose calls are never repeated. They draw, belong to the notebook or the test
# run, hand work to other machines, or keep state or device memory that no argument shows.
_NEVER_REPLAYED = frozenset(
    {"matplotlib", "mpl_toolkits", "seaborn", "plotly", "bokeh", "altair", "holoviews"}
    | {"gpudebug", "IPython", "ipykernel", "ipywidgets", "anywidget", "traitlets", "_pytest"}
    | {"dask", "distributed", "mpi4py", "ray", "torch", "rmm", "numba", "cuda", "pynvml"}
    | {"cudf", "pylibcudf", "cugraph", "jax", "jaxlib", "tensorflow", "keras"}
)
_PUBLIC_MODULES = {"_operator": "operator", "cupy_backends.cuda.api.runtime": "cupy.cuda.runtime"}

_names_by_id: dict[int, list[tuple[str, str]]] = {}
_indexed: set[str] = set()
_module_count = 0


def module_of(thing: Any) -> str:
    module = getattr(thing, "__module__", None)
    return module if isinstance(module, str) else ""


def package_of(thing: Any) -> str:
    return module_of(thing).partition(".")[0]


def is_being_imported(module_name: str) -> bool:
    spec = members_of(module_name).get("__spec__")
    return getattr(spec, "_initializing", False)


def is_installed(thing: Any) -> bool:
    """Whether it is from an installed library, other than `LIBRARIES`, that a replay may call."""
    package = package_of(thing)
    if package in LIBRARIES or package in _NEVER_REPLAYED or package in sys.stdlib_module_names:
        return False
    filenames = (members_of(name).get("__file__") for name in (module_of(thing), package))
    filename = next((name for name in filenames if isinstance(name, str)), None)
    return package != "__main__" and filename is not None and not is_user_file(filename)


def is_importable_in_replay(thing: Any) -> bool:
    package = package_of(thing)
    return package in LIBRARIES or package in sys.stdlib_module_names or is_installed(thing)


def type_name(kind: type) -> Named:
    return public_name(kind) or Named(module_of(kind), kind.__qualname__)


def public_name(thing: Any) -> Named | None:
    """The object's shortest name in an installed library or in the standard library."""
    if isinstance(thing, enum.Enum):
        owner = public_name(type(thing))
        is_member = type(thing).__members__.get(thing.name) is thing
        return Named(owner.module, f"{owner.name}.{thing.name}") if owner and is_member else None
    if isinstance(thing, ModuleType):
        return None
    if owner_type := getattr(type(thing), "__get__", None) and getattr(thing, "__objclass__", None):
        owner = public_name(owner_type)
        return owner and Named(owner.module, f"{owner.name}.{thing.__name__}")
    own = _name_near_home(thing) if callable(thing) and is_importable_in_replay(thing) else None
    if own and (own.module == "builtins" or not _is_private(own)):
        return own
    is_theirs = package_of(thing) in LIBRARIES or package_of(type(thing)) in LIBRARIES
    return (_exported_name(thing) if is_theirs or not module_of(thing) else None) or own


def _name_near_home(thing: Any) -> Named | None:
    module = _PUBLIC_MODULES.get(module_of(thing), module_of(thing))
    name = _own_name(thing, "__qualname__", "__name__")
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        candidate = Named(".".join(parts[:length]), name)
        if _look_up(candidate) is thing or _lazily_exported(candidate) is thing:
            return candidate
    return None


def _own_name(thing: Any, *attributes: str) -> str:
    """Some objects answer any attribute with another of their kind, as `pandas.col` does."""
    names = (getattr(thing, attribute, None) for attribute in attributes)
    return next((name for name in names if isinstance(name, str)), "")


def _lazily_exported(name: Named) -> Any:
    """Some packages hand out their public names only when asked, as scikit-image does."""
    members = members_of(name.module)
    is_lazy = "__getattr__" in members and name.module.partition(".")[0] not in LIBRARIES
    is_listed = is_lazy and name.name in members.get("__all__", ())
    return getattr(sys.modules.get(name.module), name.name, None) if is_listed else None


def _look_up(name: Named) -> Any:
    """Finds a name without `getattr`, which can import submodules and warn of deprecations."""
    found: Any = sys.modules.get(name.module)
    for part in name.name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
        found = found.__func__ if isinstance(found, staticmethod) else found
    return found


def _is_private(name: Named) -> bool:
    return "._" in f".{name}"


def _exported_name(thing: Any) -> Named | None:
    global _module_count
    if _module_count != len(sys.modules):
        _module_count = len(sys.modules)
        _index_new_modules()
    own_name = _own_name(thing, "__name__") if callable(thing) else ""
    known = [Named(*name) for name in _names_by_id.get(id(thing), ())]
    names = [name for name in known if _look_up(name) is thing]

    def awkwardness(name: Named) -> tuple[object, ...]:
        library = LIBRARIES.index(name.module.partition(".")[0])
        is_legacy = name.module.startswith(("numpy.core", "numpy.matlib"))
        return _is_private(name), is_legacy, name.name != own_name, name.module.count("."), library

    return min(names, key=awkwardness, default=None)


def _index_new_modules() -> None:
    for module_name in list(sys.modules):
        if module_name.partition(".")[0] not in LIBRARIES or module_name in _indexed:
            continue
        if not is_being_imported(module_name):
            _indexed.add(module_name)
        for name, value in list(members_of(module_name).items()):
            if callable(value) or package_of(type(value)) in LIBRARIES:
                _names_by_id.setdefault(id(value), []).append((module_name, name))
