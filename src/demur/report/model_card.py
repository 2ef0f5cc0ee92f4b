"""The end of a report: the cohort, the model card, and what is left for the authors to report."""

from collections.abc import Sequence

from demur.data.cohort import Problem
from demur.data.crop import Crop
from demur.data.performance import Counts
from demur.data.policy import Tier
from demur.errors import option
from demur.io.sites import in_a_row
from demur.model.card import Certificate, ModelCard
from demur.report.findings.study import Characteristics, CohortDescription, Study
from demur.report.page import Block, Bullets, Section, Table
from demur.report.text import WHOLE, Terms, goal_in_words, label_scope, percent, share, supported, threshold
from demur.report.units import UnitWords

_MAX_LISTED = 500
_COVERED = (
    "Participants: the numbers of cases, patients and outcomes, and which cases were left out",
    "Sample size: what these numbers of patients can certify",
    "Model output: probabilities, tiers, and how the thresholds were chosen",
    "Performance: discrimination, calibration and net benefit, with intervals",
    "Model updating: recalibration, shown apart from the frozen result (adapt and assess)",
)
_OF_THE_MODEL = "Predictors and model specification: the preprocessing, the networks and the internal validation"
_FOR_AUTHORS = (
    "The clinical context, the intended users and the place in the care pathway",
    "Sources and dates of the data, the setting, eligibility, and treatments received",
    "The reference standard: how it was set, by whom, and whether they were blinded",
    "How images were acquired and who drew the boxes",
    "Demographics, health inequalities, and why any data are missing",
    "Ethical approval, consent, funding, conflicts of interest, protocol and registration",
    "Sharing of data and code, and patient and public involvement",
    "Interpretation, limitations, and the oversight needed in use",
)


def problem_rows(problems: Sequence[Problem]) -> list[list[str]]:
    return [[problem.id, problem.problem, problem.detail] for problem in problems]


def left_out_table(caption: str, problems: Sequence[Problem]) -> Table:
    if len(problems) > _MAX_LISTED:
        caption += f" The first {_MAX_LISTED} of {len(problems)}; metrics.json has them all."
    return Table(caption, ["Case", "Problem", "Detail"], problem_rows(problems[:_MAX_LISTED]), 3)


def _cohort_section(cohort: CohortDescription, totals: Counts, terms: Terms, more: Sequence[Block]) -> Section:
    rows = [
        [
            terms.shown(row.name),
            "positive" if row.name in cohort.positive else "negative",
            str(row.cases),
            str(row.patients),
            share(row.cases / totals.cases),
        ]
        for row in cohort.classes
    ]
    rows.append(["All", "", str(totals.cases), str(totals.patients), share(1)])
    caption = "The cases by reference standard. Cases that share a patient or an identical image count as one patient."
    patients = "Patients, assumed" if cohort.without_patient else "Patients"
    table = Table(caption, ["Class", "Counts as", "Cases", patients, "Share of cases"], rows, 2)
    left_out = left_out_table("Cases left out, or sent to review unscored.", cohort.left_out)
    return Section("Cohort", [table, *more, left_out])


def _characteristics_section(found: Characteristics) -> Section:
    caption = "The cases by site and outcome."
    if found.not_shown:
        caption += f" Left out, as they may hold ids or free text: {', '.join(found.not_shown)}."
    header = ["Characteristic", *(f"{stratum.site}, {stratum.outcome}" for stratum in found.strata)]
    return Section("Cohort characteristics", [Table(caption, header, found.rows)])


def descriptions(card: ModelCard | None, cohort: CohortDescription | None) -> list[str]:
    """What the user said of the model and of each cohort."""
    said = {card.name: card.about.description} if card else {}
    named = [*said.items(), *(cohort.descriptions.items() if cohort else ())]
    return [f"{name}: {text}" for name, text in named if text]


def _trained_on(card: ModelCard, terms: Terms) -> str:
    made = card.provenance
    classes = ", ".join(f"{terms.shown(name)}: {count}" for name, count in made.class_counts.items())
    assumed = ", some assumed to differ for want of ids" if any(own.without_patient for own in made.trained_on) else ""
    unit = "images" if card.certificate.scope.unit in WHOLE else "cases"
    sources = (
        f" {own.name}: {own.cases} {unit}.{f' {own.description}' if own.description else ''}" for own in made.trained_on
    )
    return f"{made.cases} {unit} ({classes}) of {made.patients} patients{assumed}.{''.join(sources)}"


def _crop_in_words(crop: Crop) -> str:
    switches = {"square": crop.square, "grey": crop.grayscale, "autocontrast": crop.autocontrast}
    used = (name for name, on in switches.items() if on)
    return ", ".join([f"{crop.size} px", f"{percent(crop.margin)} margin", crop.resize, *used])


