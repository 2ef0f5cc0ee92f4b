"""A model folder at work: the steps from a cohort to its decisions. Not public."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.boxes import Box, checked_box
from demur.data.case import CaseCheck, View
from demur.data.cohort import Cohort, Problem
from demur.data.labels import class_names, listed, outcomes
from demur.data.problems import MIDDLE_FRAME, file_problems, nothing_usable, refuse, summarise
from demur.errors import InputError
from demur.files import file_digest
from demur.io.reading import Purpose, Source, read_cohort
from demur.io.rows import ReadOptions
from demur.io.sites import Naming
from demur.io.slides import is_slide
from demur.model.cache import Cache
from demur.model.card import BoxKind, ModelCard
from demur.model.decide import Decider
from demur.model.decisions import Measured
from demur.model.explain import Explainer
from demur.model.finder import FoundScore, LesionFinder, score_frames
from demur.model.folder import CARD_FILE, read_card, read_weights
from demur.model.found import Risk, cine_notices, finder_notices, given_placements, lesion_distances, measure_found
from demur.model.probe import open_finder, open_scorer, runtime_for
from demur.model.scoring import CaseScore, Scorer, Scores, batched, crop_piece, pieces
from demur.progress import Notices, track
from demur.stats.arrays import Bools
from demur.stats.familiarity import Familiarity

_CHUNK = 256
RANDOM_WEIGHTS = "This model's trunk started from random weights, not pretrained ones. It is for tests only."
NO_FINDER = "--find needs a model that was trained with --set find_lesions=true, and no --cropped."
NO_BOX = (
    "This model was trained on boxed lesions, and {} no box. Its thresholds say nothing of whole frames, so "
    "{} to review. Give a box (xmin, ymin, xmax, ymax), or say with {} that the image is already a crop of the lesion."
)
CROPPED = (
    "Images with no box are taken as crops of the lesion. The model's bounds cover them only if they are cut like "
    "its own: the lesion's box, with {} of its width and height added on each side."
)


@dataclass(frozen=True)
class Chunk:
    """Some consecutive cases of a cohort, scored."""

    rows: slice
    scores: list[CaseScore]
    measured: Measured


@dataclass(frozen=True)
class Predictor:
    path: Path
    id: str
    card: ModelCard
    explainer: Explainer
    familiarity: Familiarity
    scorer: Scorer
    notices: Sequence[str]
    """What holds for every answer that it gives."""
    cropped: bool = False
    """Images with no box are crops of the lesion already."""
    finder: LesionFinder | None = None
    boxes: BoxKind | None = None
    """Set where `card` has been narrowed to one of the two certificates of `whole_card`."""
    whole_card: ModelCard | None = None

    @classmethod
    def load(cls, path: Path, device: str = "auto", precision: str = "auto") -> "Predictor":
        card = read_card(path)
        runtime = runtime_for(card, device, precision)
        network, familiarity = read_weights(path, card)
        scorer, notices = open_scorer(path, card, network, runtime)
        if card.random_weights:
            notices.append(RANDOM_WEIGHTS)
        model_id, finder = file_digest(path / CARD_FILE)[:16], open_finder(path, card, scorer.runtime)
        explainer = Explainer(network, scorer.runtime)
        return cls(path, model_id, card, explainer, familiarity, scorer, notices, finder=finder)

    def under(self, boxes: BoxKind) -> "Predictor":
        """With just one of its two certificates. Under that for given boxes, it finds none."""
        whole = self.whole_card or self.card
        certificate = whole.finder.certificate if whole.finder and boxes == "found" else whole.certificate
        return replace(self, card=whole.under(certificate), boxes=boxes, whole_card=whole)

    def for_cohort(self, cohort: Cohort, notices: Notices) -> tuple["Predictor", Cohort]:
        """A test or a new threshold is of one certificate: that of most of the cases."""
        if self.finder is None:
            return self, cohort
        if self.cropped or 2 * cohort.boxed > len(cohort):
            narrowed = self.under("given")
            notices.add(*narrowed.box_notices(cohort.has_box))
            return narrowed, cohort
        if cohort.boxed:
            notices.add(f"Most cases have no box, so the boxes of the other {cohort.boxed} are found too, not used.")
        return self.under("found"), cohort.without_boxes()

    @property
    def answer_key(self) -> str:
        """What a stored answer is filed under. It changes whenever the same case might get another answer."""
        return f"{self.id}-{self.scorer.runtime.precision}"

    @property
    def finds(self) -> bool:
        return self.finder is not None and not self.cropped and self.boxes != "given"

    @property
    def needs_box(self) -> bool:
        return self.card.inputs.trained_on_boxes and not (self.cropped or self.finds)

    @property
    def decider(self) -> Decider:
        return Decider.of(self.card)

    def with_cache(self, cache: Cache) -> "Predictor":
        finder = self.finder and replace(
            self.finder, extractor=self.finder.extractor.with_cache(cache, cache.limit / 2)
        )
        return replace(self, scorer=self.scorer.with_cache(cache), finder=finder)

    def resized(self, resize: str) -> "Predictor":
        """The same model, fed crops that are resized another way."""
        crops = [crop.model_copy(update={"resize": resize}) for crop in self.scorer.crops]
        return replace(self, scorer=replace(self.scorer, crops=crops))

    def box_notices(self, has_box: Bools, option: str = "--cropped") -> list[str]:
        """What to say of inputs that are not of the kind that the model was trained on.

        `option` is how this user would say that an image is a crop. It is empty for one who can only draw a box.
        """
        whole = int(np.sum(~has_box))
        if not self.card.inputs.trained_on_boxes:
            cut = f"This model was trained on whole images, and {int(has_box.sum())} cases are cropped to a box."
            return [cut] if has_box.any() else []
        if self.finds and self.card.finder:
            return finder_notices(self.card, self.card.finder, has_box)
        if not whole:
            return []
        if self.cropped:
            return [CROPPED.format(f"{self.scorer.crops[0].margin:.0%}")]
        if not option:
            return []
        if len(has_box) == 1:
            return [NO_BOX.format("this case has", "it goes", option)]
        return [NO_BOX.format(f"{whole} of {len(has_box)} cases have", "they go", option)]

    def read(
        self,
        inputs: Sequence[Source],
        options: ReadOptions,
        notices: Notices,
        box: Sequence[float] | None = None,
        skip_bad: bool = False,
        positive: Sequence[str] | None = None,
        naming: Naming | None = None,
        find: bool = False,
    ) -> Cohort:
        """A malformed annotation stops everything, as it often means that the other rows are misread too.

        A command that rests on the labels gives `positive`, which is empty for the model's own.
        """
        if not inputs or (box is not None and len(box) != 4):
            raise InputError("Give at least one input, and a box as four numbers: xmin, ymin, xmax, ymax.")
        checked = None if box is None else checked_box("--box", *_edges(box))
        purpose = Purpose(
            positive=positive or self.card.positive,
            classes=self.card.classes,
            mask_components=self.card.inputs.mask_cases == "components",
            rests_on_labels=positive is not None,
            naming=naming,
        )
        cohort = read_cohort(inputs, options, notices, purpose, checked)
        if find and not self.finds:
            raise InputError(NO_FINDER)
        cohort = cohort.without_boxes() if find else cohort
        named = zip(cohort.cases.id, cohort.views, strict=True)
        faults = [Problem(name, "bad_annotation", view.fault) for name, views in named for view in views if view.fault]
        if not skip_bad:
            refuse(faults, "send them to review")
        notices.add(*self.notices)
        if unnamed := (cohort.unnamed & np.array([bool(key.lesion) for key in cohort.keys])).sum():
            notices.add(
                f"{unnamed} cases name a lesion but no patient, so they may be views of another case. If cells "
                "were merged, fill the patient down."
            )
        notices.add(*self.box_notices(cohort.has_box))
        return cohort

    def known_outcomes(self, cohort: Cohort, notices: Notices) -> dict[str, bool]:
        names = class_names(cohort.cases.label)
        known = outcomes(names, self.card.classes, self.card.positive)
        if unknown := [name for name in names if name not in known]:
            notices.add(f"The model has no class {listed(unknown)}, so those cases are left without a label.")
        return known

    def score(
        self, cases: Iterable[Sequence[View]], fingerprint: bool = False, on_workers: bool = True
    ) -> Iterator[CaseScore]:
        crop = partial(crop_piece, crops=list(dict.fromkeys(self.scorer.crops)), fingerprint=fingerprint)
        for searched, run in groupby(cases, self._is_searched):
            if searched and self.finder:
                yield from score_frames(self.finder, self.scorer, run, fingerprint, on_workers)
            else:
                yield from self.scorer.cases(pieces(run, self.card.inputs.slides), crop, on_workers)

    def _is_searched(self, views: Sequence[View]) -> bool:
        if not self.finds or all(view.box for view in views):
            return False
        return not any(view.on_disk and is_slide(view.path) for view in views)

    def _measure_given(self, cases: Sequence[CaseScore], has_box: Bools) -> Measured:
        scores, needs_box = Scores.of(cases), self.card.inputs.trained_on_boxes and not self.cropped
        measured = Measured(
            scores.logits, self.familiarity.distance(scores.embeddings), scores.status, ~has_box & needs_box
        )
        return (
            replace(measured, placement=given_placements([case.check for case in cases], has_box))
            if self.finder
            else measured
        )

    def measure(self, cases: Sequence[CaseScore], has_box: Bools) -> Measured:
        if not (found := [case for case in cases if isinstance(case, FoundScore)]):
            return self._measure_given(cases, has_box)
        risk = Risk.of(self.whole_card or self.card)
        parts = [measure_found(found, lesion_distances(found, self.familiarity), risk)]
        given = np.array([not isinstance(case, FoundScore) for case in cases])
        if given.any():
            parts.append(self._measure_given(list(compress(cases, given)), has_box[given]))
        return Measured.joined(parts)[np.argsort(np.argsort(given, kind="stable"))]

    def stream(self, cohort: Cohort, notices: Notices, fingerprint: bool = False) -> Iterator[Chunk]:
        """A few hundred cases at a time. It ends in an error if not one of them could be read."""
        scored = track(self.score(cohort.views, fingerprint), "Predicting", len(cohort))
        has_box, readable, problems = cohort.has_box, False, []
        for number, scores in enumerate(batched(scored, _CHUNK)):
            rows, checks = slice(number * _CHUNK, (number + 1) * _CHUNK), [score.check for score in scores]
            problems += file_problems(cohort.cases.id[rows], checks)
            readable |= any(check.status != "unreadable" for check in checks)
            if any(check.middle_frame for check in checks):
                notices.add(MIDDLE_FRAME)
            notices.add(*cine_notices(scores))
            yield Chunk(rows, scores, self.measure(scores, has_box[rows]))
        if not readable:
            raise nothing_usable(cohort.name, problems)
        notices.add(*summarise(problems))

    def run(self, cohort: Cohort, notices: Notices, fingerprint: bool = False) -> tuple[list[CaseCheck], Measured]:
        checks, parts = [], []
        for chunk in self.stream(cohort, notices, fingerprint):
            checks += [score.check for score in chunk.scores]
            parts.append(chunk.measured)
        return checks, Measured.joined(parts)


def _edges(box: Sequence[float]) -> list[float]:
    """A row of a DataFrame is read by its names, not by their order."""
    if not isinstance(box, pd.Series) or not any(isinstance(name, str) for name in box.index):
        return list(box)
    if set(box.index) != set(Box._fields):
        raise InputError(f"The box has {', '.join(map(str, box.index))}. It needs xmin, ymin, xmax and ymax.")
    return [box[edge] for edge in Box._fields]
