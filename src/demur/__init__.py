"""Calibrated medical image triage that knows when to hand a case to a person.

Each function mirrors the command of its name. They load on first use, so `import demur` is quick
and does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from demur.errors import DemurError

if TYPE_CHECKING:
    from demur.apps.serve import serve as serve
    from demur.data.cohort import Cohort as Cohort
    from demur.model.loaded import Model as Model
    from demur.model.loaded import load as load
    from demur.progress import quiet as quiet
    from demur.studies.adapt.adapt import adapt as adapt
    from demur.studies.assess.assess import assess as assess
    from demur.studies.assess.triage_policy import TriagePolicy as TriagePolicy
    from demur.studies.audit.audit import audit as audit
    from demur.studies.benchmark.benchmark import benchmark as benchmark
    from demur.studies.cache import cache as cache
    from demur.studies.demo import demo as demo
    from demur.studies.develop.train import train as train
    from demur.studies.evaluate.evaluate import evaluate as evaluate
    from demur.studies.export import export as export
    from demur.studies.label_plan.plan import plan as plan
    from demur.studies.monitor.monitor import monitor as monitor
    from demur.studies.output import Result as Result
    from demur.studies.predict import predict as predict
    from demur.studies.screen import screen as screen
    from demur.studies.study import read_cohort as read_cohort

__version__ = "0.3.0"
_MODULES = {
    "Cohort": "data.cohort",
    "Model": "model.loaded",
    "Result": "studies.output",
    "TriagePolicy": "studies.assess.triage_policy",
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
    "serve": "apps.serve",
    "train": "studies.develop.train",
}
__all__ = ["DemurError", "__version__", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    return getattr(import_module(f"demur.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
