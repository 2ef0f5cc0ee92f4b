"""`demur demo`: train, test and adapt a model on synthetic phantoms."""

import filecmp
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from demur.arguments import command
from demur.data.settings import Overrides, as_tables, load_recipe, merged
from demur.files import make_folder
from demur.io.phantoms import FIRST_SCANNER, SECOND_SCANNER, write_empty_frames, write_exams, write_phantoms
from demur.model.loaded import load
from demur.options import DemoOptions
from demur.progress import say, track
from demur.studies.adapt.adapt import adapt
from demur.studies.develop.train import train
from demur.studies.evaluate.evaluate import evaluate
from demur.studies.folders import METRICS, already_holds, as_folder
from demur.studies.monitor.monitor import monitor
from demur.studies.output import Result
from demur.studies.predict import predict
from demur.workers import parallel_map

_COHORTS = {
    "synthetic-development": (write_phantoms, 1000, FIRST_SCANNER),
    "synthetic-new-cases": (write_phantoms, 100, FIRST_SCANNER),
    "synthetic-second-scanner": (write_phantoms, 500, SECOND_SCANNER),
    "synthetic-no-lesion": (write_empty_frames, 100, FIRST_SCANNER),
    "synthetic-exams": (write_exams, 200, FIRST_SCANNER),
    "synthetic-new-exams": (write_exams, 12, FIRST_SCANNER),
}
_SITE_TARGETS = {"policy.rule_out.target": 0.95, "policy.rule_in.target": 0.9}
_EXAM_TARGETS = _SITE_TARGETS | {"policy.rule_out.target": 0.9, "policy.rule_out.ceiling": 0.2}
_OUTPUTS = ("train", "predictions.csv", "monitor", "evaluate", "adapt", "exams", "patients.csv")
_EXPLAINED = "found"


def _same_file(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)


def _write_cohorts(folder: Path, force: bool) -> list[Path]:
    """Write the phantoms and return where each cohort is. Those that an interrupted demo left are no obstacle."""
    make_folder(folder)
    with TemporaryDirectory(prefix=".phantoms-", dir=folder) as temporary:
        scratch = Path(temporary)

        def write_one(seed: int) -> Path:
            name, (write, count, scanner) = list(_COHORTS.items())[seed]
            return write(scratch / name, count, scanner, seed).relative_to(scratch)

        manifests = list(track(parallel_map(write_one, range(len(_COHORTS))), "Generating cohorts", len(_COHORTS)))
        files = sorted(path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file())
        needed = [name for name in files if not _same_file(scratch / name, folder / name)]
        taken = [str(name) for name in needed if os.path.lexists(folder / name)]
        if taken and not force:
            raise already_holds(folder, taken if len(taken) <= 3 else [*taken[:2], f"and {len(taken) - 2} more"])
        for name in needed:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            shutil.move(scratch / name, folder / name)
    return [folder / manifest for manifest in manifests]


def _training_overrides(overrides: Overrides) -> Overrides:
    """The user's settings, with `find_lesions` on unless they rule that out."""
    recipe = load_recipe("demo", overrides)
    if (recipe.method, recipe.protocol) != ("heads", "cross-fit"):
        return overrides
    return merged({"find_lesions": True}, as_tables(overrides))


@command(DemoOptions)
def demo(options: DemoOptions) -> Result:
    """Train on one synthetic scanner, meet a second and adapt to it, then certify one answer for each patient."""
    folder, cache, force = as_folder(options.out), options.cache, options.force
    overrides = _training_overrides(options.overrides)
    taken = [name for name in _OUTPUTS if (folder / name / METRICS).exists() or (folder / name).is_file()]
    if taken and not force:
        raise already_holds(folder, taken)
    say("Generating synthetic ultrasound-like phantoms. They show no real anatomy.")
    development, new, site, empty, exams, new_exams = _write_cohorts(folder, force)
    finds = load_recipe("demo", overrides).find_lesions
    trained = train(
        development,
        folder / "train",
        recipe="demo",
        overrides=overrides,
        no_lesion=empty if finds else None,
        cache=cache,
        force=force,
    )
    model = load(folder / "train" / "model")
    say("Predicting new cases, then monitoring, testing and adapting on the second scanner.")
    steps = {"1. Train on the first scanner": trained}
    steps["2. Predict new cases"] = predict(model, new, out=folder / "predictions.csv", force=force)
    steps["3. Monitor the second scanner, without labels"] = monitor(
        model, site, folder / "monitor", cache=cache, force=force
    )
    steps["4. External test there"] = evaluate(model, site, folder / "evaluate", cache=cache, force=force)
    steps["5. Adapt to it, with targets that 500 cases can certify"] = adapt(
        model, site, folder / "adapt", overrides=_SITE_TARGETS, cache=cache, force=force
    )
    say("Certifying whole exams, each of several frames.")
    steps["6. Back at the first scanner, certify one answer for each patient's frames"] = adapt(
        model, exams, folder / "exams", per="patient", find=finds, overrides=_EXAM_TARGETS, cache=cache, force=force
    )
    steps["7. Answer for new patients"] = predict(
        folder / "exams" / "model",
        new_exams,
        out=folder / "patients.csv",
        per="patient",
        find=finds,
        explain=folder / _EXPLAINED,
        force=force,
    )
    summary = ["All of this is synthetic data, and says nothing about real patients."]
    for title, result in steps.items():
        places = [line for line in result.summary if line.startswith(("Report:", "Model:", "Predictions:"))]
        summary += ["", title, *(f"   {line}" for line in [result.summary[0], *places])]
    findings = {name.partition(".")[0]: result.findings for name, result in zip(_OUTPUTS, steps.values(), strict=True)}
    return Result(folder, summary, findings)
