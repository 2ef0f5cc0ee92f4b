// The worklist's cases: made from dropped files, kept across reloads, and written out as a manifest.

import * as api from "./api.js";

const TABLES = /\.(csv|tsv|txt|xlsx)$/i;
const CLUTTER = /^(\.|thumbs\.db$|desktop\.ini$)/i;
const FORMULA = /^(?=['\s]*[=+\-@]|'*[\t\r])|[;\t][ "]*(?='*(?:[=+@]|-(?![\d.]+(?:[;\t]|\s*$))))/g;
const baseName = (path) => path.split("/").pop().normalize("NFC").toLowerCase();

// Scanners reuse names such as IM0001, so a saved label is tied to the file's content too.
async function fingerprint(file) {
  let hash = 0x811c9dc5;
  const bytes = new Uint8Array(await file.arrayBuffer());
  for (let at = 0; at < bytes.length; at++) hash = Math.imul(hash ^ bytes[at], 0x01000193);
  return `${file.size}-${hash >>> 0}`;
}

export class Cases {
  constructor(model) {
    this.store = `demur-worklist-${model.id}`;
    this.all = JSON.parse(localStorage.getItem(this.store) ?? "[]");
    this.files = new Map();
  }

  save() {
    localStorage.setItem(this.store, JSON.stringify(this.all));
  }

  clear() {
    this.all = [];
    this.files.clear();
    localStorage.removeItem(this.store);
  }

  // A case's views with their files, or null until each has been dropped in this visit.
  views(item) {
    const views = item.views.map((view) => ({ ...view, file: this.files.get(baseName(view.image)) }));
    return views.every((view) => view.file) ? views : null;
  }

  async #addManifest(file) {
    const listed = await api.manifest(file);
    const paths = new Map();
    for (const { image } of listed.flatMap((item) => item.views)) {
      if ((paths.get(baseName(image)) ?? image) !== image) {
        throw new Error(`${file.name} names ${image} and ${paths.get(baseName(image))}, which a browser can't tell apart. Use demur predict.`);
      }
      paths.set(baseName(image), image);
    }
    const earlier = this.all.filter((item) => item.views.some((view) => paths.has(baseName(view.image))));
    const place = (item) => JSON.stringify(item.views.map((view) => [baseName(view.image), view.box, view.frame]));
    const same = new Map(earlier.map((item) => [place(item), item]));
    const cases = listed.map((item) => {
      const before = same.get(place(item));
      same.delete(place(item));
      if (!before) return item;
      item.views.forEach((view, at) => (view.print = before.views[at].print));
      return Object.assign(before, item, { label: before.label || item.label });
    });
    // The manifest's boxes take the place of whole images, but nothing that has a label is thrown away.
    this.all = [...this.all.filter((item) => !earlier.includes(item) || (item.label && !cases.includes(item))), ...cases];
  }

  async #addImage(file) {
    const print = await fingerprint(file);
    const name = baseName(file.name);
    const views = this.all.flatMap((item) => item.views).filter((view) => baseName(view.image) === name);
    if (views.some((view) => view.print && view.print !== print)) {
      throw new Error(`${file.name} was not added: the worklist has a different file of that name.`);
    }
    this.files.set(name, file);
    for (const view of views) view.print = print;
    if (!views.length) {
      this.all.push({ id: file.name, label: "", patient: "", views: [{ image: file.name, box: null, frame: null, print }] });
    }
  }

  // Returns what went wrong. A bad manifest stops everything, since the images would lose their boxes.
  async add(dropped) {
    const files = dropped.filter((file) => !CLUTTER.test(file.name));
    const faults = [];
    try {
      for (const file of files.filter((file) => TABLES.test(file.name))) await this.#addManifest(file);
    } catch (error) {
      return [error.message];
    }
    for (const file of files.filter((file) => !TABLES.test(file.name))) {
      await this.#addImage(file).catch((error) => faults.push(error.message));
    }
    return faults;
  }

  get exportable() {
    return this.all.filter((item) => item.label && !item.error);
  }

  manifest() {
    // The apostrophe stops a spreadsheet from running text as a formula. demur removes it when reading.
    const text = (value) => (typeof value === "string" ? value.replace(FORMULA, "$&'") : String(value ?? ""));
    const line = (cells) => cells.map((cell) => `"${text(cell).replaceAll('"', '""')}"`).join(",");
    const rows = this.exportable.flatMap(({ id, label, patient, views }) =>
      views.map(({ image, frame, box }) => [image, id, label, patient, views.length > 1 ? id : "", frame, ...(box ?? ["", "", "", ""])]),
    );
    return `\ufeff${[["image", "id", "label", "patient", "lesion", "frame", ...api.EDGES], ...rows].map(line).join("\r\n")}\r\n`;
  }
}
