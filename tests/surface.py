"""demur's public surface, recorded in the same way from a release and from today's code.

To record a release, unpack it and run this file against it:

    mkdir /tmp/release && git archive TAG | tar -x -C /tmp/release
    python tests/surface.py /tmp/release/src

That writes `tests/releases/VERSION/*.json`, which `test_compatibility.py` finds by itself. Never
record a release again from later code, and never edit its files to make a test pass.

Each file maps a subject, such as a command or an output, to its entries. JSON is recorded as key
paths with their types: `[]` stands for any index, and `*` for a key that the data chooses.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import typing
from contextlib import contextmanager
from pathlib import Path

import httpx
import pandas as pd
import typer

import demur
from demur.apps.cli.main import app

RELEASES = Path(__file__).with_name("releases")
REQUIRED, OPTIONAL = "required", "optional"

_KEYED_BY_DATA = re.compile(r"(^|\.)(reasons|problems|tiers|checksums|skipped|closed|more_patients|class_counts)$")
_OFTEN_EMPTY = re.compile(r"(^|\.)(notices|warnings|undefined)$")
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_EDGES = ["xmin", "ymin", "xmax", "ymax"]
_SUITE = """
test = 0.15
methods = ["ensemble", "mean_colour"]
train.cohort = '{train}'
shifts = [{{ name = "site", cohort = '{site}', kind = "in-distribution" }}]
recipes.ensemble.members = 2
[settings]
backbone = "test_resnet"
weights = "random"
crop.size = 32
finetune.epochs = 1
policy.kind = "empirical"
"""


def key_paths(document):
    """Every path in a JSON document, with the types found there. Null counts only where nothing else is."""
    found = {}

    def visit(path, value):
        found.setdefault(path, set())
        if value is not None:
            found[path].add(_JSON_TYPES[type(value)])
        if isinstance(value, list) and not _OFTEN_EMPTY.search(path):
            for item in value:
                visit(f"{path}[]", item)
        elif isinstance(value, dict):
            for key, item in value.items():
                visit(f"{path}.{'*' if _KEYED_BY_DATA.search(path) else key}", item)

    visit("", json.loads(json.dumps(document)))
    return {path.removeprefix("."): " or ".join(sorted(types)) or None for path, types in found.items() if path}


def commands():
    def entries(command):
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        found = {"arguments": [one.name + ("..." if one.nargs == -1 else "") for one in arguments]}
        for option in (one for one in command.params if one.param_type_name == "option"):
            for flag in option.opts:
                found[flag] = REQUIRED if option.required else repr(option.default)
                if option.multiple:
                    found[f"{flag} repeats"] = True
                if option.envvar:
                    found[f"{flag} from the environment"] = option.envvar
        return found

    top = typer.main.get_command(app)
    return {"demur": entries(top)} | {f"demur {name}": entries(one) for name, one in top.commands.items()}


def _parameters(function):
    """What can be passed by position, in order, and what by name, with its default."""
    found = {"positional": []}
    for name, one in inspect.signature(function).parameters.items():
        if one.kind is one.VAR_POSITIONAL:
            found["positional"].append(f"*{name}")
        elif one.kind is one.VAR_KEYWORD:
            for keywords in typing.get_args(one.annotation):
                found |= {f"{keyword}=": OPTIONAL for keyword in keywords.__optional_keys__}
        else:
            if one.kind is not one.KEYWORD_ONLY:
                found["positional"].append(name)
            if one.kind is not one.POSITIONAL_ONLY:
                found[f"{name}="] = _default(one)
    return found


def _default(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    return OPTIONAL if repr(parameter.default) == "<factory>" else repr(parameter.default)


def python_api(model, result):
    def attributes(instance):
        return dict.fromkeys((name for name in dir(instance) if not name.startswith("_")), True)

    public = {name: getattr(demur, name) for name in demur.__all__}
    found = {
        "demur": dict.fromkeys(public, True),
        "Model": attributes(model),
        "Model.predict()": _parameters(model.predict),
        "Result": attributes(result),
    }
    for name, value in public.items():
        if callable(value) and value is not demur.DemurError:
            found[f"{name}()"] = _parameters(value)
    return found


def recipes(model):
    """A model's card holds its whole recipe, so every key is there."""
    card = json.loads((model.path / "model.json").read_text())
    built_in = Path(demur.__file__).parent.rglob("recipes/*.toml")
    return {
        "built in": dict.fromkeys((path.stem for path in built_in), True),
        "keys": key_paths(card["provenance"]["recipe"]),
    }


