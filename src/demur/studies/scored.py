"""A cohort as a saved model scores it: the steps that `evaluate`, `adapt`, `plan` and `monitor` share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from demur.arguments import Cohorts, names
from demur.data.case import UNUSABLE
from demur.data.checked import CheckedCohort, file_problems, label_conflicts, missing_labels, refuse, refuse_chosen
from demur.data.cohort import Cohort
from demur.data.labels import class_names, listed, outcomes, positive_classes
from demur.data.policy import Evidence, Gate, PolicySettings
from demur.errors import InputError, option
from demur.files import PathLike
from demur.model.cache import Cache
from demur.model.card import Adaptation, Certificate, ModelCard, Scope, Source, now
from demur.model.decide import Decider, Decisions, Measured
from demur.model.loaded import predictor_of
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase, commonest_kind
from demur.model.table import IMAGE_TABLE, image_table
from demur.options import AdaptOptions, EvaluateOptions, MonitorOptions, PlanOptions, PositiveOptions
from demur.progress import Notices
from demur.report.findings.performance import Triaged
from demur.stats.familiarity import site_cutoff
from demur.stats.policy import SiteFit
from demur.studies.output import Run, started
from demur.studies.study import named_inputs, unblinded

_MOST_UNFAMILIAR = 0.5
_MOST_WITHOUT_AN_ID = 0.1


@contextmanager
def model_and_cohort(
    command: str,
    options: AdaptOptions | EvaluateOptions | MonitorOptions | PlanOptions,
    cohorts: Cohorts,
    *written: str,
    site: str | None = None,
    plan: Path | None = None,
    more_inputs: Sequence[object] = (),
) -> Iterator[tuple[Run, Predictor, Cohort]]:
    """Load the model, start the run and read the cohort. Cases that a plan chose are refused without their `plan`."""
    sources, naming = named_inputs(cohorts, options, site)
    predictor = predictor_of(options.model, options.device, options.precision, options.cropped, each_has_lesion=True)
    positive = names(options.positive) if isinstance(options, PositiveOptions) else None
    with started(command, options, [*sources, predictor.path, plan, *more_inputs], IMAGE_TABLE, *written) as run:
        cohort = predictor.read(sources, options, run.notices, positive=positive, naming=naming)
        run.output.spare(cohort.files)
        if plan is None:
            refuse_chosen(cohort.cases.id, cohort.extra)
        yield run, predictor, cohort


def cohort_outcome(cohort: Cohort, card: ModelCard, options: PositiveOptions) -> dict[str, bool]:
    """Whether each of the cohort's classes is positive. The options may name classes, but not contradict the model."""
    classes, rename = class_names(cohort.cases.label), option("label_map", {"OLD": "NEW"})
    known = outcomes(classes, card.classes, card.positive)
    if not names(options.positive):
        if unknown := [name for name in classes if name not in known]:
            raise InputError(
                f"The model has no class {listed(unknown)}; its classes are {listed(card.classes)}. Rename them with "
                f"{rename} (NA is a label that is missing), or name this cohort's positive classes with "
                f"{option('positive')}."
            )
        return known
    positive = positive_classes(classes, names(options.positive))
    if flipped := [name for name in known if known[name] != (name in positive)]:
        raise InputError(
            f"{option('positive')} counts {listed(flipped)} the other way round from the model, whose positive class "
            f"is {listed(card.positive)}. Its thresholds are for that outcome alone. If this cohort codes its classes "
            f"differently, rename them with {rename}."
        )
    return {name: name in positive for name in classes}


def require_labels(cohort: Cohort, may_lack_some: bool, notices: Notices) -> None:
    """Refuse a cohort without labels, and one with gaps unless it `may_lack_some`."""
    if not cohort.cases.label.any():
        raise InputError(
            f"{cohort.name} has no labels. Name their column with {option('columns', {'label': 'NAME'})}, or use "
            "demur monitor, which needs none."
        )
    if not may_lack_some:
        return refuse(missing_labels(cohort), "count each as the worst outcome")
    if missing := int((cohort.cases.label == "").sum()):
        notices.add(
            f"{missing} cases have no label. Each counts against its tier as the worst outcome, and toward no other "
            "figure. The report lists them."
        )


