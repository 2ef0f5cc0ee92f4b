"""`demur monitor`: has the input drifted? It needs no labels."""

from typing import Unpack

from demur.cohorts.splits import patient_groups
from demur.files import PathLike
from demur.findings.monitoring import drift_findings
from demur.images.loading import UNUSABLE
from demur.inference.model import Model, Predictor
from demur.progress import Notices
from demur.report.monitoring import monitoring_report
from demur.stats.arrays import one_per_patient
from demur.workflows.options import Reading, read_options
from demur.workflows.output import Result, document, output_folder


def monitor(
    model: Model | PathLike,
    cohort: PathLike,
    out: PathLike,
    *,
    skip_bad: bool = False,
    images: bool = True,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Compare a batch with the model's reference. The result's `alarm` says whether it has moved."""
    predictor, notices = Predictor(model, device, precision), Notices()
    card = predictor.card
    with output_folder(out, [cohort, predictor.model.path], force) as output:
        read = predictor.read([cohort], read_options(reading), notices, skip_bad=skip_bad)
        output.spare(read.files)
        predicted = predictor.run(read, predictor.known_outcomes(read, notices), notices, digests=True)
        known = set(card.training_images)
        if seen := sum(not known.isdisjoint(own) for own in predicted.digests):
            notices.add(
                f"{seen} cases were in the training set. They look more familiar than new ones, which can "
                "raise an alarm."
            )
        batch = predicted.table[
            one_per_patient(patient_groups(read.cases.patient.tolist(), predicted.digests), card.seed)
        ]
        findings = {"cases": len(read), "cohort": read.name, "model": predictor.model.id, "policy": card.policy}
        unscored = [problem for problem in predicted.problems if problem.problem in UNUSABLE]
        found = document("monitor", findings | drift_findings(batch, card.reference) | {"left_out": unscored}, notices)
        return output.publish(found, monitoring_report(found, batch, card), predicted.table, images)