@contextmanager
def serving(*arguments):
    """Run `demur ARGUMENTS` on a free loopback port, and give a client of it."""
    command = [sys.executable, "-m", "demur", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", said)):
                line = server.stderr.readline()
                assert line, f"The server stopped: {said}"
                said += line
            with httpx.Client(base_url=address[0], timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.kill()


def http_api(client, phantoms):
    case = pd.read_csv(phantoms).iloc[0]
    image = {"image": ("case.png", (phantoms.parent / case.image).read_bytes())}
    form = {edge: str(case[edge]) for edge in _EDGES} | {"frame": "0", "explain": "true"}
    answers = {
        "GET /": client.get("/"),
        "GET /healthz": client.get("/healthz"),
        "GET /v1/model": client.get("/v1/model"),
        "POST /v1/predict": client.post("/v1/predict", files=image, data=form),
        "POST /v1/predict, refused": client.post("/v1/predict", files=image, data={"xmin": "1"}),
        "POST /page/preview": client.post("/page/preview", files=image, data={"frame": "0"}),
        "POST /page/manifest": client.post("/page/manifest", files={"manifest": ("m.csv", phantoms.read_bytes())}),
    }
    found = {route: {"(status)": answer.status_code} for route, answer in answers.items()}
    for route, answer in answers.items():
        # The routes under /page serve only the workbench, which may change what they answer.
        if "/v1/" in route or "/healthz" in route:
            found[route] |= key_paths(answer.json())
    described = client.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]["requestBody"]
    fields = described["content"]["multipart/form-data"]["schema"]["properties"]
    return found | {"POST /v1/predict, form": {name: field["type"] for name, field in fields.items()}}


def _manifest(source, target, count, **columns):
    """The first cases of `source` with more columns. One image is missing, so that a case is left out."""
    table = pd.read_csv(source)[:count]
    table["image"] = [str(source.parent / image) for image in table.image]
    table.loc[1, "image"] = str(target.with_name("missing.png"))
    for name, cycle in columns.items():
        table[name] = [cycle[row % len(cycle)] for row in range(len(table))]
    table.to_csv(target, index=False)
    return target


def run_everything(phantoms, shifted_phantoms, settings, folder):
    """A tiny run of each command that writes results."""
    extra = {"ward": ["east", "west"], "reader": [1, 2, 3, 4, 5]}
    development = _manifest(phantoms, folder / "development.csv", 360, split=["train"] * 5 + ["test"])
    site = _manifest(shifted_phantoms, folder / "site.csv", 240, **extra)
    small = _manifest(phantoms, folder / "small.csv", 100)
    (folder / "suite.toml").write_text(_SUITE.format(train=small, site=site))
    columns = {"by": "ward", "compare": "reader"}
    lenient = {"skip_bad": True}

    results = {"train": demur.train(development, folder / "train", recipe="thyroid", overrides=settings, **lenient)}
    model = demur.load(folder / "train" / "model")
    results["evaluate"] = demur.evaluate(model, site, folder / "evaluate", **columns, **lenient)
    results["adapt"] = demur.adapt(model, site, folder / "adapt", **lenient)
    results["monitor"] = demur.monitor(model, site, folder / "monitor", **lenient)
    scores = results["evaluate"].predictions.merge(pd.read_csv(site)[["patient", *extra]])
    scores.to_csv(folder / "scores.csv", index=False)
    results["assess"] = demur.assess(folder / "scores.csv", folder / "assess", independent=True, **columns, **lenient)
    results["audit"] = demur.audit(small, folder / "audit", against=development, positive="malignant")
    results["screen"] = demur.screen(small, folder / "screen", backbone="resnet10t", overrides=settings, **lenient)
    results["benchmark"] = demur.benchmark(folder / "suite.toml", folder / "benchmark", **lenient)
    results["predict"] = demur.predict(model, small, out=folder / "triage.csv", **lenient)
    results["export"] = demur.export(model, folder / "model.onnx")
    return model, results


def _onnx(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map

    def described(tensor):
        return f"{tensor.name}: {tensor.type} {[side if isinstance(side, int) else 'batch' for side in tensor.shape]}"

    documents = {key: text if key == "notice" else json.loads(text) for key, text in metadata.items()}
    return {
        "inputs": [described(tensor) for tensor in session.get_inputs()],
        "outputs": [described(tensor) for tensor in session.get_outputs()],
    } | key_paths({"metadata": documents})


def outputs(results):
    found = {}
    for command, result in results.items():
        found[f"{command}: Result.findings"] = key_paths(result.findings)
        if result.out.is_dir():
            files = {path.relative_to(result.out).as_posix(): path for path in result.out.rglob("*") if path.is_file()}
        else:
            files = {result.out.name: result.out}
        found[f"{command}: files"] = {name: True for name in files if not name.startswith(".")}
        for name, path in files.items():
            if path.suffix == ".csv":
                found[f"{command}: {name}"] = {"columns": list(pd.read_csv(path, nrows=0))}
            elif path.suffix == ".onnx":
                found[f"{command}: {name}"] = _onnx(path)
            elif name == "model/model.json":
                found[f"{command}: {name}"] = key_paths(json.loads(path.read_text()))
            elif name == "metrics.json":
                found[f"{command}: {name}"] = {"is Result.findings": json.loads(path.read_text()) == result.findings}
    return found


def record(phantoms, shifted_phantoms, settings, folder):
    """The whole surface, by the name of the file that holds each part."""
    model, results = run_everything(phantoms, shifted_phantoms, settings, folder)
    with serving("serve", model.path) as client:
        served = http_api(client, phantoms)
    return {
        "commands": commands(),
        "python": python_api(model, results["train"]),
        "recipes": recipes(model),
        "http": served,
        "outputs": outputs(results),
    }


def _as_lines(part):
    """Compact JSON, which `load` undoes. The keys of one object share a line, under its path and a dot."""
    subjects = []
    for subject, entries in sorted(part.items()):
        lines = {}
        for name, value in sorted(entries.items()):
            if any(other.startswith((f"{name}.", f"{name}[]")) for other in entries) and not _KEYED_BY_DATA.search(
                name
            ):
                continue  # What is inside a container shows its type.
            parent, dot, key = name.rpartition(".")
            if dot and not subject.endswith(": files"):
                lines.setdefault(f"{parent}.", {})[key] = value
            else:
                lines[name] = value
        body = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in lines.items())
        subjects.append(f" {json.dumps(subject)}: {{\n{body}\n }}")
    return "{\n" + ",\n".join(subjects) + "\n}\n"


def load(release, part):
    found = {}
    for subject, lines in json.loads((RELEASES / release / f"{part}.json").read_text()).items():
        entries = found[subject] = {}
        for name, value in lines.items():
            entries |= {name + key: inner for key, inner in value.items()} if name.endswith(".") else {name: value}
    return found


def save(phantoms, shifted_phantoms, settings, folder):
    """Record whichever demur this process has imported."""
    surface = record(Path(phantoms), Path(shifted_phantoms), json.loads(settings), Path(folder))
    (RELEASES / demur.__version__).mkdir(parents=True, exist_ok=True)
    for name, part in surface.items():
        (RELEASES / demur.__version__ / f"{name}.json").write_text(_as_lines(part))


def main(release):
    """Make the inputs with today's code, whose internals the release may not share, and record in a child."""
    from helpers import TINY

    from demur.io.phantoms import SECOND_SCANNER, write_phantoms

    if not (release / "demur").is_dir():
        sys.exit(f"{release} holds no demur package. Name the release's src folder.")
    with tempfile.TemporaryDirectory() as scratch:
        phantoms = write_phantoms(Path(scratch, "phantoms"), 360)
        shifted = write_phantoms(Path(scratch, "shifted"), 240, SECOND_SCANNER, seed=2)
        child = [sys.executable, "-c", "import sys, surface; surface.save(*sys.argv[1:])"]
        subprocess.run(
            [*child, phantoms, shifted, json.dumps(TINY), scratch],
            cwd=Path(__file__).parent,
            env=os.environ | {"PYTHONPATH": str(release), "DEMUR_CACHE": str(Path(scratch, "cache"))},
            check=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
