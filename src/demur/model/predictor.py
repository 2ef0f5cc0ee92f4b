"""A model folder at work: the steps from a cohort to its decisions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, tee
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from demur.data.boxes import Box, checked_box
from demur.data.case import CaseCheck, View, image_cases
from demur.data.checked import file_problems, nothing_usable, refuse, summarise
from demur.data.cohort import Cohort, Problem
from demur.data.exams import Per, joined
from demur.data.labels import class_names, listed, outcomes
from demur.errors import InputError, option
from demur.files import file_digest
from demur.io.loading import distinct_frames
from demur.io.reading import Purpose, Source, read_cohort
from demur.io.rows import ReadOptions
from demur.io.sites import Naming, in_a_row
from demur.io.slides import is_slide
from demur.io.tables.covariates import with_values
from demur.model.bags import BagReader, BagScorer
from demur.model.cache import Cache
from demur.model.card import Arithmetic, Boxes, Certificate, ModelCard, Unit, arithmetic_of
from demur.model.decide import Decider, Decisions, Measured, lesion_distances
from demur.model.exams import joined_case, set_aside_notices
from demur.model.explain import Explainer
from demur.model.finder import LesionFinder
from demur.model.folder import CARD_FILE, check_in_torch, open_scorer, read_card, read_weights, runtime_for
from demur.model.scoring import ScoredCase, Scorer, batched, crop_piece, pieces
from demur.options import CaseOptions
from demur.progress import Notices, track
from demur.stats.arrays import Bools
from demur.stats.familiarity import Familiarity

_CHUNK, _SLIDES_CHUNK = 256, 16
RANDOM_WEIGHTS = "This model's trunk started from random weights, not pretrained ones. It is for tests only."


@dataclass(frozen=True)
class Predictor:
    path: Path
    id: str
    card: ModelCard
    explainer: Explainer
    familiarity: Familiarity
    scorer: Scorer
    finder: LesionFinder | None
    notices: Sequence[str]
    """What holds for every answer that it gives."""
    cropped: bool = False
    """Images with no box are crops of the lesion already."""
    each_has_lesion: bool = False
    """Each frame that is searched is known to show a lesion."""
    bags: tuple[BagReader, BagScorer] | None = None
    """How a model of slides scores its cases."""

    @classmethod
    def load(cls, path: Path, device: str = "auto", precision: str = "auto") -> "Predictor":
        card = read_card(path)
        network, familiarity = read_weights(path, card)
        scorer, notices = open_scorer(path, card, network, runtime_for(card, device, precision))
        if card.random_weights:
            notices.append(RANDOM_WEIGHTS)
        model_id, finder = file_digest(path / CARD_FILE)[:16], LesionFinder.load(path, card, scorer.runtime)
        check = partial(check_in_torch, path, card, network)
        explainer = Explainer(network, scorer.runtime, card.certificate.calibrations, check)
        bags = None
        if encoder := card.inputs.encoder:
            reader = BagReader(encoder, next(iter(scorer.extractors), None), card.inputs.slides)
            bags = reader, BagScorer.load(network.head_files, familiarity, card.positive_indices)
        return cls(path, model_id, card, explainer, familiarity, scorer, finder, notices, bags=bags)

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.scorer.runtime)

    @property
    def answer_key(self) -> str:
        """Stored answers are good for as long as this stays the same."""
        return f"{self.id}-{self.arithmetic}{'-no-rule-in' * self.may_box_normal_tissue}"

    @property
    def finds(self) -> bool:
        return self.finder is not None and not self.cropped

    @property
    def needs_box(self) -> bool:
        return self.card.inputs.trained_on_boxes and not (self.cropped or self.finds)

    @property
    def may_box_normal_tissue(self) -> bool:
        return self.finds and not (self.card.empty_frames or self.each_has_lesion)

    def certificate_for(self, unit: Unit, boxes: Boxes) -> Certificate:
        """An exam's certificate counts the boxes on normal frames. An image's rests on frames that show a lesion."""
        own = self.card.certificate_for(unit, boxes, self.arithmetic)
        if (unit, boxes) == ("image", "found") and self.may_box_normal_tissue and own.policy.rule_in.is_open:
            return own.without("normal_tissue", "rule_in")
        return own

    @property
    def certificates(self) -> list[Certificate]:
        """One for each kind of case that the model has any certificate for."""
        return [self.certificate_for(*kind) for kind in self.card.kinds]

    def with_cache(self, cache: Cache) -> "Predictor":
        if self.bags:
            return replace(self, bags=(replace(self.bags[0], cache=cache), self.bags[1]))
        finder = self.finder and replace(
            self.finder, extractor=self.finder.extractor.with_cache(cache, cache.limit / 2)
        )
        return replace(self, scorer=self.scorer.with_cache(cache), finder=finder)

    def in_precision(self, precision: str) -> "Predictor":
        """The same model, opened again."""
        device = "cpu" if precision == "int8" else self.scorer.runtime.device
        return replace(
            Predictor.load(self.path, device, precision), cropped=self.cropped, each_has_lesion=self.each_has_lesion
        )

    def resized(self, resize: str) -> "Predictor":
        """The same model, fed crops that are resized another way."""
        crops = [crop.model_copy(update={"resize": resize}) for crop in self.scorer.crops]
        return replace(self, scorer=replace(self.scorer, crops=crops))

    def without_search(self) -> "Predictor":
        """The same model, sending an image with no box to review."""
        return replace(self, finder=None)

    def to_search(self, cohort: Cohort) -> Cohort:
        """The cohort without its boxes, so that every one is found."""
        if not self.finds:
            raise InputError(
                f"{option('find', True)} needs a model that was trained with "
                f"{option('overrides', {'find_lesions': True})}, and no {option('cropped', True)}."
            )
        return cohort.without_boxes()

    def for_cohort(self, cohort: Cohort, notices: Notices) -> tuple["Predictor", Cohort]:
        """A study is of one source of boxes, that of most of its cases. So either every box is found, or none is."""
        if not self.finds or 2 * cohort.boxed > len(cohort):
            return self.without_search(), cohort
        if cohort.boxed:
            notices.add(
                f"Most cases have no box, so the model searches them all, and ignores the {cohort.boxed} given."
            )
        return self, cohort.without_boxes()

    def box_notices(self, has_box: Bools, cropped_option: str) -> list[str]:
        """What to say of images without a box. `cropped_option` is empty for a user who can only draw one."""
        whole = int(np.sum(~has_box))
        if not (whole and self.card.inputs.trained_on_boxes):
            return []
        if self.cropped:
            return [
                "Images with no box are taken as crops of the lesion. The model's bounds cover them only if each shows "
                f"one, and is cut like its own: the lesion's box, with {self.scorer.crops[0].margin:.0%} of its "
                "width and height added on each side."
            ]
        if self.finds and not self.card.empty_frames:
            return [
                "The finder never saw a frame without a lesion, so a single frame is ruled in only with "
                f"{option('each_has_lesion', True)}, which evaluate and adapt assume. Training with "
                f"{option('no_lesion')} lifts that."
            ]
        if self.finds or not cropped_option:
            return []
        have, go = (
            ("this case has", "it goes") if len(has_box) == 1 else (f"{whole} of {len(has_box)} cases have", "they go")
        )
        return [
            f"This model was trained on boxed lesions, and {have} no box. Its thresholds say nothing of whole frames, "
            f"so {go} to review. Give a box (xmin, ymin, xmax, ymax), or say with {cropped_option} that the image is "
            "already a crop of the lesion."
        ]

    def scope_notices(self, cases: Iterable[ScoredCase]) -> list[str]:
        """Why any of these cases have no certificate, and how to get them one."""
        decidable = [case for case in cases if not (case.check.status or case.objection or case.no_lesion == "no_box")]
        kinds = dict.fromkeys(case.kind for case in decidable)
        covered = "; ".join(str(own.scope) for own in self.card.certificates if own.in_force)
        notices, covariates = [], self.card.certificate.covariates
        if covariates and any(covariates.objection(case.values) for case in decidable):
            notices.append(
                f"The model takes {in_a_row(self.card.clinical_inputs)} beside the image. A case goes to review if "
                "none came with it, if one is far from those of training, or if one is missing that never was there."
            )
        if (sizes := self.card.certificate.gate.tiles) and any(
            not sizes[0] <= own.tiles <= sizes[1] for own in decidable
        ):
            notices.append(
                f"The certificate covers bags of {sizes[0]:,} to {sizes[1]:,} tiles, as a bag's score grows with its "
                "size. Others go to review. demur adapt on labelled cases like them earns one."
            )
        if not self.bags and any(case.unit == "slide" for case in decidable):
            tiling = self.card.inputs.slides
            notices.append(
                f"Slides are read as tiles of {tiling.tile} px at {tiling.mpp:g} microns per pixel, as the model's "
                "recipe says. If it learned from tiles of another scale, its probabilities mean little."
            )
        for certificate in (self.certificate_for(*kind) for kind in kinds):
            unit, way_on = certificate.scope.unit, "demur adapt earns one from labelled cases of that kind"
            if unit in ("exam", "patient"):
                way_on = f"demur adapt with {option('per', unit)} earns one from labelled {unit}s"
            elif unit == "cine" and self.card.inputs.trained_on_boxes and certificate.scope.boxes == "given":
                way_on = "A box is on one frame of a cine, so name that one, as its frame"
            if not certificate.in_force:
                notices.append(
                    f"This model has no certificate for {certificate.scope}, so those get a probability and go to "
                    f"review. Its certificates are for {covered}. {way_on}."
                )
        if any(case.nothing_found for case in decidable):
            notices.append("Where no frame shows a lesion, there is no probability, and the case ranks lowest.")
        return notices

    def read(
        self,
        inputs: Sequence[Source],
        options: CaseOptions,
        notices: Notices,
        box: Sequence[float] | None = None,
        positive: Sequence[str] | None = None,
        naming: Naming | None = None,
    ) -> Cohort:
        """A malformed annotation stops everything, as it often means that the other rows are misread too.

        A command that rests on the labels gives `positive`, which is empty for the model's own.
        """
        if not inputs or (box is not None and len(box) != 4):
            raise InputError("Give at least one input, and a box as four numbers: xmin, ymin, xmax, ymax.")
        checked = None if box is None else checked_box(option("box"), *_edges(box))
        purpose = Purpose(
            positive=positive or self.card.positive,
            classes=self.card.classes,
            mask_components=self.card.inputs.mask_cases == "components",
            rests_on_labels=positive is not None,
            naming=naming,
            per=cast(Per, options.per),
        )
        cohort = read_cohort(inputs, ReadOptions.of(options), notices, purpose, checked)
        named = zip(cohort.cases.id, cohort.views, strict=True)
        faults = [Problem(name, "bad_annotation", view.fault) for name, views in named for view in views if view.fault]
        if not options.skip_bad:
            refuse(faults, "send them to review")
        notices.add(*self.notices)
        if unnamed := (cohort.unnamed & np.array([bool(key.lesion) for key in cohort.keys])).sum():
            notices.add(
                f"{unnamed} cases name a lesion but no patient, so they may be views of another case. If cells "
                "were merged, fill the patient down."
            )
        cohort, covariates = (
            joined(cohort, purpose.per, purpose.positive, purpose.classes),
            self.card.certificate.covariates,
        )
        return with_values(cohort, self.card.clinical_inputs, covariates.variables) if covariates else cohort

    def known_outcomes(self, cohort: Cohort, notices: Notices) -> dict[str, bool]:
        names = class_names(cohort.cases.label)
        known = outcomes(names, self.card.classes, self.card.positive)
        if unknown := [name for name in names if name not in known]:
            notices.add(f"The model has no class {listed(unknown)}, so those cases are left without a label.")
        return known

    def score(
        self, cases: Iterable[Sequence[View]], fingerprint: bool = False, on_workers: bool = True
    ) -> Iterator[ScoredCase]:
        if self.bags:
            read, scorer = self.bags
            yield from (scorer.score(read(view, on_workers) for view in views) for views in cases)
            return
        for are_joined, run in groupby(cases, lambda views: views[0].part is not None):
            if are_joined:
                yield from (self._score_exam(views, fingerprint, on_workers) for views in run)
            else:
                yield from self._score_files(run, fingerprint, on_workers)

    def _score_exam(self, views: Sequence[View], fingerprint: bool, on_workers: bool) -> ScoredCase:
        """Where someone has boxed its lesions, the other images are not searched."""
        predictor, parts = self.without_search() if any(view.box for view in views) else self, image_cases(views)
        scored = list(predictor._score_files(parts.values(), fingerprint, on_workers))
        return joined_case(scored, next(iter(parts)).of, self.familiarity)

    def _score_files(
        self, cases: Iterable[Sequence[View]], fingerprint: bool, on_workers: bool
    ) -> Iterator[ScoredCase]:
        """Image cases. Every frame is scored of a cine that has no box, unless the model needs one."""
        to_score, to_pair = tee(cases)
        for views, case in zip(to_pair, self._score_pictures(to_score, fingerprint, on_workers), strict=True):
            is_whole_cine = case.check.middle_frame and len(views) == 1 and not views[0].box
            if is_whole_cine and not self.needs_box and case.check.status != "unreadable":
                case = self._score_cine(views[0], case.check, fingerprint, on_workers)
            yield replace(case, values=views[0].values)

    def _score_cine(self, view: View, middle: CaseCheck, fingerprint: bool, on_workers: bool) -> ScoredCase:
        """It is known by its middle frame, or by its first that is not blank."""
        frames = ((frame,) for frame in distinct_frames(view))
        scored = list(self._score_pictures(frames, fingerprint and bool(middle.status), on_workers))
        cine = joined_case(scored, "cine", self.familiarity)
        shown = next((own for own in (*middle.views, *cine.check.views) if own.usable), middle.views[0])
        damaged = [own for own in cine.check.views if not own.usable]
        return replace(cine, check=CaseCheck((replace(shown, middle_frame=True), *damaged)))

    def _score_pictures(
        self, cases: Iterable[Sequence[View]], fingerprint: bool, on_workers: bool
    ) -> Iterator[ScoredCase]:
        crop = partial(crop_piece, crops=list(dict.fromkeys(self.scorer.crops)), fingerprint=fingerprint)
        for searched, run in groupby(cases, self._is_searched):
            if searched and self.finder:
                scored = self.finder.score(self.scorer, run, fingerprint, on_workers)
            else:
                scored = self.scorer.cases(pieces(run, self.card.inputs.slides), crop, on_workers)
                scored = (case.as_given(self.card.inputs.trained_on_boxes, self.cropped) for case in scored)
            yield from (case.screened(self.card.inputs.expects) for case in scored)

    def _is_searched(self, views: Sequence[View]) -> bool:
        if not self.finds or all(view.box for view in views):
            return False
        return not any(view.on_disk and is_slide(view.path) for view in views)

    def stream(self, cohort: Cohort, notices: Notices, fingerprint: bool = False) -> Iterator[list[ScoredCase]]:
        """A few hundred cases at a time. It ends in an error if not one of them could be read."""
        notices.add(*self.box_notices(cohort.has_box, option("cropped", True)))
        scored = track(self.score(cohort.views, fingerprint), "Predicting", len(cohort))
        readable, problems = False, []
        chunk = _SLIDES_CHUNK if self.bags else _CHUNK
        for number, cases in enumerate(batched(scored, chunk)):
            checks = [case.check for case in cases]
            problems += file_problems(cohort.cases.id[number * chunk : (number + 1) * chunk], checks)
            readable |= any(own.check.status != "unreadable" for case in cases for own in case.parts or [case])
            notices.add(*set_aside_notices(cases))
            yield cases
        if not readable:
            raise nothing_usable(cohort.name, problems)
        notices.add(*summarise(problems))

    def measure(self, cases: Sequence[ScoredCase], certificate: Certificate) -> Measured:
        """The cases as that certificate aggregates them. It withholds a tier from those of another kind."""
        calibration = Decider.of(self.card, certificate).calibration
        return calibration.measure(cases, lesion_distances(cases, self.familiarity))

    def decide(self, cases: Sequence[ScoredCase], notices: Notices | None = None) -> Decisions:
        """Each case by the certificate for its own kind."""
        if notices is not None:
            notices.add(*self.scope_notices(cases))
        rows_by_kind, parts = defaultdict(list), []
        for row, case in enumerate(cases):
            rows_by_kind[case.kind].append(row)
        for kind, rows in rows_by_kind.items():
            certificate = self.certificate_for(*kind)
            measured = self.measure([cases[row] for row in rows], certificate)
            parts.append(Decider.of(self.card, certificate).decide(measured))
        return Decisions.joined(parts)[np.argsort(np.concatenate(list(rows_by_kind.values())))]


def _edges(box: Sequence[float]) -> list[float]:
    """A row of a DataFrame is read by its names, not by their order."""
    if not isinstance(box, pd.Series) or not any(isinstance(name, str) for name in box.index):
        return list(box)
    if set(box.index) != set(Box._fields):
        raise InputError(f"The box has {', '.join(map(str, box.index))}. It needs xmin, ymin, xmax and ymax.")
    return [box[edge] for edge in Box._fields]
