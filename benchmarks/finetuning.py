"""A fine-tuning epoch against a plain PyTorch loop, and 50 dropout passes against one.

python benchmarks/finetuning.py

The rivals take turns, so that a change in the machine's load meets both. Ratios are medians over the turns.
"""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from harness import DATA, check, finish, in_turns
from PIL import Image, ImageOps
from torchvision import transforms

from demur.data.checked import training_cases
from demur.data.settings import load_recipe
from demur.io.images.crops import region
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.model.cache import Cache
from demur.progress import Notices
from demur.training.crop_table import crop_cohort
from demur.training.members import Trainer, head_spec
from demur.training.nets.devices import training_runtime
from demur.training.nets.finetune import Finetuner
from demur.training.nets.heads import new_head
from demur.training.nets.trunk import pretrained_trunk
from demur.training.partitions import Partition
from demur.training.trunks import store_trunks
from demur.workers import keep_freed_memory

keep_freed_memory()  # As the command line does.
RUNTIME = training_runtime()
RECIPE = load_recipe("thyroid-paper", {"backbone": "resnet18.a1_in1k", "crop.size": 128, "finetune.frozen_epochs": 0})
COHORT = read_cohort([DATA / "tn5000"], ReadOptions("val"), Notices())


@cache
def plain_loop() -> Callable[[], None]:
    """fp32, with each image decoded, cropped and augmented by torchvision as it is needed."""
    changes = transforms.Compose(
        [
            transforms.Resize((RECIPE.crop.size, RECIPE.crop.size), transforms.InterpolationMode.LANCZOS),
            transforms.RandomHorizontalFlip(),
            transforms.RandomAffine(20, (0.05, 0.05), (0.9, 1.1), 5),
            transforms.ColorJitter(0.2, 0.2),
            transforms.RandomApply([transforms.GaussianBlur(5, (0.1, 1))], 0.3),
            transforms.RandomAdjustSharpness(2, 0.3),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    network = timm.create_model(RECIPE.backbone[0], num_classes=2).to(RUNTIME.device)
    optimizer, classes = (
        torch.optim.AdamW(network.parameters()),
        torch.tensor(COHORT.cases.label.astype(int).to_numpy()),
    )

    def load(case: int) -> torch.Tensor:
        view = COHORT.views[case][0]
        with Image.open(view.path) as image:
            crop = image.crop(region(view.box, RECIPE.crop, image.size)).convert("L")
        return changes(ImageOps.autocontrast(crop, 1).convert("RGB"))

    def epoch() -> None:
        for number, batch in enumerate(torch.randperm(len(COHORT)).split(32)):
            logits = network(torch.stack([load(case) for case in batch]).to(RUNTIME.device))
            torch.nn.functional.cross_entropy(logits, classes[batch].to(RUNTIME.device)).backward()
            if number % 2:
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return epoch


def plain_epoch() -> None:
    plain_loop()()


def our_loop(store: Cache) -> Callable[[], float]:
    """The crops are decoded once for all epochs and members, so that is not counted."""
    notices, every = Notices(quiet=True), np.arange(len(COHORT))
    checks, table = crop_cohort(COHORT, RECIPE.crops, RECIPE.slides, store.root)
    cases = training_cases(COHORT, checks, [], RECIPE.seed, False, notices)
    trainer = Trainer(cases, table, RECIPE, store_trunks(RECIPE, store, notices), store)
    job = trainer.jobs(Partition("all", every, *[every[:0]] * 3))[0]
    tuner = Finetuner(job.trunk.load(), new_head(job.head), RECIPE.finetune, RECIPE.augment, RUNTIME)
    return lambda: tuner.train_epoch(job._network_run(RUNTIME).examples, [], 0)


def dropout_cost() -> None:
    recipe = load_recipe("lung-mc-dropout")
    trunk = pretrained_trunk(recipe.backbone[0], "", recipe.crop, None).freeze(RUNTIME)
    crops = torch.zeros(RUNTIME.batch, *recipe.crop.shape, dtype=torch.uint8, device=RUNTIME.device)
    specs = [head_spec(recipe.model_copy(update={"dropout_passes": count}), trunk.spec, 2, False) for count in (1, 50)]
    heads = [new_head(spec).to(RUNTIME.device) for spec in specs]
    with torch.inference_mode():
        one, fifty = in_turns([lambda head=head: head(trunk(crops), None).cpu() for head in heads], 60)
    check("50 dropout passes / one pass, ResNet-50 at 224 px", np.median(fifty / one), at_most=1.2)


if __name__ == "__main__":
    # The plain loop has a process of its own, because our training changes how a process reuses memory.
    apart = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with apart, tempfile.TemporaryDirectory() as temporary:
        plain, ours = in_turns([lambda: apart.submit(plain_epoch).result(), our_loop(Cache(Path(temporary)))], 7)
    check(f"ResNet-18 at 128 px on {RUNTIME.device}, plain, images/s", len(COHORT) / np.median(plain))
    check(f"  ours in {RUNTIME.precision}, images/s", len(COHORT) / np.median(ours))
    check("  times faster", np.median(plain / ours), at_least=2.5)
    check("  in the worst turn", min(plain / ours))
    check("  in the best turn", max(plain / ours))
    dropout_cost()
    finish()
