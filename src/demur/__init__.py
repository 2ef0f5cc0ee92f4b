"""Calibrated medical image triage that knows when to hand a case to a person.

Each function mirrors the command of its name. They load on first use, so `import demur` is quick
and does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from demur.errors import DemurError

if TYPE_CHECKING:
    from demur.apps.server.serve import serve
    from demur.data.cohort import Cohort
    from demur.model.loaded import Model, load
    from demur.progress import quiet
    from demur.studies.adapt.adapt import adapt
    from demur.studies.assess.assess import TriagePolicy, assess
    from demur.studies.audit.audit import audit
    from demur.studies.benchmark.benchmark import benchmark
    from demur.studies.cache import cache
    from demur.studies.demo import demo
    from demur.studies.develop.train import train
    from demur.studies.evaluate.evaluate import evaluate
    from demur.studies.export import export
    from demur.studies.label_plan.plan import plan
    from demur.studies.monitor.monitor import monitor
    from demur.studies.output import Result
    from demur.studies.predict import predict
    from demur.studies.screen import screen
    from demur.studies.study import read_cohort

__version__ = "0.3.0"
__all__ = [
    "Cohort",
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
    "read_cohort",
    "screen",
    "serve",
    "train",
]
_MODULES = {
    "Cohort": "data.cohort",
    "Model": "model.loaded",
    "Result": "studies.output",
    "TriagePolicy": "studies.assess.assess",
    "adapt": "studies.adapt.adapt",
    "assess": "studies.assess.assess",
    "audit": "studies.audit.audit",
    "benchmark": "studies.benchmark.benchmark",
    "cache": "studies.cache",
    "demo": "studies.demo",
    "evaluate": "studies.evaluate.evaluate",
    "export": "studies.export",
    "load": "model.loaded",
    "monitor": "studies.monitor.monitor",
    "plan": "studies.label_plan.plan",
    "predict": "studies.predict",
    "quiet": "progress",
    "read_cohort": "studies.study",
    "screen": "studies.screen",
    "serve": "apps.server.serve",
    "train": "studies.develop.train",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    return getattr(import_module(f"demur.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
