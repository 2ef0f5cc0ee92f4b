"""One small export of each labelling tool, all of the same two lesions, and a way to damage them."""

import json
import re

import numpy as np
from PIL import Image

EXPECTED = [("benign", (10, 20, 60, 70)), ("malignant", (30, 20, 60, 70))]
OBJECT = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>21</ymin><xmax>60</xmax><ymax>70</ymax></bndbox></object>"
VOC = "<annotation><owner><name>x</name></owner><size><width>200</width><height>100</height></size>{}</annotation>"
TWO_OBJECTS = VOC.format(OBJECT.format("benign", 11) + OBJECT.format("malignant", 31))
YOLO = "0 0.175 0.45 0.25 0.5\n1 0.15 0.2 0.3 0.25 0.2 0.7\n"
RECTANGLE = {"x": 5, "y": 20, "width": 25, "height": 50, "rotation": 0}
POLYGON = [[30, 20], [60, 25], [40, 70]]


def lay_out(root, files):
    """Write text, JSON, or for None a picture of 200 x 100."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("L", (200, 100), 90).save(root / name)
        else:
            (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def coco(*annotations, names=("a.png",), classes=("benign", "malignant")):
    return {
        "images": [{"id": at, "file_name": name, "width": 200, "height": 100} for at, name in enumerate(names)],
        "categories": [{"id": at, "name": name} for at, name in enumerate(classes, 1)],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [10, 20, 50, 50]} | own for own in annotations],
    }


def shape(label, kind="rectangle", points=((60, 20), (10, 70)), **more):
    return {"label": label, "shape_type": kind, "points": points, "group_id": None, "flags": {}} | more


def labelme(*shapes, image="a.png", **more):
    return {"shapes": shapes, "imagePath": image, "imageData": None, "imageWidth": 200, "imageHeight": 100} | more


def cvat(*images):
    return f"<annotations><version>1.1</version><meta/>{''.join(images)}</annotations>"


def cvat_image(shapes, name="a.png", more=""):
    return f'<image id="0" name="{name}" width="200" height="100" {more}>{shapes}</image>'


def cvat_box(label, inner="", more=""):
    return f'<box label="{label}" xtl="10" ytl="20" xbr="60" ybr="70" {more}>{inner}</box>'


def region(label, kind="rectanglelabels", value=RECTANGLE, **more):
    sizes = {"original_width": 200, "original_height": 100, "image_rotation": 0}
    return {"id": label, "type": kind, "from_name": "label", "value": value | {kind: [label]}} | sizes | more


def task(*annotations, image="/data/upload/3/0a1b2c3d-a.png", **more):
    done = [own if isinstance(own, dict) else {"result": own} for own in annotations]
    return {"id": 1, "data": {"image": image}, "annotations": done} | more


def run_lengths(flat):
    edges = np.flatnonzero(np.diff(flat, prepend=0, append=2))
    return np.diff(edges, prepend=0).tolist()


def brush(mask):
    """Label Studio's packing of a mask, with every run written as a repeat."""
    counts = run_lengths(np.repeat(mask.ravel(), 4))
    runs = (f"111{count - 1:016b}{255 * (at % 2):08b}" for at, count in enumerate(counts) if count)
    bits = f"{mask.size * 4:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "".join(runs)
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


MASK = np.zeros((100, 200), int)
MASK[20:70, 30:45] = MASK[30:40, 40:60] = 1
_PERCENTS = {"points": [[x / 2, y] for x, y in POLYGON]}
_ATTRIBUTE = '<attribute name="diagnosis">{}</attribute>'
_SIZES = {"original_width": 200, "original_height": 100}
_TURNED = "<robndbox><cx>45</cx><cy>45</cy><w>50</w><h>30</h><angle>1.570796</angle></robndbox>"
_COLUMNS = {"size": [100, 200], "counts": run_lengths(MASK.T.ravel())}
_PATCH = ", ".join(map(str, run_lengths(MASK[15:75, 25:65].ravel())))

