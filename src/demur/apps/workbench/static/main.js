// Start-up, moving between pages, and the pulse that keeps them up to date.

import * as api from "./api.js";
import { casePage } from "./case.js";
import { byId, report, showError, showNotes } from "./dom.js";
import { takeFiles } from "./files.js";
import { modelPage } from "./model.js";
import { readerKnown, restoreReader } from "./reader.js";
import { showNode, showStanding } from "./reports.js";
import { Worklist } from "./worklist.js";

const PULSE_MS = 1000;

function askForToken() {
  if (sessionStorage.getItem("demur-token")) showError("That token was not accepted.");
  byId("sign-in").hidden = false;
  byId("sign-in").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("demur-token", byId("token").value);
    location.reload();
  };
}

function showTrouble(text) {
  byId("trouble").textContent = text;
  byId("trouble").hidden = !text;
}

async function pulse(worklist, oneCase, currentPage) {
  try {
    const state = await api.state();
    showTrouble(state.trouble);
    oneCase.keepUp(state);
    if (byId("welcome").hidden) await (currentPage() === "node" ? showNode() : worklist.keepUp(state));
  } catch (error) {
    showTrouble(error.status ? error.message : "The server is not answering. Nothing can be saved until it is back.");
  }
  setTimeout(pulse, PULSE_MS, worklist, oneCase, currentPage);
}

function sayIfChanged(model) {
  if (!sessionStorage.getItem("demur-changed")) return;
  sessionStorage.removeItem("demur-changed");
  showNotes([
    `The server's model or workspace changed, so this page started again, on ${model.name} (${model.id.slice(0, 8)}).`,
  ]);
}

// Without its database, as on a read-only disk, the server still answers for one case.
async function openWorklist(model, stateCall) {
  const state = await stateCall;
  api.caller.stamp = state.stamp;
  restoreReader(state);
  return new Worklist(model, state);
}

async function start() {
  const stateCall = api.state();
  stateCall.catch(() => {});
  const model = Object.assign(...(await Promise.all([api.model(), api.get("about")])));
  byId("model-name").textContent = `${model.name} (${model.id.slice(0, 8)})`;
  byId("notice").textContent = model.notice;
  const worklist = await openWorklist(model, stateCall).catch((error) => showTrouble(error.message));
  const oneCase = casePage(model);
  const openCase = (number) => {
    worklist.wanted = number;
    location.hash = "#worklist";
  };
  const pages = {
    case: null,
    model: null,
    ...(worklist && { worklist: () => worklist.start(), standing: () => showStanding(openCase) }),
    ...(worklist?.state.has_node && { node: showNode }),
  };
  const home = worklist?.state.has_folder ? "worklist" : "case";
  const currentPage = () => Object.keys(pages).find((name) => location.hash === `#${name}`) ?? home;
  const needsReader = (name) => name !== "model" && (name !== "case" || home !== "case");
  const receivers = { case: oneCase.open, worklist: (files) => worklist.add(files).catch(report) };
  window.onhashchange = async () => {
    const shown = currentPage();
    for (const link of document.querySelectorAll("nav a")) {
      const name = link.hash.slice(1);
      link.hidden = !(name in pages);
      link.ariaCurrent = name === shown ? "page" : null;
      byId(`page-${name}`).hidden = name !== shown;
    }
    byId("welcome").hidden = true;
    if (needsReader(shown)) await readerKnown(worklist.state);
    if (shown === currentPage()) await pages[shown]?.().catch(report);
  };
  if (worklist) worklist.onBlind = oneCase.keepUp;
  modelPage(model);
  takeFiles((files) => byId("welcome").hidden && receivers[currentPage()]?.(files));
  window.onhashchange();
  sayIfChanged(model);
  if (worklist) setTimeout(pulse, PULSE_MS, worklist, oneCase, currentPage);
}

const printedToken = new URLSearchParams(location.search).get("token");
if (printedToken) {
  sessionStorage.setItem("demur-token", printedToken);
  history.replaceState(null, "", location.pathname + location.hash);
}
byId("error").lastElementChild.onclick = () => showError("");
byId("notes").lastElementChild.onclick = () => showNotes([]);
byId("toggle-list").onclick = () => byId("worklist").classList.toggle("listing");
await start().catch((error) => (error.status === 401 ? askForToken() : report(error)));
