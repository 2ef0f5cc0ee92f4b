// The page for one case: a picture, a box on it, and the result.

import * as api from "./api.js";
import { byId, showError } from "./dom.js";
import { showMessage, showResult } from "./result.js";

const SMALLEST_BOX = 4;

export function casePage(model) {
  const panel = byId("case-result");
  const inputs = api.EDGES.map((edge) => byId("box-form").elements[edge]);
  let shown = null; // { file, width, height, frame }
  let box = null;
  let turn = 0;

  // Only the newest request may draw, or a slow answer could stand beside another image or box.
  function forget(message) {
    showError("");
    showMessage(panel, message);
    return ++turn;
  }

  async function latest(message, request, then) {
    const mine = forget(message);
    try {
      const answer = await request();
      if (mine === turn) then(answer);
    } catch (error) {
      if (mine !== turn) return;
      showError(error.message);
      showMessage(panel, "No result.");
    }
  }

  function drawBox(edges) {
    box = edges;
    outline(edges);
  }

  // A found box is only shown. Sent back, it would pass for a person's, and get their thresholds.
  function outline(edges) {
    byId("box").hidden = !edges;
    if (!edges) return;
    const [left, top, right, bottom] = edges.map((edge, at) => (100 * edge) / (at % 2 ? shown.height : shown.width));
    Object.assign(byId("box").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
  }

  function setBox(edges) {
    drawBox(edges);
    inputs.forEach((input, at) => (input.value = edges ? edges[at] : ""));
  }

  function triage() {
    const view = { file: shown.file, frame: shown.frame, box };
    const record = (result) => ({ ...result, box: view.box, frame: view.frame });
    return latest("Working…", () => api.predict([view], true, byId("cropped").checked), (result) => {
      if (!box) outline(result.box_source === "found" ? api.EDGES.map((edge) => result[edge]) : null);
      showResult(panel, model, record(result));
    });
  }

  function show(file, frame) {
    return latest("Reading…", () => api.preview(file, frame), ({ picture, frames, ...facts }) => {
      shown = { file, ...facts };
      byId("picture").src = picture;
      byId("canvas").style.setProperty("--shape", shown.width / shown.height);
      byId("case-name").textContent = file.name;
      Object.assign(byId("frame"), { max: frames - 1, value: shown.frame });
      byId("frame-number").value = `${shown.frame} (0 to ${frames - 1})`;
      byId("frame-row").hidden = frames === 1;
      byId("case-empty").hidden = true;
      byId("case-viewer").hidden = false;
      if (box || model.found_boxes || !model.trained_on_boxes) triage();
      else showMessage(panel, "Now draw a box round the lesion.");
    });
  }

  // From the picture's size on screen at this moment, so zoom and window size make no difference.
  function pixelAt(event) {
    const area = byId("picture").getBoundingClientRect();
    const place = (offset, length, pixels) => Math.round(Math.min(Math.max(offset / length, 0), 1) * pixels);
    return [place(event.clientX - area.left, area.width, shown.width), place(event.clientY - area.top, area.height, shown.height)];
  }

  const canvas = byId("canvas");
  canvas.onpointerdown = (down) => {
    if (down.button !== 0) return;
    const [x, y] = pixelAt(down);
    const spanTo = ([u, v]) => [Math.min(x, u), Math.min(y, v), Math.max(x, u), Math.max(y, v)];
    let drawn = false;
    canvas.setPointerCapture(down.pointerId);
    canvas.onpointermove = (move) => {
      const edges = spanTo(pixelAt(move));
      if (Math.min(edges[2] - edges[0], edges[3] - edges[1]) < SMALLEST_BOX) return;
      if (!drawn) forget("Let go to triage this box.");
      drawn = true;
      setBox(edges);
    };
    canvas.onlostpointercapture = () => {
      canvas.onpointermove = null;
      if (drawn) triage();
    };
  };
  byId("box-form").oninput = () => {
    forget("Press Enter to triage this box.");
    drawBox(inputs.every((input) => input.value) ? inputs.map((input) => input.valueAsNumber) : null);
  };
  byId("box-form").onsubmit = (event) => {
    event.preventDefault();
    triage();
  };
  byId("whole").onclick = () => {
    setBox(null);
    triage();
  };
  byId("cropped-row").hidden = !model.trained_on_boxes;
  byId("cropped").onchange = () => box || triage();
  byId("frame").onchange = () => show(shown.file, byId("frame").valueAsNumber);
  forget("The result appears here.");

  return function open([file, ...others]) {
    if (others.length) return showError("This page takes one file. The worklist takes many.");
    setBox(null);
    byId("cropped").checked = false;
    byId("case-name").textContent = "One case";
    byId("case-viewer").hidden = true;
    byId("case-empty").hidden = false;
    return show(file);
  };
}