SAMPLES = {
    "voc": {"a.xml": TWO_OBJECTS},
    "voc turned": {
        "annotations/a.xml": VOC.format(
            OBJECT.format("benign", 11) + f"<object><name>malignant</name>{_TURNED}</object>"
        ),
        "ImageSets/Main/train.txt": "a\n",
    },
    "coco": {"x.json": coco({}, {"category_id": 2, "bbox": [], "segmentation": [[30, 20, 60, 25, 40, 70]]})},
    "coco mask": {"x.json": coco({}, {"category_id": 2, "bbox": None, "segmentation": _COLUMNS})},
    "yolo": {"a.txt": YOLO, "data.yaml": "train: train.txt\nnames: [benign, malignant]", "train.txt": "./a.png"},
    "darknet": {"a.txt": YOLO, "obj.names": "benign\nmalignant\n"},
    "labelme": {"a.json": labelme(shape("benign"), shape("malignant", "polygon", POLYGON))},
    "labelme flags": {
        "a.json": labelme(
            shape("nodule", "circle", [[35, 45], [50, 65]], flags={"benign": True, "malignant": False}),
            shape("nodule", "mask", [[30, 20], [59, 69]], flags={"calcified": True, "malignant": True}),
        )
    },
    "cvat": {"x.xml": cvat(cvat_image(cvat_box("benign") + '<polygon label="malignant" points="30,20;60,25;40,70"/>'))},
    "cvat attributes": {
        "x.xml": cvat(
            cvat_image(
                f'<ellipse label="nodule" cx="35" cy="45" rx="25" ry="25">{_ATTRIBUTE.format("benign")}</ellipse>'
                f'<mask label="nodule" rle="{_PATCH}" left="25" top="15" width="40" height="60">'
                f'{_ATTRIBUTE.format("malignant")}</mask><tag label="doppler"/>'
            )
        )
    },
    "label studio": {"x.json": [task([region("benign"), region("malignant", "polygonlabels", _PERCENTS)])]},
    "label studio brush": {
        "x.json": [
            task(
                [
                    region("benign", "ellipselabels", {"x": 17.5, "y": 45, "radiusX": 12.5, "radiusY": 25}),
                    region("malignant", "brushlabels", {"format": "rle", "rle": brush(MASK)}),
                ]
            )
        ]
    },
    "label studio min": {
        "x.json": [
            {
                "id": 1,
                "annotation_id": 1,
                "image": "/data/local-files/?d=site%201/a.png",
                "label": [own | _SIZES | {"labels": ["nodule"]} for own in (RECTANGLE, _PERCENTS)],
                "diagnosis": ["benign", "malignant"],
            }
        ]
    },
}

_ODD_VALUES = (
    *(None, True, 0, -1, 0.5, 1e308, 10**400, float("nan"), float("inf")),
    *("", ".", "..", "x" * 300 + ".png", "a\0.png", "\ud800", "a.png/b.png", "benign", "C:\\a.png", "0P1o0O"),
    *([], {}, [[]], [None], [{}], [1, 2], [[1, 2]], ["a", "b"], {"a": {}}),
)
_ODD_WORDS = ("", "nan", "inf", "-1", "0", "1e999", "9" * 400, "x" * 300, "[]", "{}", "&a", "*a", ".", "\0", "\n", "²")


def _damaged_value(value, random):
    if not isinstance(value, list | dict) or not value or random.random() < 0.12:
        return random.choice(_ODD_VALUES)
    copy = value.copy()
    place = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if (chance := random.random()) < 0.1:
        del copy[place]
    elif chance < 0.2 and isinstance(copy, list):
        copy.append(copy[place])
    else:
        copy[place] = _damaged_value(copy[place], random)
    return copy


def damaged(content, random):
    """One value of a JSON document, or one word of any other text, is made odd. The syntax mostly survives."""
    try:
        return json.dumps(_damaged_value(json.loads(content), random))
    except (ValueError, RecursionError):
        words = list(re.finditer(r"[\w.]+", content))
    if not words:
        return content
    word = random.choice(words)
    new = random.choice(_ODD_WORDS) if random.random() < 0.7 else random.choice(words)[0]
    if random.random() < 0.2:
        return content.replace(word[0], new)
    return content[: word.start()] + new + content[word.end() :]


def as_text(content):
    return content if isinstance(content, str) else json.dumps(content)
