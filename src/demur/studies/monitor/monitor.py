"""`demur monitor`: has the input drifted? It needs no labels."""

from typing import Unpack

from demur.arguments import checks_arguments
from demur.data.problems import refuse_chosen
from demur.documented import documented
from demur.files import PathLike
from demur.io.reading import CohortSource, paths_among
from demur.io.rows import Reading, ReadOptions
from demur.io.sites import Naming
from demur.model.loaded import Model, predictor_of
from demur.model.table import table_in_input_order
from demur.progress import Notices
from demur.stats.drift import Batch
from demur.studies.folders import output_folder
from demur.studies.monitor.report import Monitoring, drift_findings, monitoring_report
from demur.studies.options import names
from demur.studies.output import Result, publish
from demur.studies.scored import score_cohort


@checks_arguments
@documented()
def monitor(
    model: Model | PathLike,
    cohort: CohortSource,
    out: PathLike,
    *,
    cohort_name: str | None = None,
    cropped: bool = False,
    find: bool = False,
    skip_bad: bool = False,
    images: bool = True,
    cache: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Compare a batch with the model's reference. The result's `alarm` says whether it has moved."""
    predictor, notices = predictor_of(model, device, precision, cropped), Notices()
    with output_folder(out, paths_among([cohort, predictor.path]), force) as output:
        read = predictor.read(
            [cohort],
            ReadOptions.of(reading),
            notices,
            skip_bad=skip_bad,
            naming=Naming(names=names(cohort_name)),
            find=find,
        )
        output.spare(read.files)
        refuse_chosen(read.cases.id, read.extra)
        predictor, read = predictor.for_cohort(read, notices)
        card = predictor.card
        checked, measured = score_cohort(predictor, read, predictor.known_outcomes(read, notices), [], cache, notices)
        if seen := checked.seen_in(card.training_images).sum():
            notices.add(
                f"{seen} cases were in the training set. They look more familiar than new ones, which can "
                "raise an alarm."
            )
        decisions = predictor.decider.decide(measured)
        batch = Batch.of(decisions[checked.patients.drawn])
        found = Monitoring(
            **drift_findings(batch, card.reference).fields(),
            cases=len(read),
            cohort=read.name,
            model=predictor.id,
            policy=card.policy,
            left_out=checked.left_out,
        )
        table = table_in_input_order(checked, decisions, card.classes)
        return publish(
            output, "monitor", found, monitoring_report(found, batch, card), notices, table, images, predictor.boxes
        )
