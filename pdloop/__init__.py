"""A disaggregated prefill/decode serving cluster for looped and dense language models."""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pdloop.api.cluster import Cluster
    from pdloop.api.params import SamplingParams
    from pdloop.api.results import BatchError

__all__ = ["BatchError", "Cluster", "SamplingParams"]
_MODULES = {
    "BatchError": "pdloop.api.results",
    "Cluster": "pdloop.api.cluster",
    "SamplingParams": "pdloop.api.params",
}


def __getattr__(name: str) -> object:
    """Import on first use, since `python -m pdloop` starts with the user's folder on the path."""
    if name not in _MODULES:
        raise AttributeError(f"module 'pdloop' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