def require_boxes(cohort: Cohort, predictor: Predictor) -> None:
    if predictor.needs_box and not cohort.boxed:
        raise InputError(
            f"No case has a box, so none could get a tier. Give boxes, or {option('cropped', True)} if these are crops."
        )


@dataclass(frozen=True)
class ScoredCohort:
    """Cases in key order, under the certificate for the commonest kind of them."""

    predictor: Predictor
    cases: CheckedCohort
    scores: Sequence[ScoredCase]

    @cached_property
    def certificate(self) -> Certificate:
        return self.predictor.certificate_for(*commonest_kind(self.scores))

    @property
    def card(self) -> ModelCard:
        return self.predictor.card.led_by(self.certificate)

    @cached_property
    def measured(self) -> Measured:
        return self.predictor.measure(self.scores, self.certificate)

    @property
    def decider(self) -> Decider:
        return Decider.of(self.card, self.certificate)

    @cached_property
    def decisions(self) -> Decisions:
        return self.decider.decide(self.measured)

    @property
    def scope(self) -> Scope:
        """What a certificate that is set on these scores covers."""
        return self.certificate.scope.model_copy(update={"arithmetic": self.predictor.arithmetic})

    @property
    def known_to_be_new(self) -> bool:
        return self.cases.patients.fairly_drawn and not self.cases.cohort.in_another_split.any()

    def write_images(self, run: Run) -> None:
        """The second table, if the cases are exams."""
        order = self.cases.input_order
        exams, scores = self.cases.cohort.take(order), [self.scores[case] for case in order]
        if (table := image_table(self.predictor, exams, scores, self.cases.outcome)) is not None:
            run.write(table, IMAGE_TABLE)

    def triaged(self, decisions: Decisions) -> Triaged:
        return replace(Triaged.of(self.cases, decisions), unblinded=unblinded(self.cases.cohort.extra))

    @property
    def labelled(self) -> CheckedCohort:
        if self.cases.unlabelled.all():
            raise InputError("None of the cases that are new to the model has a label.")
        return self.cases.without(self.cases.unlabelled, "missing_label", "It has no label.")

    def new_to_the_model(self, images: Collection[str], used_for: str, notices: Notices) -> "ScoredCohort":
        """Without the cases that are among `images`, which are no test of it. Their patients' other cases go too."""
        seen = self.cases.same_patient_as(self.cases.seen_in(images))
        if seen.all():
            raise InputError(f"Every case has an image that the model was {used_for} on. This needs new cases.")
        if seen.any():
            notices.add(f"{seen.sum()} cases are left out, as the model was {used_for} on an image of their patient.")
        cases = self.cases.without(seen, "in_training", f"The model was {used_for} on an image of this patient.")
        return ScoredCohort(self.predictor, cases, [self.scores[case] for case in np.flatnonzero(~seen).tolist()])

    def with_settled_labels(self, skip_bad: bool) -> "ScoredCohort":
        """Two labels on one lesion are refused, or with `skip_bad` both count as missing."""
        cohort, conflicts = self.cases.cohort, label_conflicts(self.cases.cohort, self.cases.checks)
        if not skip_bad:
            refuse(conflicts, "count their labels as missing")
        labels = cohort.cases.label.mask(cohort.cases.id.isin({own.id for own in conflicts}), "")
        return replace(self, cases=replace(self.cases, cohort=replace(cohort, cases=cohort.cases.assign(label=labels))))

    def site_gate(self, settings: PolicySettings, notices: Notices) -> Gate:
        measured, gate = self.measured, self.certificate.gate
        if not measured.scored.any():
            raise InputError("Every case is blank or unreadable, so there is nothing to adapt to.")
        distances = measured.unfamiliarity[self.cases.patients.drawn & (measured.withheld == "")]
        cutoff = site_cutoff(distances, settings.familiar_share, gate.development_cutoff)
        gate = gate.model_copy(update={"cutoff": cutoff, "enabled": settings.familiarity_gate})
        gate = gate.for_bags_of([own.tiles for own in self.scores])
        if (unfamiliar := np.mean(measured.stopped_by(gate.limit) == "unfamiliar")) > _MOST_UNFAMILIAR:
            notices.add(
                f"{unfamiliar:.0%} of these cases are stopped even by the widest gate allowed. Train a model on "
                "images like them."
            )
        return gate

    def before_any_site_map(self, gate: Gate) -> Decisions:
        """The scores that a new certificate is set on. A new site map replaces an old one; they never stack."""
        decider = replace(self.decider, site_map=None, cutoff=gate.limit, tiles=gate.tiles, in_force=True)
        return decider.decide(self.measured)


