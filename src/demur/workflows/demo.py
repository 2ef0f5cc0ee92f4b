"""`demur demo`: the whole story, on synthetic phantoms."""

from pathlib import Path

from demur.cohorts.phantoms import FIRST_SCANNER, SECOND_SCANNER, write_phantoms
from demur.errors import InputError
from demur.files import PathLike
from demur.inference.model import load
from demur.progress import say
from demur.schema.settings import Overrides
from demur.workflows.adapt import adapt
from demur.workflows.evaluate import evaluate
from demur.workflows.monitor import monitor
from demur.workflows.output import Result
from demur.workflows.predict import predict
from demur.workflows.train import train

_COHORTS = {
    "synthetic-development": (1000, FIRST_SCANNER),
    "synthetic-new-cases": (100, FIRST_SCANNER),
    "synthetic-second-scanner": (500, SECOND_SCANNER),
}
_SITE_TARGETS = {"policy.rule_out.target": 0.95, "policy.rule_in.target": 0.9}
_OUTPUTS = ("train", "predictions.csv", "monitor", "evaluate", "adapt")


def demo(out: PathLike, *, overrides: Overrides = None, cache: PathLike | None = None, force: bool = False) -> Result:
    """Train on one synthetic scanner and predict. Then meet a second: an alarm, a failed test, adaptation."""
    folder = Path(out)
    if not force and (
        taken := [name for name in _OUTPUTS if (folder / name / "metrics.json").exists() or (folder / name).is_file()]
    ):
        raise InputError(
            f"{folder} already holds {', '.join(taken)}. Choose another --out, or add --force to replace them."
        )
    say("Generating synthetic ultrasound-like phantoms. They show no real anatomy.")
    development, new, site = (
        write_phantoms(folder / name, count, scanner, seed)
        for seed, (name, (count, scanner)) in enumerate(_COHORTS.items())
    )
    steps = {
        "1. Train on the first scanner": train(
            development, folder / "train", recipe="thyroid", overrides=overrides, cache=cache, force=force
        )
    }
    model = load(folder / "train" / "model")
    say("Predicting new cases, then monitoring, testing and adapting on the second scanner.")
    steps["2. Predict new cases"] = predict(model, new, out=folder / "predictions.csv", force=force)
    steps["3. Monitor the second scanner, without labels"] = monitor(model, site, folder / "monitor", force=force)
    steps["4. External test there"] = evaluate(model, site, folder / "evaluate", force=force)
    steps["5. Adapt to it, with targets that 500 cases can certify"] = adapt(
        model, site, folder / "adapt", overrides=_SITE_TARGETS, force=force
    )
    summary = ["All of this is synthetic data, and says nothing about real patients."]
    for title, result in steps.items():
        places = [line for line in result.summary if line.startswith(("Report:", "Model:", "Predictions:"))]
        summary += ["", title, *(f"   {line}" for line in [result.summary[0], *places])]
    return Result(
        folder,
        summary,
        {name.partition(".")[0]: result.findings for name, result in zip(_OUTPUTS, steps.values(), strict=True)},
    )
