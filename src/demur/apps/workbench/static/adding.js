// Cases come into the worklist from dropped files, or from the lists that release 0.1.0 kept in the browser.

import * as api from "./api.js";
import { ask, count, showError, showNotes } from "./dom.js";

const TABLES = /(^|\/)(?!\.|~\$)[^/]*\.(csv|tsv|txt|xlsx)$/i;
const AT_ONCE = 3;
const LARGEST = 127 * 2 ** 20;
const OLD_LIST = "demur-worklist-";

let waiting = [];

function asTable({ file, path }) {
  return new Promise((done, fail) => {
    const reader = new FileReader();
    reader.onload = () => done({ name: path, content: reader.result.split("base64,")[1] ?? "" });
    reader.onerror = () => fail(new Error(`${path} could not be read.`));
    reader.readAsDataURL(file);
  });
}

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

async function send(drop) {
  try {
    return await api.post("drop", drop);
  } catch (error) {
    if (error.status !== 409) throw error;
    const answer = await ask(error.message, { "": "Cancel", no: "No, they are others", yes: "Yes, the same" });
    return answer
      ? api.post("drop", { ...drop, agreed: answer === "yes" })
      : { notes: ["Nothing was added."], waiting: [] };
  }
}

// A manifest that came without its images is offered once more, with the next drop that brings none of its own.
async function withWaiting(tables) {
  const earlier = waiting;
  waiting = [];
  if (tables.length || !earlier.length) return tables;
  const question = `Are these the images of ${earlier.map((table) => table.name).join(" and ")}?`;
  return (await ask(question, { no: "No, add them alone", yes: "Yes" })) === "yes" ? earlier : [];
}

export async function addFiles(files) {
  showError("");
  try {
    const tables = await withWaiting(await Promise.all(files.filter(({ path }) => TABLES.test(path)).map(asTable)));
    const outcome = await send({ images: await uploadAll(files.filter(({ path }) => !TABLES.test(path))), tables });
    waiting = tables.filter((table) => outcome.waiting.includes(table.name));
    showNotes(outcome.notes);
  } catch (error) {
    showNotes([]);
    showError(error.message);
  }
}

// The browser's own copy is left as it is. A workspace on disk is asked first, as it may be for another study.
export async function bringOver(state) {
  for (const key of Object.keys(localStorage).filter((name) => name.startsWith(OLD_LIST))) {
    const [text, doneKey] = [
      localStorage.getItem(key),
      `demur-brought-${state.workspace}-${key.slice(OLD_LIST.length)}`,
    ];
    const cases = JSON.parse(text);
    const mark = `${text.length}:${cases.map((item) => item.label).join()}`;
    if (!cases.length || localStorage.getItem(doneKey) === mark) continue;
    const question = `This browser holds a worklist of ${count(cases.length)} cases from an earlier demur. Bring it into this workspace?`;
    const answer = state.has_folder ? await ask(question, { no: "No, leave it", yes: "Bring it over" }) : "yes";
    if (answer === "yes") showNotes([await api.post("browser-list", { model: key.slice(OLD_LIST.length), cases })]);
    if (answer) localStorage.setItem(doneKey, mark);
  }
}