def score_cases(
    predictor: Predictor, cohort: Cohort, cache: PathLike | None, notices: Notices, fingerprint: bool = False
) -> list[ScoredCase]:
    """The cache only saves time here, so this goes on if the default one can't be written."""
    store = Cache(cache)
    with ExitStack() as stack:
        try:
            stack.enter_context(store.in_use())
        except OSError as error:
            if cache is not None:
                raise
            notices.add(f"No features are kept, as the cache can't be used: {error.strerror}.")
        else:
            predictor = predictor.with_cache(store)
        chunks = predictor.stream(cohort, notices, fingerprint)
        return [replace(case, tile_maps=()) for chunk in chunks for case in chunk]


def score_cohort(
    predictor: Predictor, cohort: Cohort, outcome: Mapping[str, bool], cache: PathLike | None, notices: Notices
) -> ScoredCohort:
    """Unusable cases stay, to go to review, and are listed as left out."""
    predictor, cohort = predictor.for_cohort(cohort, notices)
    scores = score_cases(predictor, cohort, cache, notices, fingerprint=True)
    checks = [case.check for case in scores]
    checked = CheckedCohort.of(cohort, checks, outcome, predictor.card.seed)
    notices.add(*checked.patients.caveats(checked.cohort.keys))
    if shared := cohort.in_another_split.sum():
        notices.add(
            f"{shared} cases are of patients who are also in another split. A model keeps no patient ids, so if it was "
            "trained on that split, these results are too good and no bound here is exact."
        )
    if twice := checked.at_two_sites:
        notices.add(
            f"{twice} cases share an image or a patient with another site. Each such patient counts once in a bound."
        )
    unscored = [problem for problem in file_problems(cohort.cases.id, checks) if problem.problem in UNUSABLE]
    return ScoredCohort(predictor, replace(checked, left_out=unscored), [scores[row] for row in checked.row])


def inherited_settings(certificate: Certificate) -> PolicySettings:
    """The model's targets, to be certified whatever its own kind of policy, and however often a site tries."""
    return certificate.settings.model_copy(update={"kind": "certified", "looks": "many"})


def site_evidence(source: Source, is_new: bool, independent: bool, notices: Notices) -> Evidence:
    """A bound is exact only on new cases of patients who are known to differ, by their ids or on the user's word."""
    if independent or source.without_patient <= _MOST_WITHOUT_AN_ID * source.cases:
        return "exact" if is_new else "unverified"
    notices.add(
        f"{source.without_patient} of {source.cases} cases have no patient id, so the evidence is unverified. Add a "
        f"patient column, or {option('independent', True)} if each case is another patient's."
    )
    return "unverified"


def renewed(
    start: Certificate, scope: Scope, fit: SiteFit, settings: PolicySettings, gate: Gate, adaptation: Adaptation
) -> Certificate:
    """It keeps the members' calibration, and for now the reference and the performance, of `start`."""
    thresholds = {"site_map": fit.site_map, "gate": gate, "policy": fit.mapped_policy, "settings": settings}
    return start.model_copy(
        update={"scope": scope, "in_force": True, "created": now(), "adaptation": adaptation, **thresholds}
    )
