"""A fine-tuning epoch against a plain PyTorch loop, and 50 dropout passes against one.

python benchmarks/finetuning.py
"""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from harness import DATA, check, finish, seconds
from PIL import Image, ImageOps
from torchvision import transforms

from demur.data.cohort import Cohort
from demur.data.crops import region
from demur.data.reading import read_cohort
from demur.data.rows import ReadOptions
from demur.nets.finetune import Finetuner
from demur.nets.heads import new_head
from demur.nets.runtime import Runtime
from demur.nets.trunk import pretrained_trunk
from demur.progress import Notices
from demur.schema.recipe import Recipe
from demur.schema.settings import load_recipe
from demur.study.cache import Cache
from demur.study.material import gather
from demur.study.members import Trainer, head_spec
from demur.study.partitions import Partition
from demur.study.trunks import store_trunks

RUNTIME = Runtime.choose()


def plain_epoch_seconds(cohort: Cohort, recipe: Recipe) -> float:
    """fp32, with each image decoded, cropped and augmented by torchvision as it is needed."""
    changes = transforms.Compose(
        [
            transforms.Resize((recipe.crop.size, recipe.crop.size), transforms.InterpolationMode.LANCZOS),
            transforms.RandomHorizontalFlip(),
            transforms.RandomAffine(20, (0.05, 0.05), (0.9, 1.1), 5),
            transforms.ColorJitter(0.2, 0.2),
            transforms.RandomApply([transforms.GaussianBlur(5, (0.1, 1))], 0.3),
            transforms.RandomAdjustSharpness(2, 0.3),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    network = timm.create_model(recipe.backbone[0], num_classes=2).to(RUNTIME.device)
    optimizer, classes = (
        torch.optim.AdamW(network.parameters()),
        torch.tensor(cohort.cases.label.astype(int).to_numpy()),
    )

    def load(case: int) -> torch.Tensor:
        view = cohort.views[case][0]
        with Image.open(view.path) as image:
            crop = image.crop(region(view.box, recipe.crop, image.size)).convert("L")
        return changes(ImageOps.autocontrast(crop, 1).convert("RGB"))

    def epoch() -> None:
        for number, batch in enumerate(torch.randperm(len(cohort)).split(32)):
            logits = network(torch.stack([load(case) for case in batch]).to(RUNTIME.device))
            torch.nn.functional.cross_entropy(logits, classes[batch].to(RUNTIME.device)).backward()
            if number % 2:
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return seconds(epoch, 2)


def our_epoch_seconds(cohort: Cohort, recipe: Recipe, cache: Cache) -> float:
    """The crops are decoded once for all epochs and members, so that is not counted."""
    material, every = gather(cohort, recipe, [], cache, False, Notices(quiet=True)), np.arange(len(cohort))
    job = Trainer(material, recipe, store_trunks(recipe, cache), cache).job(
        Partition("all", every, *[every[:0]] * 3), 0
    )
    tuner = Finetuner(job.trunk.load(), new_head(job.head), recipe.finetune, recipe.augment, RUNTIME)
    return seconds(lambda: tuner.train_epoch(job.examples(), [], 0), 2)


def dropout_cost() -> None:
    recipe = load_recipe("lung-mc-dropout")
    trunk = pretrained_trunk(recipe.backbone[0], "", recipe.crop, None).freeze(RUNTIME)
    crops, times = torch.zeros(RUNTIME.batch, *recipe.crop.shape, dtype=torch.uint8, device=RUNTIME.device), []
    for passes in (1, 50):
        head = new_head(head_spec(recipe.model_copy(update={"dropout_passes": passes}), trunk.spec, 2, False)).to(
            RUNTIME.device
        )
        with torch.inference_mode():
            times.append(seconds(lambda head=head: head(trunk(crops), None).cpu(), 30))
    check("50 dropout passes / one pass, ResNet-50 at 224 px", times[1] / times[0], at_most=1.2)


if __name__ == "__main__":
    plan = load_recipe("thyroid-paper", {"backbone": "resnet18.a1_in1k", "crop.size": 128, "finetune.frozen_epochs": 0})
    cases = read_cohort([DATA / "tn5000"], ReadOptions("val"), Notices())
    with tempfile.TemporaryDirectory() as temporary:
        # The plain loop goes first, before our training changes how the process reuses memory.
        plain, ours = plain_epoch_seconds(cases, plan), our_epoch_seconds(cases, plan, Cache(Path(temporary)))
    check(f"ResNet-18 at 128 px on {RUNTIME.device}, plain, images/s", len(cases) / plain)
    check(f"  ours in {RUNTIME.precision}, images/s", len(cases) / ours)
    check("  times faster", plain / ours, at_least=2.5)
    dropout_cost()
    finish()
