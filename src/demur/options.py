"""Every option of every command, declared once.

A command's record inherits the groups of options that it shares with others. The Python function's signature, checks
and help come from the record (see `demur.arguments`), and so does the command line, whose help for a command is the
record's docstring. To give several commands a new option, add a field to a group that they share.
"""

from dataclasses import KW_ONLY
from typing import Annotated

from demur.arguments import (
    AboveZero,
    AnyModel,
    Changes,
    Cohorts,
    Edges,
    FromOne,
    FromZero,
    Grades,
    Help,
    Inputs,
    Location,
    NameOrPath,
    Names,
    OneCohort,
    Options,
    Pairs,
    Port,
    Switch,
    Tables,
    Text,
    one_of,
)

ModelArgument = Annotated[AnyModel, Help("A model folder, such as run/model.")]
CohortArgument = Annotated[OneCohort, Help("A manifest, a folder of images or classes, or a labelling tool's export.")]
SitesArgument = Annotated[Cohorts, Help("A manifest, a folder or a labelling tool's export. Several are a site each.")]
InputsArgument = Annotated[Inputs, Help("Cohorts, folders, images or slides.")]
OutFolder = Annotated[Location, Help("The folder for the results.", "DIR")]
CacheFolder = Annotated[
    Location | None, Help("For features and members. Default: DEMUR_CACHE, or your cache folder.", "DIR")
]


class TableReading(Options, kw_only=True):
    """How to read a table."""

    split: Annotated[Text | None, Help("Keep only this split.", "NAME")] = None
    columns: Annotated[
        Pairs | None, Help("Give a role to a column of another name. The name none takes the role away.", "ROLE=NAME")
    ] = None
    label_map: Annotated[Pairs | None, Help("Give a class a new name.", "OLD=NEW")] = None
    encoding: Annotated[Text, Help("Of text that is neither Unicode nor Western, such as gbk.", "NAME")] = "utf-8"


class Reading(TableReading, kw_only=True):
    """How to read a cohort."""

    mpp: Annotated[AboveZero | None, Help("Slides' microns per pixel, in place of what they state.", "NUMBER")] = None
    image_dir: Annotated[Location | None, Help("Where the images lie, if more than one place fits.", "DIR")] = None
    mask_dir: Annotated[Location | None, Help("Where the masks lie, if more than one place fits.", "DIR")] = None
    class_level: Annotated[FromZero | None, Help("Which level of folders names the classes. 0 for none.", "N")] = None
    mask_cases: Annotated[
        str | None, one_of("whole", "components"), Help("Box a mask of several things as one case, or each as its own.")
    ] = None
    checked_boxes: Annotated[Switch, Help("A person has checked the boxes that carry a detector's score.")] = False


class SkipOptions(Options, kw_only=True):
    skip_bad: Annotated[Switch, Help("Go on past bad cases, and list them.")] = False


class CaseOptions(SkipOptions, Reading, kw_only=True):
    """What a case is, for all that trains or applies a model."""

    cropped: Annotated[Switch, Help("Images with no box are crops of the lesion, not whole frames.")] = False
    per: Annotated[str, one_of("image", "exam", "patient"), Help("What gets one decision.")] = "image"


class PositiveOptions(Options, kw_only=True):
    positive: Annotated[Names, Help("A positive class. Not needed for 0/1 or benign/malignant.", "NAME")] = None


class ComparingOptions(PositiveOptions, kw_only=True):
    """What to measure on labelled cases."""

    by: Annotated[Names, Help("Also report each subgroup of this column.", "COLUMN")] = None
    compare: Annotated[Names, Help("Compare with the score in this column.", "COLUMN")] = None
    compare_from: Annotated[
        Grades, Help("The compared reader acts from this grade, such as 4a or birads=4a.", "GRADE")
    ] = None


class SiteOptions(Options, kw_only=True):
    site: Annotated[Text | None, Help("The column that holds each case's hospital.", "COLUMN")] = None


class KeepOptions(Options, kw_only=True):
    keep: Annotated[Names, Help("Copy this column, or all, into the rows that are written.", "COLUMN")] = None


