"""The commands. Each passes its options to the Python function of the same name."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import demur
from demur.apps.cli import options as o
from demur.training.nets.allocator import keep_freed_memory

ALARM = 3
_NODE = "DICOM node"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _run(name: str, given: dict[str, Any]) -> None:
    values = o.keywords(given)
    leading = [values.pop("model"), *values.pop("inputs")] if "inputs" in values else []
    if name in ("train", "screen", "benchmark"):
        keep_freed_memory()
    result = getattr(demur, name)(*leading, **values)
    typer.echo("\n".join(result.summary))
    if result.alarm:
        raise typer.Exit(ALARM)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"demur {demur.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn labelled medical images into a calibrated classifier that knows when to hand a case to a person."""


@app.command()
def demo(out: o.OutFolder, overrides: o.Set = None, cache: o.Cache = None, force: o.Force = False) -> None:
    """Tell the whole story on synthetic phantoms."""
    _run("demo", locals())


@app.command()
def audit(
    cohort: o.Cohort,
    out: o.OutFolder,
    against: Annotated[Path | None, Option(metavar="COHORT", help="Look for images shared with this cohort.")] = None,
    recipe: o.Recipe = "fast",
    overrides: o.Set = None,
    positive: o.Positive = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Find what is wrong with a cohort before training on it."""
    _run("audit", locals())


@app.command()
def train(
    cohort: o.Cohorts,
    out: o.OutFolder,
    recipe: o.Recipe = "fast",
    overrides: o.Set = None,
    positive: o.Positive = None,
    site: o.Site = None,
    by: o.By = None,
    compare: o.Compare = None,
    compare_from: o.CompareFrom = None,
    keep: o.Keep = None,
    name: o.Name = None,
    description: o.Description = None,
    cohort_name: o.CohortName = None,
    cohort_description: o.CohortDescription = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    no_lesion: Annotated[Path | None, Option(metavar="PATH", help="Frames without a lesion, for the finder.")] = None,
    cropped: o.Cropped = False,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    cluster: o.Cluster = None,
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Cross-validate, calibrate, set the policy and freeze a model."""
    _run("train", locals())


@app.command()
def predict(
    model: o.Model,
    inputs: Annotated[list[Path], Argument(help="Cohorts, folders, images or slides.")],
    out: o.OutFile,
    box: Annotated[
        str | None, Option(metavar="XMIN,YMIN,XMAX,YMAX", help="The box of a single image, in pixels.")
    ] = None,
    explain: Annotated[Path | None, Option(metavar="DIR", help="Write Grad-CAM pictures here.")] = None,
    explain_with: Annotated[
        str | None, Option(metavar="WHO", help="member or ensemble. Default: the recipe's.")
    ] = None,
    keep: o.Keep = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    cropped: o.Cropped = False,
    find: o.Find = False,
    skip_bad: o.SkipBad = False,
    cache: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Keep features here, and reuse them. Default: keep none.", rich_help_panel="Running"
        ),
    ] = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    force: o.Force = False,
) -> None:
    """Triage cohorts, folders or single images."""
    _run("predict", locals())


