"""`demur monitor`: has the input drifted? It needs no labels."""

from demur.arguments import command, names
from demur.data.problems import refuse_chosen
from demur.errors import InputError
from demur.io.reading import paths_among
from demur.io.sites import Naming
from demur.model.loaded import predictor_of
from demur.model.table import table_in_input_order
from demur.options import MonitorOptions
from demur.progress import Notices
from demur.studies.folders import output_folder
from demur.studies.monitor.report import Monitoring, drift_findings, monitoring_report
from demur.studies.output import Result, publish
from demur.studies.scored import score_cohort


@command(MonitorOptions)
def monitor(options: MonitorOptions) -> Result:
    """Compare a batch with the model's reference. The result's `alarm` says whether it has moved."""
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    with output_folder(options.out, paths_among([options.cohort, predictor.path]), options.force) as output:
        naming = Naming(None, names(options.cohort_name), names(options.cohort_description))
        read = predictor.read([options.cohort], options, notices, naming=naming)
        read = predictor.to_search(read) if options.find else read
        output.spare(read.files)
        refuse_chosen(read.cases.id, read.extra)
        scored = score_cohort(predictor, read, predictor.known_outcomes(read, notices), options.cache, notices)
        card, checked = scored.card, scored.cases
        if not card.certificate.in_force:
            raise InputError(
                f"The model has no certificate for {card.certificate.scope}, and so no reference to compare them "
                "with. demur adapt sets both from labelled cases."
            )
        if seen := checked.seen_in(card.provenance.images).sum():
            notices.add(
                f"{seen} cases were in the training set. They look more familiar than new ones, which can "
                "raise an alarm."
            )
        notices.add(*scored.predictor.scope_notices(scored.scores))
        decisions = scored.decider.decide(scored.measured)
        batch = decisions[checked.patients.drawn].batch
        found = Monitoring(
            **drift_findings(batch, card.certificate.reference).fields(),
            cases=len(read),
            cohort=read.name,
            model=predictor.id,
            policy=card.certificate.policy,
            left_out=checked.left_out,
        )
        report, table = monitoring_report(found, batch, card), table_in_input_order(checked, decisions, card)
        return publish(output, "monitor", found, report, notices, table, options.images, card)
