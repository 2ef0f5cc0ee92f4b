// The page for one case that is not kept: a picture, a box on it, and the answer.

import * as api from "./api.js";
import { byId, fill, showError } from "./dom.js";
import { foundBox, resultDetails, showHeadline, showTier } from "./result.js";
import { Viewer } from "./viewer.js";

export function casePage(model, isBlind) {
  const viewer = new Viewer({
    box: (box, frame) => triage({ box, frame }),
    frame: (frame) =>
      asked.box || answersWholeFrames ? triage({ frame }) : forget("Now draw a box round the lesion."),
    editing: () => forget("The answer comes when you let go, or press Enter."),
  });
  const answersWholeFrames = model.found_boxes || !model.trained_on_boxes;
  let asked = {};
  let turn = 0;

  // Only the newest request may draw, or a slow answer could stand beside another image or box.
  function forget(message) {
    showHeadline(byId("case-tier"), "waiting", "No answer yet", message);
    fill(byId("case-result"));
    return ++turn;
  }

  function fail(error) {
    showError(error.message);
    forget("See the message below.");
  }

  async function triage(changes) {
    const view = { ...asked, ...changes, cropped: byId("cropped").checked };
    const mine = forget("Working…");
    asked = view;
    showError("");
    viewer.mark(view);
    try {
      const result = await api.predict(view, false);
      if (result.model !== model.id) await api.startAgain();
      if (mine !== turn) return;
      const found = foundBox(result);
      viewer.mark(found ?? view);
      if (found && found.frame !== null) viewer.goTo(found.frame);
      const explain = async () => (await api.predict(view, true)).explanation;
      showTier(byId("case-tier"), model, result);
      fill(byId("case-result"), resultDetails(model, { ...result, box: view.box, frame: view.frame }, explain));
    } catch (error) {
      if (mine === turn) fail(error);
    }
  }

  byId("case-viewer").append(viewer.node);
  byId("cropped-row").hidden = !model.trained_on_boxes;
  byId("cropped").onchange = () => asked.file && !asked.box && triage({});
  viewer.close("Drop or paste an image or a DICOM file. It goes to this server only, and is not kept.");
  forget("Open an image.");

  return async function open([{ file }, ...others]) {
    if (isBlind()) return showError("Blind labelling is on, so no answer is shown. Turn it off in the worklist.");
    if (others.length) return showError("This page takes one file. The worklist takes many.");
    asked = { file, box: null, frame: null };
    byId("cropped").checked = false;
    byId("case-name").textContent = file.name;
    showError("");
    forget("Reading…");
    try {
      if (!(await viewer.open((frame) => api.upload("preview", { image: file, frame })))) return;
    } catch (error) {
      asked = {};
      return fail(error);
    }
    return answersWholeFrames ? triage({}) : forget("Now draw a box round the lesion.");
  };
}
