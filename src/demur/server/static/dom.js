// Small helpers for the page. Text only ever enters it as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, { style = {}, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

export function download(name, text, type) {
  const url = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}

// A probability never shows as 0% or 100%, since no model is that sure.
export function percent(share) {
  if (share < 0.0005) return "<0.1%";
  return share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}
