// Files that arrive by drop, paste or picker, each as { file, path }.

import { report } from "./dom.js";

const named = (files) => [...files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));

async function within(entry) {
  if (entry.isFile)
    return [{ file: await new Promise((done, fail) => entry.file(done, fail)), path: entry.fullPath.slice(1) }];
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const some = await new Promise((done, fail) => reader.readEntries(done, fail));
    if (!some.length) return found;
    found.push(...(await Promise.all(some.map(within))).flat());
  }
}

async function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  return entries.length ? (await Promise.all(entries.map(within))).flat() : named(transfer.files);
}

export function takeFiles(receiver) {
  const receive = (files) => files.length && receiver(files);
  for (const picker of document.querySelectorAll("input.picker")) {
    picker.onchange = () => {
      receive(named(picker.files));
      picker.value = "";
    };
  }
  document.onpaste = (event) => receive(named(event.clipboardData.files));
  // Without dragenter, a drop is refused if it comes just as the pointer reaches another element.
  document.ondragenter =
    document.ondragover =
    document.ondragleave =
    document.ondrop =
      (event) => {
        event.preventDefault();
        document.body.classList.toggle("dragging", ["dragenter", "dragover"].includes(event.type));
        if (event.type === "drop") dropped(event.dataTransfer).then(receive).catch(report);
      };
}

export function asTable({ file, path }) {
  return new Promise((done, fail) => {
    const reader = new FileReader();
    reader.onload = () => done({ name: path, content: reader.result.split("base64,")[1] ?? "" });
    reader.onerror = () => fail(new Error(`${path} could not be read.`));
    reader.readAsDataURL(file);
  });
}
