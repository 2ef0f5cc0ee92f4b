"""Who is asking, and of which workspace. The page says both in every request."""

import threading
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Request

from demur.apps.workbench import listing
from demur.apps.workbench.reading import Desk
from demur.apps.workbench.records import Reader
from demur.apps.workbench.workspace import Workspace
from demur.model.predictor import Predictor


class UsualWorkspace:
    """Opened when a page first asks for it, so that a server that only answers /v1 stores nothing."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._lock = predictor, threading.Lock()
        self._opened: Workspace | None = None

    def __call__(self) -> Workspace:
        with self._lock:
            if self._opened is None:
                self._opened = Workspace(self._predictor, None)
                self._opened.triage.start()
            return self._opened

    def close(self) -> None:
        with self._lock:
            if self._opened:
                self._opened.close()
            self._opened = None


@dataclass(frozen=True)
class Visit:
    workspace: Workspace
    desk: Desk

    @property
    def stamp(self) -> str:
        return f"{self.workspace.predictor.id}.{self.workspace.id}"


def _visit(
    request: Request,
    demur_reader: Annotated[str, Header(max_length=600)] = "",
    demur_blind: Annotated[Literal["yes", "no", "auto"], Header()] = "auto",
    demur_stamp: Annotated[str, Header()] = "",
) -> Visit:
    """A page that was opened on another model or workspace is turned away: its case 5 may be another patient."""
    workspace = request.app.state.workspace()
    blind = bool(listing.plans(workspace)) if demur_blind == "auto" else demur_blind == "yes"
    reader = Reader(" ".join(unquote(demur_reader).split()) or "unnamed reader", blind)
    visit = Visit(workspace, Desk(workspace.database, workspace.cases, reader))
    if demur_stamp not in ("", visit.stamp):
        raise HTTPException(412, "The server now has another model or workspace.")
    return visit


Visiting = Annotated[Visit, Depends(_visit)]
