// Cases come into the worklist from dropped files, or from the lists that release 0.1.0 kept in the browser.

import * as api from "./api.js";
import { ask, byId, count, report, showNotes } from "./dom.js";
import { asTable } from "./files.js";

const TABLES = /(^|\/)(?!\.|~\$)[^/]*\.(csv|tsv|txt|xlsx)$/i;
const AT_ONCE = 3;
const LARGEST = 127 * 2 ** 20;
const OLD_LIST = "demur-worklist-";

async function uploadAll(files) {
  const images = [];
  const left = [...files];
  const work = async () => {
    for (let next = left.shift(); next; next = left.shift()) {
      const { file, path } = next;
      images.push(
        file.size > LARGEST
          ? { path, set_aside: "larger than 127 MiB" }
          : await api.upload("files", { image: file, path }),
      );
      if (left.length) showNotes([`Adding: ${count(images.length)} of ${count(files.length)} files.`]);
    }
  };
  try {
    await Promise.all(Array.from({ length: AT_ONCE }, work));
  } finally {
    left.length = 0;
  }
  return images.toSorted((a, b) => a.path.localeCompare(b.path));
}

export async function addFiles(files) {
  showNotes([]);
  try {
    const tables = await Promise.all(files.filter(({ path }) => TABLES.test(path)).map(asTable));
    const images = await uploadAll(files.filter(({ path }) => !TABLES.test(path)));
    const notes = await api.postAsking("drop", { images, tables });
    if (!notes) await api.post("drop/cancel", { images });
    showNotes(notes ?? ["Nothing was added."]);
  } catch (error) {
    showNotes([]);
    report(error.status ? error : new Error(`${error.message} Drop all of those files again.`));
  }
}

// Those that this workspace does not have as they now are. The browser's own copies are left as they are.
function oldLists(state) {
  const lists = Object.keys(localStorage)
    .filter((name) => name.startsWith(OLD_LIST))
    .map((name) => {
      const [text, model] = [localStorage.getItem(name), name.slice(OLD_LIST.length)];
      const cases = JSON.parse(text);
      const mark = `${text.length}:${cases.map((item) => item.label).join()}`;
      return { model, cases, mark, doneKey: `demur-list-${state.workspace}-${model}` };
    });
  return lists.filter(({ cases, mark, doneKey }) => cases.length && localStorage.getItem(doneKey) !== mark);
}

async function bringOver(state) {
  for (const { model, cases, mark, doneKey } of oldLists(state)) {
    showNotes([await api.post("browser-list", { model, cases })]);
    localStorage.setItem(doneKey, mark);
  }
  byId("old-list").hidden = true;
}

// A workspace on disk is asked once, as it may be for another study. The button stays until the answer is yes.
export async function offerOldLists(state) {
  const cases = oldLists(state).flatMap((list) => list.cases);
  const askedKey = `demur-list-asked-${state.workspace}`;
  byId("old-list").hidden = !cases.length;
  byId("old-list").onclick = () => bringOver(state).catch(report);
  if (!cases.length || (state.has_folder && localStorage.getItem(askedKey))) return;
  localStorage.setItem(askedKey, "yes");
  const question = `This browser holds a worklist of ${count(cases.length)} cases from an earlier demur. Bring it into this workspace?`;
  if (!state.has_folder || (await ask(question, { "": "Not now", yes: "Bring it over" }))) await bringOver(state);
}
