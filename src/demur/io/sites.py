"""Which site each case is from, and what cohorts and sites are called."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from demur.data.cohort import Cohort
from demur.data.labels import is_missing, listed, unify
from demur.errors import InputError, option
from demur.io.tables.table import key
from demur.progress import Notices

NAME_LENGTH, DESCRIPTION_LENGTH = 60, 240
FEW_SITES = 8
"""Past this many, sites are left out in groups, and are named one by one only in tables."""
_MOST_SITES = 200
_FEWEST_RECURRING = 10


def checked_text(text: str, flag: str, limit: int) -> str:
    """The text on one line, if it is short enough for the summary's one page. `flag` names it in the error."""
    words = " ".join(text.split())
    if len(words) > limit:
        raise InputError(f"{flag} has {len(words)} characters; the limit is {limit}.")
    return words


def _names_from_paths(sources: Sequence[object]) -> list[str]:
    """A name for each input: the one it was read with, else its stem, or its folder's name where stems repeat."""
    given = (own.sources[0] if isinstance(own, Cohort) and len(own.sources) == 1 else own for own in sources)
    paths = [Path(own).resolve() if isinstance(own, str | os.PathLike) else None for own in given]
    if repeated := [path for path, count in Counter(paths).items() if path and count > 1]:
        raise InputError(f"{repeated[0]} is given twice.")
    stems = [(path.stem if path.is_file() else path.name) if path else "" for path in paths]
    uses = Counter(stem.casefold() for stem in stems)
    names = [
        path.parent.name if path and uses[stem.casefold()] > 1 else stem
        for path, stem in zip(paths, stems, strict=True)
    ]
    for at, source in enumerate(sources):
        if isinstance(source, Cohort) and source.is_named:
            names[at] = source.name
    uses = Counter(name.casefold() for name in names)
    return [
        name if name and uses[name.casefold()] == 1 else f"{name or 'site'} {at}" for at, name in enumerate(names, 1)
    ]


@dataclass(frozen=True)
class Naming:
    """Several inputs are a site each, unless `column` holds the sites. Names and descriptions go with the inputs."""

    column: str | None = None
    names: Sequence[str] = ()
    descriptions: Sequence[str] = ()

    def of_inputs(self, sources: Sequence[object]) -> dict[str, str]:
        """Each input's name and description, in order."""
        for flag, given in ((option("cohort_name"), self.names), (option("cohort_description"), self.descriptions)):
            if len(given) not in (0, len(sources)):
                raise InputError(f"Give {flag} once for each cohort, in their order: {len(sources)}, not {len(given)}.")
        names = [checked_text(name, option("cohort_name"), NAME_LENGTH) for name in self.names]
        if len({name.casefold() for name in names} - {""}) < len(names):
            raise InputError(f"Each {option('cohort_name')} must say something, and differ from the others.")
        texts = [checked_text(text, option("cohort_description"), DESCRIPTION_LENGTH) for text in self.descriptions]
        return dict(zip(names or _names_from_paths(sources), texts or [""] * len(sources), strict=True))


def in_a_row(names: Sequence[str]) -> str:
    """The names as a sentence lists them: "a, b and c"."""
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _bare(name: str) -> str:
    """Without accents, spaces or punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))


def sites_in_column(column: str, others: Sequence[Mapping[str, str]], case_names: Sequence[str]) -> list[str]:
    """Each row's site, from `column` among its other columns."""
    headers = dict.fromkeys(header for cells in others for header in cells)
    found = [header for header in headers if key(header) == key(column)]
    given = option("site", column)
    if not found:
        raise InputError(f"{given}: no such column. The other columns are: {listed(list(headers)) or 'none'}.")
    cells = [next((own[header] for header in found if header in own), "") for own in others]
    if unplaced := [name for name, cell in zip(case_names, cells, strict=True) if is_missing(cell)]:
        raise InputError(
            f"{given} is empty in {len(unplaced)} of {len(cells)} rows, such as that of {unplaced[0]}. Fill it "
            "in: a case of unknown site could train the model that its own site is tested on."
        )
    sites, spellings = unify(cells), dict[str, str]()
    for site in sorted(set(sites)):
        if (first := spellings.setdefault(_bare(site), site)) != site:
            raise InputError(f"{given} has both {first!r} and {site!r}. Spell them alike, or tell them apart.")
    if len(set(sites)) > _MOST_SITES:
        raise InputError(f"{given} has {len(set(sites))} different values, and the limit is {_MOST_SITES}.")
    return sites


def ids_restart_at_sites(sites: Sequence[str], patients: Sequence[str], notices: Notices) -> bool:
    """Whether one table's patient ids start again at each site. If few recur, those are patients who moved."""
    places = defaultdict(set)
    for site, patient in zip(sites, patients, strict=True):
        if patient:
            places[patient].add(site)
    shared = [own for own in places.values() if len(own) > 1]
    if not shared:
        return False
    everyone, recurring = (Counter(site for own in group for site in own) for group in (places.values(), shared))
    smaller = [site for site, _ in everyone.most_common()[1:]]
    if len(shared) >= _FEWEST_RECURRING and 2 * sum(recurring[site] for site in smaller) > sum(
        everyone[site] for site in smaller
    ):
        notices.add(
            f"{len(shared)} patient ids recur between sites, so each site is taken to number its own patients: "
            f"patient 1 of one is not patient 1 of another. If they are the same people, leave {option('site')} out."
        )
        return True
    notices.add(
        f"{len(shared)} patient ids are at more than one site, and each is taken for one patient. If they are "
        "different people, give each site's table as a cohort of its own."
    )
    return False


def sites_in_words(sites: Sequence[str]) -> str:
    counts = sorted(Counter(sites).items())
    if len(counts) > FEW_SITES:
        sizes = [count for _, count in counts]
        return f"There are {len(counts)} sites, with {min(sizes):,} to {max(sizes):,} cases each."
    return f"Sites, with their cases: {', '.join(f'{name} ({count:,})' for name, count in counts)}."
