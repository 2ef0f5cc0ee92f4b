// Who is reading, and what this browser remembers for them. Whether they are blind is kept by the server.

import * as api from "./api.js";
import { byId, report } from "./dom.js";

let workspace = "";
const key = () => `demur-sitting-${workspace}-${api.caller.name.toLowerCase()}`;

export const recalled = () => JSON.parse(localStorage.getItem(key()) ?? "{}");
export const remember = (choices) => localStorage.setItem(key(), JSON.stringify({ ...recalled(), ...choices }));

function takeName(name) {
  api.caller.name = name.trim();
  byId("reader").textContent = api.caller.name;
  sessionStorage.setItem(`demur-reader-${workspace}`, api.caller.name);
}

// Each tab has its own reader, so that two people at one computer are not taken for one.
export function restoreReader(state) {
  workspace = state.workspace;
  takeName(sessionStorage.getItem(`demur-reader-${workspace}`) ?? "");
}

// Neither way of reading is chosen beforehand, unless a plan's cases call for blindness.
export function askForReader(state) {
  const [form, name, blind] = ["welcome", "reader-name", "reader-blind"].map(byId);
  form.reset();
  name.value = api.caller.name;
  blind.checked = state.plans.length > 0;
  takeName("");
  form.hidden = false;
  name.focus();
  return new Promise((done) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      takeName(name.value);
      api.postInTurn("reader", { blind: blind.checked }).then(() => {
        form.hidden = true;
        done();
      }, report);
    };
  });
}

export const readerKnown = (state) => api.caller.name || askForReader(state);
