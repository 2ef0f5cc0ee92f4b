"""One member of one fold: an independent job that reads and writes only the cache."""

import json
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import numpy as np
import safetensors.numpy

from demur.errors import InputError
from demur.files import write_atomic
from demur.nets.examples import Examples, Trained
from demur.nets.fewshot import train_prototypical
from demur.nets.finetune import History, finetune
from demur.nets.fit_head import fit_head
from demur.nets.runtime import Runtime, use_threads
from demur.nets.weights import save_tensors
from demur.progress import duration, say
from demur.schema.model import HeadSpec
from demur.schema.recipe import Recipe
from demur.stats.arrays import Floats, Ints
from demur.training.cache import Records, claimed
from demur.training.trunks import StoredTrunk


@dataclass(frozen=True)
class Job:
    """Rows are rows of `inputs`. The job is given no label of any row but its `train` and `stop` rows.

    With no `head`, it trains a prototypical network, for which `groups` gives each row's patient.
    """

    name: str
    folder: Path
    recipe: Recipe
    trunk: StoredTrunk
    head: HeadSpec | None
    inputs: Records
    aspect: Floats
    train: Ints
    train_classes: Ints
    stop: Ints
    stop_classes: Ints
    positive: list[int]
    score: Ints
    embed: bool
    groups: Ints | None
    seed: int
    threads: int

    @property
    def frozen(self) -> bool:
        return self.head is not None and self.head.kind == "tokens"

    @property
    def done(self) -> bool:
        return (self.folder / "history.json").exists()

    @property
    def started(self) -> bool:
        return self._checkpoint.exists()

    @property
    def head_file(self) -> Path:
        return self.folder / "head.safetensors"

    @property
    def trunk_file(self) -> Path:
        return self.trunk.file if self.frozen else self.folder / "trunk.safetensors"

    @property
    def history(self) -> History:
        history: History = json.loads((self.folder / "history.json").read_bytes())
        return history

    @property
    def _checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    def output(self, name: str) -> Floats:
        """`logits` of the `score` rows, or `embeddings` of every row."""
        return safetensors.numpy.load_file(self.folder / "outputs.safetensors")[name]

    def examples(self) -> Examples:
        inputs = self.inputs.read()["tokens" if self.frozen else self.trunk.crop_field]
        labelled = self.train, self.train_classes, self.stop, self.stop_classes
        return Examples(inputs, self.aspect, *labelled, self.positive, self.score, self.embed)

    def _train(self, runtime: Runtime) -> Trained:
        recipe, last = self.recipe, [monotonic()]

        def report(history: History) -> None:
            took, last[0], now = monotonic() - last[0], monotonic(), history[-1]
            say(
                f"{self.name}, epoch {len(history)}: loss {now['loss']:.3f}, validation {now['monitored']:.3f} "
                f"({duration(took)})"
            )

        rest = recipe.augment, self.seed, runtime, self._checkpoint, report
        if self.head is None:
            assert self.groups is not None
            return train_prototypical(self.trunk.load(), self.examples(), self.groups, recipe.few_shot, *rest)
        if self.frozen:
            return fit_head(self.head, self.examples(), recipe.heads, self.seed, runtime)
        return finetune(self.trunk.load(), self.head, self.examples(), recipe.finetune, *rest)

    def run(self) -> None:
        """Train, unless it is done. The history is written last, and marks the job as finished."""
        if not self.inputs.path.exists():
            raise InputError(f"A worker can't see {self.inputs.path}. Give --cache a folder that all machines share.")
        use_threads(self.threads)
        with claimed(self.folder):
            if self.done:
                return
            for scrap in self.folder.glob(".*"):
                scrap.unlink()
            trained = self._train(Runtime.choose(self.recipe.device, self.recipe.precision))
            save_tensors(trained.head, self.head_file)
            if trained.trunk:
                save_tensors(trained.trunk, self.trunk_file)
            outputs = {"logits": trained.logits, "embeddings": trained.embeddings}
            arrays = {name: np.ascontiguousarray(values) for name, values in outputs.items() if values is not None}
            write_atomic(self.folder / "outputs.safetensors", safetensors.numpy.save(arrays))
            write_atomic(self.folder / "history.json", json.dumps(trained.history).encode())
            self._checkpoint.unlink(missing_ok=True)
