"""Start a model's networks, as near as this machine allows to how they ran when its thresholds were set."""

from pathlib import Path

from demur.engine import int8
from demur.engine.finder import Proposer
from demur.errors import ModelError
from demur.features.extraction import Extractor
from demur.features.finding import LesionFinder
from demur.features.networks import StoredNetwork, frozen_trunk
from demur.features.scoring import Scorer
from demur.inference.folder import FINDER_FILES
from demur.inference.probe import agrees_in_int8, check_probe, check_probe_box, made_with, probe_box
from demur.nets.runtime import INT8, PLAIN, Runtime
from demur.schema.model import ModelCard

_NOT_INT8 = (
    "This model's thresholds were set with its trunk in int8, and {}. Probabilities differ a little, so a case "
    "close to a threshold may get another tier. `adapt` sets thresholds in the precision that it runs in."
)


def runtime_for(card: ModelCard, device: str, precision: str) -> Runtime:
    """`auto` keeps to the precision of a model that was certified on a CPU in int8 or fp32."""
    if precision == "auto" and device in ("auto", "cpu") and card.precision in ("int8", "fp32"):
        return Runtime("cpu", card.precision)
    return Runtime.choose(device, precision)


def precision_notices(card: ModelCard, running: str) -> list[str]:
    return [_NOT_INT8.format(running)] if card.precision == "int8" else []


def open_scorer(folder: Path, card: ModelCard, network: StoredNetwork, runtime: Runtime) -> tuple[Scorer, list[str]]:
    """The members, once they have given the probe's answers, and what the user must know of how they run."""

    def scorer_in(own: Runtime) -> Scorer:
        try:
            return Scorer.of(network, [card.checksums[file.name] for file in network.trunk_files], own)
        except (RuntimeError, KeyError, ValueError) as error:
            raise ModelError(
                f"{folder} does not fit its model.json or the installed timm ({str(error)[:200]}). {made_with(card)}"
            ) from None

    if runtime == INT8 and int8.available() and agrees_in_int8(card, scorer := scorer_in(INT8)):
        return scorer, []
    check_probe(folder, card, scorer := scorer_in(PLAIN))
    if runtime == INT8:
        return scorer, precision_notices(card, "this machine does not reproduce that, so it runs in fp32")
    if runtime != PLAIN:
        check_probe(folder, card, scorer := scorer_in(runtime))
    return scorer, precision_notices(card, f"it runs here in {runtime.precision}")


def open_finder(folder: Path, card: ModelCard, runtime: Runtime) -> LesionFinder | None:
    if card.finder is None:
        return None
    trunk = frozen_trunk(card.finder.trunk, folder / FINDER_FILES[0], runtime)
    head = Proposer(card.finder.head, folder / FINDER_FILES[1])
    check_probe_box(folder, card, probe_box(trunk, head), runtime.precision)
    frames = Extractor(trunk, card.checksums[FINDER_FILES[0]], 1, runtime)
    return LesionFinder(frames, head, card.finder.min_confidence, card.finder.also_from)
