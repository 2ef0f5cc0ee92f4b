// Who is reading, and what this browser remembers for them: their choices and their place.

import { caller } from "./api.js";
import { byId } from "./dom.js";

let workspace = "";
const key = () => `demur-sitting-${workspace}-${caller.name.toLowerCase()}`;

export const recalled = () => JSON.parse(localStorage.getItem(key()) ?? "{}");
export const remember = (choices) => localStorage.setItem(key(), JSON.stringify({ ...recalled(), ...choices }));

export function setBlind(blind) {
  caller.blind = blind ? "yes" : "no";
  remember({ blind: caller.blind });
}

function takeName(name) {
  caller.name = name.trim();
  caller.blind = recalled().blind ?? "auto";
  byId("reader").textContent = caller.name || "Your name";
}

// Each tab has its own reader, so that two people at one computer are not taken for one.
export function restoreReader(state) {
  workspace = state.workspace;
  takeName(sessionStorage.getItem(`demur-reader-${workspace}`) ?? "");
}

export function askForReader(state) {
  const [name, blind] = [byId("reader-name"), byId("reader-blind")];
  name.oninput = () => {
    const chosen = JSON.parse(
      localStorage.getItem(`demur-sitting-${workspace}-${name.value.trim().toLowerCase()}`) ?? "{}",
    ).blind;
    if (chosen) blind.checked = chosen === "yes";
  };
  name.value = caller.name;
  blind.checked = state.blind;
  byId("welcome").hidden = false;
  byId("worklist").hidden = true;
  name.focus();
  return new Promise((done) => {
    byId("welcome").onsubmit = (event) => {
      event.preventDefault();
      takeName(name.value);
      sessionStorage.setItem(`demur-reader-${workspace}`, caller.name);
      // One who has not asked for blindness still gets it if a plan's cases arrive.
      if (blind.checked || state.plans.length || caller.blind === "yes") setBlind(blind.checked);
      byId("welcome").hidden = true;
      done();
    };
  });
}
