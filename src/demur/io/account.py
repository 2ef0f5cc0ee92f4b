"""What a command took its input for, in a line, and what became of the files that are no cases."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from demur.data.labels import class_key, class_names
from demur.io.listing import SetAside

_MOST_CLASSES_SHOWN = 12


@dataclass(frozen=True)
class Account:
    layout: str = ""
    masks: frozenset[Path] = frozenset()
    annotations: frozenset[Path] = frozenset()
    set_aside: Sequence[SetAside] = ()


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith('x') else 's'}"


def _classes_in_words(labels: Sequence[str], positive: Collection[str], known: Collection[str]) -> str:
    """With several classes, each one that counts as negative is named too."""
    counts, names, wanted = Counter(labels), class_names(labels), {class_key(name) for name in positive}
    if not names:
        return "no labels"
    keys = {class_key(name) for name in names}
    wanted = wanted or ({"1"} if keys <= {"0", "1"} else set())
    sides = {
        name: "" if not wanted else " (positive)" if class_key(name) in wanted else " (negative)" for name in names
    }
    if known:
        sides |= {name: " (unknown to the model)" for name in names if class_key(name) not in map(class_key, known)}
    parts = [f"{counts[name]:,} {name!r}{sides[name]}" for name in names[:_MOST_CLASSES_SHOWN]]
    if len(names) > _MOST_CLASSES_SHOWN:
        parts.append(f"{len(names) - _MOST_CLASSES_SHOWN} more classes")
    if counts[""]:
        parts.append(f"{counts['']:,} with no label")
    return ", ".join(parts) if wanted else f"{', '.join(parts)}; no class is named positive"


def introduction(
    name: str,
    layout: str,
    labels: Sequence[str],
    patients: Sequence[object],
    boxes: int | None,
    positive: Collection[str],
    known: Collection[str] = (),
) -> str:
    """One line. `patients` has each case's, which is false where it has none. Only `known` classes get a side."""
    named, unnamed = len(set(filter(None, patients))), sum(not patient for patient in patients)
    who = amount(named, "patient") if named else "no patient ids"
    if named and unnamed:
        who += f" and {amount(unnamed, 'case')} with no patient"
    counts = [amount(len(labels), "case"), who] + ([] if boxes is None else [amount(boxes, "box")])
    return f"Read {name} as {layout}: {', '.join(counts)}; {_classes_in_words(labels, positive, known)}."


def shown(what: Path | str) -> str:
    return what.name if isinstance(what, Path) else what


def set_aside_in_words(set_aside: Sequence[SetAside]) -> list[str]:
    """A sentence for each reason."""
    by_reason = defaultdict(list)
    for what, reason in set_aside:
        by_reason[reason].append(shown(what))
    lines = []
    for reason, names in by_reason.items():
        which = min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1:,} more"
        lines.append(f"Set aside {len(names):,} ({which}): {reason.removesuffix('.')}.")
    return lines
