// Start-up, moving between pages, and files arriving by drop, paste or picker.

import * as api from "./api.js";
import { casePage } from "./case.js";
import { byId, showError } from "./dom.js";
import { modelPage } from "./model.js";
import { worklistPage } from "./worklist.js";

const PAGES = ["case", "worklist", "model"];
const currentPage = () => PAGES.find((name) => location.hash === `#${name}`) ?? "case";

function route() {
  for (const name of PAGES) {
    byId(`page-${name}`).hidden = name !== currentPage();
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === currentPage() ? "page" : null;
  }
  showError("");
}

function takeFiles(receivers) {
  const receive = (files) => files.length && receivers[currentPage()]?.([...files]);
  for (const picker of [byId("case-file"), byId("list-files")]) {
    picker.onchange = () => {
      receive(picker.files);
      picker.value = "";
    };
  }
  document.onpaste = (event) => receive(event.clipboardData.files);
  document.ondragover = document.ondragleave = document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") receive(event.dataTransfer.files);
  };
}

function askForToken() {
  if (sessionStorage.getItem("demur-token")) showError("That token was not accepted.");
  byId("sign-in").hidden = false;
  byId("sign-in").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("demur-token", byId("token").value);
    location.reload();
  };
}

try {
  const model = await api.model();
  byId("model-name").textContent = `${model.name} (${model.id.slice(0, 8)})`;
  byId("notice").textContent = model.notice;
  modelPage(model);
  takeFiles({ case: casePage(model), worklist: worklistPage(model) });
  window.onhashchange = route;
  route();
} catch (error) {
  if (error.status === 401) askForToken();
  else showError(error.message);
}
