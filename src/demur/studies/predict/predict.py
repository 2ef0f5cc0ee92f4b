"""`demur predict`: triage cohorts, folders or single images into a CSV file."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from demur.arguments import command, names
from demur.data.policy import TIERS
from demur.errors import InputError, on_command_line, option
from demur.files import atomic
from demur.io.reading import as_sources
from demur.io.tables.cells import write_csv
from demur.model.cache import Cache
from demur.model.loaded import predictor_of
from demur.model.table import prediction_table
from demur.options import PredictOptions
from demur.progress import Notices
from demur.studies.folders import new_file, spare_inputs
from demur.studies.output import Result, kept_columns, with_columns
from demur.studies.predict.maps import write_explanations, write_heat_maps


def _check_picture_folder(folder: Path, inputs: frozenset[Path], force: bool) -> None:
    spare_inputs([folder], inputs)
    if folder.is_file():
        raise InputError(f"The pictures need a folder, and {folder} is a file.")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise InputError(
            f"{folder} is not empty. Choose another folder, or add {option('force', True)} to write into it."
        )


def _summary(tiers: Counter[str], reasons: Counter[str]) -> list[str]:
    counts, cases = ", ".join(f"{tiers[name]} {name}" for name in TIERS), tiers.total()
    lines = [f"{cases} {'case' if cases == 1 else 'cases'}: {counts}."]
    if reasons:
        lines.append(f"Reasons for review: {', '.join(f'{count} {name}' for name, count in reasons.most_common())}.")
    return lines


@command(PredictOptions)
def predict(options: PredictOptions) -> Result:
    """Stream predictions to a CSV file."""
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    cohort = predictor.read(as_sources([options.inputs]), options, notices, options.box)
    cohort = predictor.to_search(cohort) if options.find else cohort
    read_only, outcome = cohort.files | {predictor.path}, predictor.known_outcomes(cohort, notices)
    kept = cohort.extra[kept_columns(cohort.extra, names(options.keep))]
    path = new_file(options.out, read_only, options.force)
    pictures = Path(options.explain) if options.explain else path.with_name(f"{path.stem}_heatmaps")
    if options.explain or pictures.exists():
        _check_picture_folder(pictures, read_only, options.force)
    tiers, reasons, tables, has_slides = Counter[str](), Counter[str](), [], False
    with atomic(path) as scratch, ExitStack() as stack:
        if options.cache is not None:
            stack.enter_context((store := Cache(options.cache)).in_use())
            predictor = predictor.with_cache(store)
        for scored in predictor.stream(cohort, notices):
            rows = slice(tiers.total(), tiers.total() + len(scored))
            cases, decisions = cohort.cases.iloc[rows], predictor.decide(scored, notices)
            table = with_columns(prediction_table(cases, outcome, decisions, predictor.card), kept.iloc[rows])
            write_csv(table, scratch, append=bool(tiers))
            if not on_command_line.is_set():  # The command shows no rows, so its memory stays flat.
                tables.append(table)
            tiers.update(decisions.tier)
            reasons.update(filter(None, decisions.reason))
            for name, case in zip(cases.id, scored, strict=True):
                if case.unit == "slide":
                    has_slides = True
                    write_heat_maps(predictor, name, case, pictures)
            if options.explain:
                whole = (options.explain_with or predictor.card.explain) == "ensemble"
                explained = zip(cases.id, decisions.predicted_class, cohort.views[rows], decisions.region, strict=True)
                write_explanations(predictor, explained, pictures, whole)
    summary = [*_summary(tiers, reasons), f"Predictions: {path}"]
    if options.explain or has_slides:
        summary.append(f"Maps (qualitative): {pictures}")
    findings = {"cases": len(cohort), "tiers": dict(tiers), "reasons": dict(reasons), "notices": list(notices)}
    return Result(path, summary, findings, pd.concat(tables) if tables else None)