class CohortNameOptions(Options, kw_only=True):
    cohort_name: Annotated[Names, Help("What reports call the cohort. One for each.", "TEXT")] = None
    cohort_description: Annotated[Names, Help("A sentence on the cohort. One for each.", "TEXT")] = None


class NameOptions(CohortNameOptions, kw_only=True):
    name: Annotated[Text | None, Help("What reports and pages call the model.", "TEXT")] = None
    description: Annotated[Text | None, Help("A sentence on what the model is for.", "TEXT")] = None


class OverrideOptions(Options, kw_only=True):
    overrides: Annotated[
        Changes | None, Help("Change a setting, such as policy.rule_out.target=0.95.", "KEY=VALUE")
    ] = None


class RecipeOptions(OverrideOptions, kw_only=True):
    recipe: Annotated[
        NameOrPath,
        Help("A name, such as fast, thyroid, breast, histology, slides or thyroid-paper, or a TOML file.", "NAME|FILE"),
    ] = "fast"


class CertifyingOptions(OverrideOptions, kw_only=True):
    """For commands that set a model's thresholds at a new site."""

    independent: Annotated[Switch, Help("Each case is another patient's: one image for each patient.")] = False


class CacheOptions(Options, kw_only=True):
    cache: CacheFolder = None


class ClearTextOptions(Options, kw_only=True):
    allow_clear_text: Annotated[Switch, Help("Talk to other machines without TLS.")] = False


class ClusterOptions(ClearTextOptions, CacheOptions, kw_only=True):
    cluster: Annotated[Text | None, Help("A Dask scheduler to train on, or local.", "ADDRESS")] = None


class DeviceOptions(Options, kw_only=True):
    device: Annotated[Text, Help("auto, cpu, cuda, cuda:N or mps.", "NAME")] = "auto"
    precision: Annotated[str, one_of("auto", "bf16", "fp32", "int8"), Help("The networks' arithmetic.")] = "auto"


class LesionOptions(Options, kw_only=True):
    each_has_lesion: Annotated[
        Switch, Help("Each frame shows a lesion, so a model that never saw normal frames may rule in.")
    ] = False


class ScoringOptions(DeviceOptions, CacheOptions, CaseOptions, kw_only=True):
    """How a saved model is applied to a cohort."""

    find: Annotated[Switch, Help("Find every box, even where one is given.")] = False


class ForceOptions(Options, kw_only=True):
    force: Annotated[Switch, Help("Replace finished results.")] = False


class ReportOptions(ForceOptions, kw_only=True):
    images: Annotated[Switch, Help("Show crops of lesions in the report.")] = True
    whole_images: Annotated[Switch, Help("Show whole images too. Only if no name is burned into them.")] = False


class BoxOptions(Options, kw_only=True):
    box: Annotated[Edges | None, Help("The box of a single image, in pixels.", "XMIN,YMIN,XMAX,YMAX")] = None


class DicomOptions(Options, kw_only=True):
    dicom_port: Annotated[Port | None, Help("Start the DICOM node on this port. 0 picks a free one.", "N")] = None
    dicom_host: Annotated[Text, Help("Where the node listens. Any but loopback needs callers and TLS.", "ADDRESS")] = (
        "127.0.0.1"
    )
    dicom_title: Annotated[Text, Help("The node's AE title.", "TITLE")] = "DEMUR"
    dicom_allow: Annotated[Names, Help("A caller to let in, as TITLE@ADDRESS.", "CALLER")] = None
    send_to: Annotated[
        Text | None, Help("Send results to this archive, as TITLE@HOST:PORT. Default: send nothing.", "ARCHIVE")
    ] = None
    quiet_seconds: Annotated[
        AboveZero | None, Help("Answer a study once no image has come for this long. Default: 600.", "SECONDS")
    ] = None
    dicom_cert: Annotated[Location | None, Help("The node's certificate. It turns TLS on.", "PEM")] = None
    dicom_key: Annotated[Location | None, Help("That certificate's private key.", "PEM")] = None
    dicom_ca: Annotated[Location | None, Help("Trust only callers and an archive that this signed.", "PEM")] = None


