"""`demur monitor`: has the input drifted? It needs no labels."""

from demur.arguments import command, names
from demur.data.problems import refuse_chosen
from demur.io.reading import paths_among
from demur.io.rows import ReadOptions
from demur.io.sites import Naming
from demur.model.loaded import predictor_of
from demur.model.table import table_in_input_order
from demur.options import MonitorOptions
from demur.progress import Notices
from demur.stats.drift import Batch
from demur.studies.folders import output_folder
from demur.studies.monitor.report import Monitoring, drift_findings, monitoring_report
from demur.studies.output import Result, publish
from demur.studies.scored import score_cohort


@command(MonitorOptions)
def monitor(options: MonitorOptions) -> Result:
    """Compare a batch with the model's reference. The result's `alarm` says whether it has moved."""
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    with output_folder(options.out, paths_among([options.cohort, predictor.path]), options.force) as output:
        read = predictor.read(
            [options.cohort],
            ReadOptions.of(options),
            notices,
            skip_bad=options.skip_bad,
            naming=Naming(None, names(options.cohort_name), names(options.cohort_description)),
            find=options.find,
        )
        output.spare(read.files)
        refuse_chosen(read.cases.id, read.extra)
        predictor, read = predictor.for_cohort(read, notices)
        card = predictor.card
        checked, measured = score_cohort(
            predictor, read, predictor.known_outcomes(read, notices), [], options.cache, notices
        )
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
            output,
            "monitor",
            found,
            monitoring_report(found, batch, card),
            notices,
            table,
            options.images,
            predictor.boxes,
        )