def _input_in_words(card: ModelCard) -> str:
    crops = "; ".join(dict.fromkeys(_crop_in_words(trunk.crop) for trunk in card.trunks))
    text = f"{'A box round the lesion' if card.inputs.trained_on_boxes else 'The whole image'}: {crops}."
    if card.inputs.encoder:
        text = f"{'Slides, which it turns into' if card.trunks else 'Files of features, with'} {card.inputs.encoder}."
    return f"{text} Beside it: {', '.join(card.clinical_inputs)}." if card.clinical_inputs else text


def _networks_in_words(card: ModelCard) -> str:
    head = card.members[0].head
    if head.kind == "bag":
        return f"{len(card.members)} members, each of which adds a score of the mean tile to one of the top tiles."
    trunks = dict.fromkeys(f"{trunk.architecture} ({trunk.source})" for trunk in card.trunks)
    text = f"{len(card.members)} {'heads on frozen' if head.kind == 'tokens' else 'fine-tuned'} {', '.join(trunks)}"
    return f"{text}, with {head.passes} dropout passes each." if head.passes else f"{text}."


def _target_in_words(tier: Tier) -> str:
    average = f" on average ({supported(tier)})" if tier.lower_bound else ""
    return f"{goal_in_words(tier)}{average}, threshold {threshold(tier.threshold)}"


def _certificate_in_words(certificate: Certificate, terms: Terms) -> str:
    policy, scope = certificate.policy, certificate.scope
    if not certificate.in_force:
        return f"None for {scope.cases}: they go to review."
    tiers = ". ".join(f"{terms.tier(name)}: {_target_in_words(tier)}" for name, tier in policy.tiers.items())
    return f"For {scope}. {policy.kind.capitalize()}, evidence: {policy.evidence}. {tiers}."


def card_rows(card: ModelCard) -> list[tuple[str, str]]:
    """The model in plain words, for reports and for the web page."""
    certificate, recipe, terms = card.certificate, card.provenance.recipe_outline, Terms.of(card)
    gate, site_map, words = certificate.gate, certificate.site_map, UnitWords(certificate.scope.unit).text
    classes = ", ".join(map(terms.shown, card.classes))
    source = "held-out" if recipe.protocol == "holdout" else "out-of-fold"
    method = f"{recipe.folds} folds, thresholds from {source} cases, calibration: {recipe.calibration}"
    gating = f"Cases with unfamiliarity above {gate.cutoff:.3g} go to review." if gate.enabled else "Off."
    rows = [
        ("Name", f"{card.name}. {card.about.description}".strip()),
        ("Task", f"Triage among the classes {classes}. Positive: {terms.positive_class}."),
        ("Input", _input_in_words(card)),
        ("Networks", _networks_in_words(card)),
        ("Trained on", _trained_on(card, terms)),
        ("Method", f"Recipe {recipe.name}: {method}, seed {card.seed}."),
        *(("Certificate", _certificate_in_words(own, terms)) for own in card.certificates),
        ("Familiarity gate", words(gating)),
    ]
    if adapted := certificate.adaptation:
        line = f"slope {site_map.slope:.3g} and intercept {site_map.intercept:.3g}" if site_map else "no recalibration"
        where = f"patients of {adapted.site.name}" if adapted.site else "local patients"
        rows.append(
            ("Adapted", f"From the model with id {adapted.parent}, on {adapted.patients} {where}, with {line}.")
        )
    seen = in_a_row(["the image", *card.clinical_inputs])
    limits = f"It sees {seen} alone, and speaks only for cases like those that set its thresholds."
    limits += f" {label_scope(certificate.policy)}"
    if (unit := certificate.scope.unit) in WHOLE:
        limits += f" Each {unit} gets one answer from all of the images, and no one image or lesion is certified."
    if card.members[0].head.kind == "tokens":
        limits += " Heads on one trunk agree more than separate networks do, so their disagreement is a weak warning."
    made = f"{certificate.created[:10]}, with {card.provenance.libraries}."
    return [*rows, ("Limits", words(limits)), ("Made", made)]


def card_section(rows: Sequence[tuple[str, str]]) -> Section:
    return Section("Model card", [Table("", ["Item", "This model"], rows, 2)])


def closing_sections(
    found: Study,
    totals: Counts,
    terms: Terms,
    rows: Sequence[tuple[str, str]],
    more: Sequence[Block] = (),
    own_model: bool = True,
) -> list[Section]:
    """The cohort with `more` beneath it, its characteristics, the model card of `rows`, and the checklist."""
    covered, left = [*_COVERED, f"Fairness: results in the subgroups named with {option('by')}"], list(_FOR_AUTHORS)
    if own_model:
        covered.append(_OF_THE_MODEL)
    else:
        left.insert(0, _OF_THE_MODEL)
    checklist: list[Block] = [
        "demur's reports supply:",
        Bullets(covered),
        "Only the authors can supply:",
        Bullets(left),
    ]
    cohort = _cohort_section(found, totals, terms, more)
    return [
        cohort,
        _characteristics_section(found.characteristics),
        card_section(rows),
        Section("TRIPOD+AI", checklist),
    ]