class DemoOptions(ForceOptions, CacheOptions, OverrideOptions):
    """Train, test and adapt a model on synthetic images."""

    out: OutFolder


class AuditOptions(ReportOptions, Reading, SiteOptions, PositiveOptions, RecipeOptions):
    """Find what is wrong with a cohort before training on it."""

    cohort: CohortArgument
    out: OutFolder
    _: KW_ONLY
    against: Annotated[OneCohort | None, Help("Look for images and patients shared with this cohort.", "COHORT")] = None


class TrainOptions(
    ReportOptions, ClusterOptions, CaseOptions, NameOptions, KeepOptions, SiteOptions, ComparingOptions, RecipeOptions
):
    """Cross-validate, calibrate, set the policy and freeze a model."""

    cohort: SitesArgument
    out: OutFolder
    _: KW_ONLY
    inputs: Annotated[Names, Help("Clinical variables to take beside the image, such as age,sex.", "COLUMNS")] = None
    no_lesion: Annotated[OneCohort | None, Help("Frames without a lesion, for learning to find lesions.", "PATH")] = (
        None
    )


class PredictOptions(ForceOptions, LesionOptions, ScoringOptions, KeepOptions, BoxOptions):
    """Triage cohorts, folders or single images."""

    model: ModelArgument
    inputs: InputsArgument
    _: KW_ONLY
    out: Annotated[Location, Help("The CSV file to write.", "FILE")]
    explain: Annotated[Location | None, Help("Write Grad-CAM pictures, and slides' heat maps, here.", "DIR")] = None
    explain_with: Annotated[
        str | None, one_of("member", "ensemble"), Help("Explain the first member or the mean. Default: the recipe's.")
    ] = None
    cache: Annotated[Location | None, Help("Keep features here, and reuse them. Default: keep none.", "DIR")] = None


class EvaluateOptions(ReportOptions, ScoringOptions, CohortNameOptions, KeepOptions, SiteOptions, ComparingOptions):
    """Test a frozen model on a labelled cohort from elsewhere."""

    model: ModelArgument
    cohort: SitesArgument
    out: OutFolder
    _: KW_ONLY
    sequential: Annotated[Switch, Help("Give verdicts that stay valid however often you look as cases arrive.")] = False
    robustness: Annotated[Switch, Help("Also try other boxes, gain, resolution and calipers on up to 500 cases.")] = (
        False
    )
    resize: Annotated[
        str | None, one_of("stretch", "letterbox"), Help("Resize crops this way, in place of the model's own.")
    ] = None


class PlanOptions(ForceOptions, ScoringOptions, CohortNameOptions, KeepOptions, CertifyingOptions):
    """Choose which cases to label, and forecast what they will certify."""

    model: ModelArgument
    pool: Annotated[OneCohort, Help("Unlabelled cases like those that the model will meet.")]
    out: OutFolder
    _: KW_ONLY
    labels: Annotated[FromOne, Help("How many patients you can get labelled.", "N")]
    after: Annotated[Location | None, Help("Add a round to this plan.json, from the same pool.", "FILE")] = None
    labelled: Annotated[OneCohort | None, Help("That plan's to-label.csv, filled in.", "FILE")] = None


class AdaptOptions(ReportOptions, ScoringOptions, NameOptions, KeepOptions, ComparingOptions, CertifyingOptions):
    """Recalibrate and re-certify a model for one site."""

    model: ModelArgument
    cohort: CohortArgument
    out: OutFolder
    _: KW_ONLY
    plan: Annotated[Location | None, Help("The plan.json that the cohort was drawn by.", "FILE")] = None
    known_positives: Annotated[
        OneCohort | None, Help("Certify rule-out from these. The cohort is then an unlabelled pool.", "PATH")
    ] = None
    max_prevalence: Annotated[
        AboveZero | None,
        Help("With known positives: the most of the pool that may be positive, such as 0.15.", "SHARE"),
    ] = None


class MonitorOptions(ReportOptions, ScoringOptions, CohortNameOptions):
    """Check a batch for drift, without labels. Exits with 3 on an alarm."""

    model: ModelArgument
    cohort: CohortArgument
    out: OutFolder


