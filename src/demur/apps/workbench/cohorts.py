"""A cohort's cases, as the workspace takes them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from demur.apps.workbench.merging import Tally, merge, swap_image
from demur.apps.workbench.records import Details, Listed, Picture
from demur.apps.workbench.workspace import Workspace
from demur.data.case import View
from demur.data.cohort import Cohort
from demur.data.labels import amount, class_key
from demur.data.labels import listed as in_quotes
from demur.files import content_key


def dicom_patient(identity: str) -> str:
    """The same name for the same header in every drop and every cohort, without showing the id."""
    return f"dicom-{content_key(identity.casefold())[:10]}"


def listed_cases(cohort: Cohort, classes: Sequence[str], digest_of: Callable[[View], str]) -> list[Listed]:
    """Labels take the model's spelling."""
    spelling, found = {class_key(name): name for name in classes}, []
    extras = cohort.extra.to_dict("index")
    for row, (case, key, views) in enumerate(zip(cohort.cases.itertuples(), cohort.keys, cohort.views, strict=True)):
        from_header = case.patient and key.patient != case.patient.casefold()
        details = Details(
            id=case.id,
            patient=dicom_patient(key.patient) if from_header else case.patient,
            lesion=key.lesion,
            split=case.split,
            extra=extras[row],
        )
        pictures = tuple(
            Picture(
                digest=digest_of(view),
                name=view.path.as_posix(),
                frame=view.frame,
                box=view.box,
                stated_size=view.stated_size,
                mpp=view.mpp,
                fault=view.fault,
            )
            for view in views
        )
        found.append(Listed(details=details, pictures=pictures, label=spelling.get(class_key(case.label), case.label)))
    return found


def _mend_images(workspace: Workspace, incoming: Sequence[Listed], source: str) -> None:
    """A file that was missing or damaged, and is now otherwise, is the same case's. Any other new content is not."""
    for new in incoming:
        for picture in new.pictures:
            if picture.awaited or workspace.cases.showing(picture.digest):
                continue
            for case in workspace.cases.with_file_called(picture.name):
                same_row = source in case.state.listed and case.state.details.id == new.details.id
                for old in case.state.pictures if same_row else ():
                    if old.name == picture.name and (old.awaited or workspace.triage.is_unreadable(case)):
                        swap_image(workspace.cases, case, old.digest, picture.digest, Path(source).name)


def _no_longer_listed(workspace: Workspace, incoming: Sequence[Listed], source: str) -> list[str]:
    digests = {picture.digest for new in incoming for picture in new.pictures}
    states = (case.state for case in workspace.cases.where("NOT removed") if source in case.state.listed)
    gone = [own.details.id for own in states if not any(picture.digest in digests for picture in own.pictures)]
    if not gone:
        return []
    return [
        f"The cohort no longer has the images of {amount(len(gone), 'case')}, which stay in the list and in exports "
        f"until you remove them: {in_quotes(gone)}."
    ]


def open_cohort(workspace: Workspace, cohort: Cohort, source: Path | None) -> list[str]:
    """Its files stay where they are. Gives what changed, in words."""
    name, tally = source.resolve().as_posix() if source else cohort.name, Tally()

    def digest_of(view: View) -> str:
        if digest := workspace.images.link(view.path):
            return digest
        earlier = (own for case in workspace.cases.with_file_called(view.path.name) for own in case.state.pictures)
        return next(
            (own.digest for own in earlier if own.name == view.path.as_posix()),
            f"missing:{content_key(str(view.path))}",
        )

    with workspace.database.transaction():
        incoming = listed_cases(cohort, workspace.predictor.card.classes, digest_of)
        _mend_images(workspace, incoming, name)
        merge(workspace.cases, incoming, name, Path(name).name, tally)
    workspace.triage.images_arrived()
    return [*tally.in_words(), *_no_longer_listed(workspace, incoming, name)]
