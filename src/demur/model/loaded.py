"""A loaded model, as programs see it."""

from dataclasses import replace
from html import escape
from pathlib import Path

import pandas as pd

from demur.arguments import command, method
from demur.errors import ModelError
from demur.files import PathLike
from demur.io.reading import as_sources
from demur.model.card import RESEARCH_NOTICE
from demur.model.decide import Decisions
from demur.model.exams import several_frames_notice
from demur.model.predictor import Predictor
from demur.model.table import prediction_table
from demur.options import LoadOptions, ModelPredictOptions
from demur.progress import Notices


class Model:
    """A model folder, checked and ready. `card` is its `model.json`, and `id` a hash of that."""

    @method(LoadOptions)
    def __init__(self, options: LoadOptions) -> None:
        """Open a model folder."""
        self._predictor = Predictor.load(Path(options.path), options.device, options.precision)
        self.path, self.card, self.id = self._predictor.path, self._predictor.card, self._predictor.id

    @method(ModelPredictOptions)
    def predict(self, options: ModelPredictOptions) -> pd.DataFrame:
        """Triage cases, and return the rows of `predictions.csv`. Nothing is stored.

        A case that can't be read keeps its row and goes to review. The notes are in `attrs["notices"]`.
        """
        notices, predictor = (
            Notices(),
            predictor_of(self, cropped=options.cropped, each_has_lesion=options.each_has_lesion),
        )
        sources = as_sources([options.inputs])
        cohort = predictor.read(sources, options, notices, options.box)
        outcome = predictor.known_outcomes(cohort, notices)
        notices.add(*several_frames_notice(cohort))
        decisions = Decisions.joined([predictor.decide(cases, notices) for cases in predictor.stream(cohort, notices)])
        table = prediction_table(cohort, outcome, decisions, self.card)
        if options.per == "image" and len(sources) == 1 and isinstance(frame := sources[0], pd.DataFrame):
            if len(frame) != len(table):
                notices.add(
                    f"The {len(frame)} rows make {len(table)} cases, so join the answers on id, not on position."
                )
            elif not set(frame.index.names) & set(table.columns):
                table.index = frame.index
        table.attrs["notices"] = list(notices)
        return table

    def _summary(self) -> list[str]:
        card, policy = self.card, self.card.certificate.policy
        lines = [f"Classes: {', '.join(card.classes)}. Positive: {', '.join(card.positive)}."]
        lines.append(f"Certified for {'; '.join(str(own.scope) for own in card.certificates if own.in_force)}.")
        for name, tier in policy.tiers.items():
            state = "closed" if tier.threshold is None else f"threshold {tier.threshold:.4g}"
            goal = f"{100 * tier.target:g}% {tier.metric}"
            if bound := tier.lower_bound:
                goal += (
                    f" on average, with a lower bound of {bound.value:.1%} at {100 * bound.confidence:g}% confidence"
                )
            lines.append(f"{name}: {state}, for a target of {goal}.")
        if policy.min_size_mm:
            lines.append(f"Lesions under {policy.min_size_mm:g} mm are not ruled in.")
        return [*lines, f"Evidence: {policy.evidence}.", RESEARCH_NOTICE]

    def __repr__(self) -> str:
        return f"<demur.Model {self.id} at {self.path}>"

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(line)}</li>" for line in self._summary())
        return f'<div class="tex2jax_ignore"><b>Model {self.id}</b><ul>{items}</ul></div>'


@command(LoadOptions)
def load(options: LoadOptions) -> Model:
    """Open a model folder. It needs no network."""
    return Model(options.path, device=options.device, precision=options.precision)


def predictor_of(
    model: Model | PathLike,
    device: str = "auto",
    precision: str = "auto",
    cropped: bool = False,
    each_has_lesion: bool = False,
) -> Predictor:
    """For a loaded model `auto` means as it was loaded, and any other choice opens its folder again."""
    if not isinstance(model, Model):
        return replace(Predictor.load(Path(model), device, precision), cropped=cropped, each_has_lesion=each_has_lesion)
    predictor, loaded = model._predictor, model._predictor.scorer.runtime
    if device not in ("auto", loaded.device) or precision not in ("auto", loaded.precision):
        if precision == "auto" and loaded.precision != "int8":
            precision = loaded.precision
        predictor = Predictor.load(model.path, loaded.device if device == "auto" else device, precision)
        if predictor.id != model.id:
            raise ModelError(
                f"{model.path} has changed since it was loaded, so it can't be moved to {device}, {precision}."
            )
    return replace(predictor, cropped=cropped, each_has_lesion=each_has_lesion)
