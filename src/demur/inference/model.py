"""A loaded model: the one predict path behind the command line, the server and the Python API."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from demur.cohorts.cohort import Cohort, Problem
from demur.cohorts.labels import class_names, listed, outcomes
from demur.cohorts.problems import MIDDLE_FRAME, refuse, summarise
from demur.cohorts.reading import read_cohort
from demur.cohorts.rows import ReadOptions
from demur.errors import InputError
from demur.files import PathLike, file_digest
from demur.images.boxes import checked_box
from demur.images.views import View
from demur.inference.decide import Decider, prediction_table
from demur.inference.folder import CARD_FILE, read_card, read_weights
from demur.inference.scoring import CaseScore, batched, score_cases
from demur.nets.runtime import Runtime
from demur.progress import Notices, track

_CHUNK = 256
NO_BOX = "This model was trained on boxes, and {} none, so the whole image is taken as the region of interest."
RANDOM_WEIGHTS = "This model's trunk started from random weights, not pretrained ones. It is for tests only."


@dataclass(frozen=True)
class Predictions:
    """Rows of `predictions.csv`, with what was found in each case's files."""

    table: pd.DataFrame
    problems: list[Problem]
    digests: list[list[str]]


class Model:
    """A model folder, checked and ready. `card` is its `model.json`."""

    def __init__(self, path: PathLike, *, device: str = "auto", precision: str = "auto") -> None:
        self.path = Path(path)
        self.card = read_card(self.path)
        self.id = file_digest(self.path / CARD_FILE)[:16]
        network, self._familiarity = read_weights(self.path, self.card)
        self._network = network.accelerate(Runtime.choose(device, precision))
        self._decider = Decider.of(self.card)

    def predict(
        self,
        *inputs: PathLike,
        box: Sequence[float] | None = None,
        split: str | None = None,
        columns: Mapping[str, str] | None = None,
        encoding: str = "utf-8",
        mpp: float | None = None,
        skip_bad: bool = False,
    ) -> pd.DataFrame:
        """Triage cohorts, folders or single images. Returns the rows of `predictions.csv`, one per case.

        `box` is xmin, ymin, xmax, ymax for a single image. A case that can't be read keeps its row
        and goes to review.
        """
        notices, predictor = Notices(), Predictor(self)
        cohort = predictor.read(inputs, ReadOptions(split, columns or {}, encoding, mpp=mpp), notices, box, skip_bad)
        return predictor.run(cohort, predictor.known_outcomes(cohort, notices), notices).table


def load(path: PathLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """Open a model folder. It needs no network."""
    return Model(path, device=device, precision=precision)


class Predictor:
    """The steps of `Model.predict`, for the workflows that need them one at a time. Not public."""

    def __init__(self, model: Model | PathLike, device: str = "auto", precision: str = "auto") -> None:
        self.model = model if isinstance(model, Model) else Model(model, device=device, precision=precision)
        self.card, self.network = self.model.card, self.model._network
        self.familiarity, self.decider = self.model._familiarity, self.model._decider

    def resized(self, resize: str) -> "Predictor":
        """The same model, fed crops that are resized another way."""
        other = copy(self)
        other.network = copy(self.network)
        other.network.crops = [crop.model_copy(update={"resize": resize}) for crop in self.network.crops]
        return other

    def read(
        self,
        inputs: Sequence[PathLike],
        options: ReadOptions,
        notices: Notices,
        box: Sequence[float] | None = None,
        skip_bad: bool = False,
    ) -> Cohort:
        """A malformed annotation stops everything, as it often means that the other rows are misread too."""
        if not inputs or (box is not None and len(box) != 4):
            raise InputError("Give at least one input, and a box as four numbers: xmin, ymin, xmax, ymax.")
        checked = None if box is None else checked_box("--box", *box)
        components = self.card.inputs.mask_cases == "components"
        cohort = read_cohort([Path(source) for source in inputs], options, notices, components, checked)
        named = zip(cohort.cases.id, cohort.views, strict=True)
        faults = [Problem(name, "bad_annotation", view.fault) for name, views in named for view in views if view.fault]
        if not skip_bad:
            refuse(faults, "send them to review")
        if self.card.random_weights:
            notices.add(RANDOM_WEIGHTS)
        if self.card.inputs.trained_on_boxes and cohort.boxed < len(cohort):
            notices.add(NO_BOX.format(f"{len(cohort) - cohort.boxed} of {len(cohort)} cases have"))
        if cohort.boxed and not self.card.inputs.trained_on_boxes:
            notices.add(f"This model was trained on whole images, and {cohort.boxed} cases are cropped to a box.")
        return cohort

    def known_outcomes(self, cohort: Cohort, notices: Notices) -> dict[str, bool]:
        names = class_names(cohort.cases.label)
        known = outcomes(names, self.card.classes, self.card.positive)
        if unknown := [name for name in names if name not in known]:
            notices.add(f"The model has no class {listed(unknown)}, so those cases are left without a label.")
        return known

    def columns(self, scores: Sequence[CaseScore]) -> dict[str, np.ndarray]:
        unfamiliarity = self.familiarity.distance(np.stack([score.embedding for score in scores]))
        logits = np.stack([score.logits for score in scores])
        return self.decider.columns(logits, unfamiliarity, [score.unscored for score in scores])

    def towards(self, predicted_class: str) -> list[int]:
        return [self.card.classes.index(predicted_class)]

    def stream(
        self, cohort: Cohort, outcome: dict[str, bool], notices: Notices, digests: bool = False
    ) -> Iterator[tuple[Predictions, list[CaseScore], list[tuple[View, ...]]]]:
        """A few hundred cases at a time. It ends in an error if not one of them could be read."""
        scores = score_cases(self.network, cohort.views, self.card.inputs.slides, digests)
        done, readable, problems = 0, False, []
        for chunk in batched(track(scores, "Predicting", len(cohort)), _CHUNK):
            rows = slice(done, done := done + len(chunk))
            cases = cohort.cases.iloc[rows]
            found = [
                Problem(name, *item)
                for name, score in zip(cases.id, chunk, strict=True)
                for item in score.problems.items()
            ]
            problems += found
            readable |= any(score.unscored != "unreadable" for score in chunk)
            if any(score.middle_frame for score in chunk):
                notices.add(MIDDLE_FRAME)
            table = prediction_table(cases, outcome, pd.DataFrame(self.columns(chunk)), len(self.card.classes) > 2)
            yield Predictions(table, found, [score.digests for score in chunk]), chunk, cohort.views[rows]
        if not readable:
            raise InputError(f"No case could be read. {problems[0].detail if problems else ''}")
        notices.add(*summarise(problems))

    def run(self, cohort: Cohort, outcome: dict[str, bool], notices: Notices, digests: bool = False) -> Predictions:
        parts = [part for part, _, _ in self.stream(cohort, outcome, notices, digests)]
        return Predictions(
            pd.concat([part.table for part in parts], ignore_index=True),
            [problem for part in parts for problem in part.problems],
            [known for part in parts for known in part.digests],
        )
