// The page for one case that is not kept: a picture, a box on it, and the answer.

import * as api from "./api.js";
import { byId, failure, fill } from "./dom.js";
import { foundBoxes, lesionList, resultDetails, showHeadline, showTier } from "./result.js";
import { Viewer } from "./viewer.js";

const INVITATION = "Drop or paste an image or a DICOM file. It goes to this server only, and is not kept.";
const BLIND = "Blind labelling is on, so no answer is shown. Turn it off in the worklist.";

export function casePage(model) {
  const viewer = new Viewer(
    {
      box: (box, frame) => triage({ box, frame }),
      editing: () => forget("The answer comes when you let go, or press Enter."),
    },
    model.found_boxes,
  );
  const answersWholeFrames = model.found_boxes || !model.trained_on_boxes;
  let asked = {};
  let turn = 0;
  let isBlind = false;

  // Only the newest request may draw, or a slow answer could stand beside another image or box.
  function forget(message, ...more) {
    showHeadline(byId("case-tier"), "waiting", "No answer yet", message);
    fill(byId("case-result"), more);
    return ++turn;
  }

  const fail = (message) => forget("The cause is given below.", failure(message));

  function close(message) {
    asked = {};
    viewer.close(message);
    forget(message === BLIND ? BLIND : "Open an image.");
  }

  // The answer is for the box on its own frame, or for the whole cine, so it stays while other frames are shown.
  async function triage(changes) {
    const view = { ...asked, ...changes, cropped: byId("cropped").checked };
    const mine = forget("Working…");
    asked = view;
    viewer.mark(view);
    try {
      const shown = await api.predict(view, false);
      if (shown.answer.model !== model.id) await api.startAgain();
      if (mine !== turn) return;
      const [found, goTo] = [foundBoxes(shown, 0), ({ frame }) => frame === null || viewer.goTo(frame)];
      viewer.mark(view, found);
      if (found.length) goTo(found[0]);
      const about = { id: view.file.name.replace(/\.[^.]*$/, ""), box: view.box, frame: view.frame };
      showTier(byId("case-tier"), model, shown.answer);
      fill(
        byId("case-result"),
        lesionList(shown.lesions, goTo),
        resultDetails(model, { ...shown.answer, ...about }, () => api.predict(view, true)),
      );
    } catch (error) {
      if (mine === turn) fail(error.message);
    }
  }

  async function open([{ file }, ...others]) {
    if (isBlind) return;
    close("");
    if (others.length) return fail("This page takes one file. The worklist takes many.");
    asked = { file, box: null, frame: null };
    byId("cropped").checked = false;
    byId("case-name").textContent = file.name;
    forget("Reading…");
    try {
      if (!(await viewer.open((frame) => api.upload("preview", { image: file, frame })))) return;
    } catch (error) {
      asked = {};
      return fail(error.message);
    }
    return answersWholeFrames ? triage({}) : forget("Now draw a box round the lesion.");
  }

  function keepUp(state) {
    const blind = state.blind && Boolean(api.caller.name || state.has_folder);
    if (blind !== isBlind) close(blind ? BLIND : INVITATION);
    isBlind = blind;
  }

  byId("case-viewer").append(viewer.node);
  byId("cropped-row").hidden = !model.trained_on_boxes;
  byId("cropped").onchange = () => asked.file && !asked.box && triage({});
  close(INVITATION);
  return { open, keepUp };
}