@app.command()
def evaluate(
    model: o.Model,
    cohort: o.Cohorts,
    out: o.OutFolder,
    positive: o.Positive = None,
    site: o.Site = None,
    by: o.By = None,
    compare: o.Compare = None,
    compare_from: o.CompareFrom = None,
    keep: o.Keep = None,
    cohort_name: o.CohortName = None,
    cohort_description: o.CohortDescription = None,
    sequential: Annotated[
        bool, Option("--sequential", help="Verdicts that stay valid however often you look.")
    ] = False,
    robustness: Annotated[
        bool, Option("--robustness", help="Also try other boxes, gain, resolution and calipers.")
    ] = False,
    resize: Annotated[
        str | None, Option(metavar="MODE", help="stretch or letterbox, in place of the model's own.")
    ] = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    cropped: o.Cropped = False,
    find: o.Find = False,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Test a frozen model on a labelled cohort from elsewhere."""
    _run("evaluate", locals())


@app.command()
def plan(
    model: o.Model,
    pool: Annotated[Path, Argument(help="Unlabelled cases like those that the model will meet.")],
    labels: Annotated[int, Option(min=1, metavar="N", help="How many patients you can get labelled.")],
    out: o.OutFolder,
    overrides: o.Set = None,
    cohort_name: o.CohortName = None,
    cohort_description: o.CohortDescription = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    cropped: o.Cropped = False,
    find: o.Find = False,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    force: o.Force = False,
) -> None:
    """Choose which cases to label, and forecast what they will certify."""
    _run("plan", locals())


@app.command()
def adapt(
    model: o.Model,
    cohort: o.Cohort,
    out: o.OutFolder,
    plan: Annotated[Path | None, Option(metavar="FILE", help="The plan.json that the cohort was drawn by.")] = None,
    overrides: o.Set = None,
    positive: o.Positive = None,
    by: o.By = None,
    compare: o.Compare = None,
    compare_from: o.CompareFrom = None,
    keep: o.Keep = None,
    name: o.Name = None,
    description: o.Description = None,
    cohort_name: o.CohortName = None,
    cohort_description: o.CohortDescription = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    cropped: o.Cropped = False,
    find: o.Find = False,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Recalibrate and re-certify a model for one site."""
    _run("adapt", locals())


@app.command()
def monitor(
    model: o.Model,
    cohort: o.Cohort,
    out: o.OutFolder,
    cohort_name: o.CohortName = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    cropped: o.Cropped = False,
    find: o.Find = False,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Check a batch for drift, without labels. Exits with 3 on an alarm."""
    _run("monitor", locals())


@app.command()
def assess(
    scores: Annotated[
        list[Path],
        Argument(help="A table with label, and probability or member_1, member_2... Several are a site each."),
    ],
    out: o.OutFolder,
    logits: Annotated[bool, Option("--logits", help="The scores are log odds.")] = False,
    independent: Annotated[
        bool, Option("--independent", help="These cases played no part in making the model.")
    ] = False,
    overrides: o.Set = None,
    positive: o.Positive = None,
    site: o.Site = None,
    by: o.By = None,
    compare: o.Compare = None,
    compare_from: o.CompareFrom = None,
    name: o.Name = None,
    description: o.Description = None,
    cohort_name: o.CohortName = None,
    cohort_description: o.CohortDescription = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    skip_bad: o.SkipBad = False,
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Run the statistics on any model's scores."""
    _run("assess", locals())


@app.command()
def screen(
    cohort: o.Cohort,
    out: o.OutFolder,
    backbone: Annotated[
        o.Texts, Option(metavar="NAME...", help="timm backbones. Default: the thyroid paper's five.")
    ] = None,
    recipe: o.Recipe = "fast",
    overrides: o.Set = None,
    positive: o.Positive = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    mpp: o.Mpp = None,
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    cluster: o.Cluster = None,
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Compare backbones under one recipe."""
    _run("screen", locals())


@app.command()
def benchmark(
    suite: Annotated[Path, Argument(help="A suite file in TOML.")],
    out: o.OutFolder,
    overrides: o.Set = None,
    skip_bad: o.SkipBad = False,
    cache: o.Cache = None,
    cluster: o.Cluster = None,
    no_images: o.NoImages = False,
    force: o.Force = False,
) -> None:
    """Compare uncertainty methods under dataset shift."""
    _run("benchmark", locals())


@app.command()
def export(model: o.Model, out: o.OutFile, force: o.Force = False) -> None:
    """Write the calibrated ensemble as one ONNX file."""
    _run("export", locals())


@app.command()
def cache(
    cache: o.Cache = None,
    clear: Annotated[bool, Option("--clear", help="Remove all that demur has put there.")] = False,
) -> None:
    """Show what the cache holds, or clear it."""
    _run("cache", locals())


def _node(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_NODE)


@app.command()
def serve(
    model: o.Model,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None, Option(envvar="DEMUR_TOKEN", metavar="TEXT", help="A secret that clients must send.")
    ] = None,
    workspace: Annotated[
        Path | None, Option(metavar="DIR", help="Keep cases, images, results and labels here.")
    ] = None,
    cohort: Annotated[Path | None, Option(metavar="PATH", help="Open this cohort in the workspace, in place.")] = None,
    keep_days: Annotated[
        float | None, Option(metavar="DAYS", help="Then delete stored images, and keep labels and results.")
    ] = None,
    dicom_port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="Start the node on this port.", rich_help_panel=_NODE)
    ] = None,
    dicom_host: Annotated[str, _node("ADDRESS", "Any but loopback needs --dicom-allow.")] = "127.0.0.1",
    dicom_title: Annotated[str, _node("TITLE", "The node's AE title.")] = "DEMUR",
    dicom_allow: Annotated[
        list[str] | None, _node("TITLE@ADDRESS", "A caller to let in. Repeat it for several.")
    ] = None,
    send_to: Annotated[
        str | None, _node("TITLE@HOST:PORT", "Send results to this archive. Default: send nothing.")
    ] = None,
    dicom_cert: Annotated[Path | None, _node("PEM", "The node's certificate. It turns TLS on.")] = None,
    dicom_key: Annotated[Path | None, _node("PEM", "That certificate's private key.")] = None,
    dicom_ca: Annotated[Path | None, _node("PEM", "Trust only callers and an archive that this signed.")] = None,
    split: o.Split = None,
    column: o.Column = None,
    label_map: o.LabelMap = None,
    encoding: o.Encoding = "utf-8",
    image_dir: o.ImageDir = None,
    mask_dir: o.MaskDir = None,
    class_level: o.ClassLevel = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Serve the web workbench, the HTTP API and the DICOM node."""
    demur.serve(**o.keywords(locals()))
