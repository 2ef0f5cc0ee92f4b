"""Calibrated medical image triage that knows when to hand a case to a person.

Each function mirrors the command of its name. They load on first use, so `import demur` is quick
and does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from demur.errors import DemurError
from demur.version import __version__

if TYPE_CHECKING:
    from demur.inference.model import Model, load
    from demur.progress import quiet
    from demur.server.serve import serve
    from demur.workflows.adapt import adapt
    from demur.workflows.assess import assess
    from demur.workflows.audit import audit
    from demur.workflows.benchmark import benchmark
    from demur.workflows.cache import cache
    from demur.workflows.demo import demo
    from demur.workflows.estimator import TriagePolicy
    from demur.workflows.evaluate import evaluate
    from demur.workflows.export import export
    from demur.workflows.monitor import monitor
    from demur.workflows.plan import plan
    from demur.workflows.predict import predict
    from demur.workflows.result import Result
    from demur.workflows.screen import screen
    from demur.workflows.train import train

__all__ = [
    "DemurError",
    "Model",
    "Result",
    "TriagePolicy",
    "__version__",
    "adapt",
    "assess",
    "audit",
    "benchmark",
    "cache",
    "demo",
    "evaluate",
    "export",
    "load",
    "monitor",
    "plan",
    "predict",
    "quiet",
    "screen",
    "serve",
    "train",
]
_ELSEWHERE = {
    "Model": "inference.model",
    "load": "inference.model",
    "Result": "workflows.result",
    "TriagePolicy": "workflows.estimator",
    "quiet": "progress",
    "serve": "server.serve",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    return getattr(import_module(f"demur.{_ELSEWHERE.get(name, f'workflows.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