class AssessOptions(
    ReportOptions, SkipOptions, TableReading, NameOptions, SiteOptions, ComparingOptions, OverrideOptions
):
    """Run the statistics on any model's scores."""

    scores: Annotated[
        Tables, Help("A table with label, and probability or member_1, member_2... Several are a site each.")
    ]
    out: OutFolder
    _: KW_ONLY
    logits: Annotated[Switch, Help("The scores are log odds.")] = False
    independent: Annotated[Switch, Help("These cases played no part in training or selecting the model.")] = False


class ScreenOptions(ReportOptions, ClusterOptions, SkipOptions, Reading, PositiveOptions, RecipeOptions):
    """Compare backbones under one recipe."""

    cohort: CohortArgument
    out: OutFolder
    _: KW_ONLY
    backbone: Annotated[Names, Help("timm backbones. Default: the thyroid paper's five.", "NAME...")] = None


class BenchmarkOptions(ReportOptions, ClusterOptions, SkipOptions):
    """Compare uncertainty methods under dataset shift."""

    suite: Annotated[Location, Help("A suite file in TOML.")]
    out: OutFolder
    _: KW_ONLY
    overrides: Annotated[Changes | None, Help("Change a key of the suite, such as data_root=DIR.", "KEY=VALUE")] = None


class ExportOptions(ForceOptions, LesionOptions):
    """Write the model as ONNX, with its tiers."""

    model: ModelArgument
    out: Annotated[Location, Help("The ONNX file to write.", "FILE")]
    _: KW_ONLY
    precision: Annotated[str, one_of("auto", "fp32", "int8"), Help("fp32 needs only standard operators.")] = "auto"


class CacheCommandOptions(Options):
    """Show what the cache holds, or clear it."""

    cache: CacheFolder = None
    _: KW_ONLY
    clear: Annotated[Switch, Help("Remove all that demur has put there. Other files are left alone.")] = False


class ServeOptions(LesionOptions, DeviceOptions, Reading, ClearTextOptions, DicomOptions):
    """Serve the web workbench, the HTTP API and the DICOM node."""

    model: ModelArgument
    _: KW_ONLY
    port: Annotated[Port, Help("The port to listen on. 0 picks a free one.", "N")] = 8000
    host: Annotated[Text, Help("Where to listen. Any but loopback needs a token and TLS.", "ADDRESS")] = "127.0.0.1"
    token: Annotated[Text | None, Help("A secret that all clients must send.", "TEXT", envvar="DEMUR_TOKEN")] = None
    cert: Annotated[Location | None, Help("The web server's certificate. It turns TLS on.", "PEM")] = None
    key: Annotated[Location | None, Help("That certificate's private key.", "PEM")] = None
    workspace: Annotated[Location | None, Help("Keep cases, images, results and labels here.", "DIR")] = None
    cohort: Annotated[OneCohort | None, Help("Open this cohort in the workspace, in place.", "PATH")] = None
    per: Annotated[
        str | None, one_of("image", "exam"), Help("What a case of that cohort is. Default: exam, with an exam column.")
    ] = None
    keep_days: Annotated[
        AboveZero | None, Help("Delete stored images after this many days. Labels and results stay.", "DAYS")
    ] = None


class ReadCohortOptions(Reading, CohortNameOptions, SiteOptions):
    source: SitesArgument


class LoadOptions(DeviceOptions):
    path: Annotated[Location, Help("A model folder, such as run/model.")]


class ModelPredictOptions(LesionOptions, CaseOptions, BoxOptions):
    inputs: InputsArgument


COMMANDS: dict[str, type] = {
    "demo": DemoOptions,
    "audit": AuditOptions,
    "train": TrainOptions,
    "predict": PredictOptions,
    "evaluate": EvaluateOptions,
    "plan": PlanOptions,
    "adapt": AdaptOptions,
    "monitor": MonitorOptions,
    "assess": AssessOptions,
    "screen": ScreenOptions,
    "benchmark": BenchmarkOptions,
    "export": ExportOptions,
    "cache": CacheCommandOptions,
    "serve": ServeOptions,
}
