// Calls to the server.

import { ask } from "./dom.js";

const EDGES = ["xmin", "ymin", "xmax", "ymax"];
const BUSY_TRIES = 30;
const NO_ANSWER = "The server did not answer, so nothing was saved. Is it still running?";

// Sent with every call. The stamp names the model and the workspace that this page was opened on.
export const caller = { name: "", stamp: "" };

function headers(body, reader) {
  const token = sessionStorage.getItem("demur-token");
  return {
    "Demur-Reader": encodeURIComponent(reader),
    "Demur-Stamp": caller.stamp,
    ...(token ? { Authorization: `Bearer ${token}` } : {}),
    ...(typeof body === "string" ? { "Content-Type": "application/json" } : {}),
  };
}

export function startAgain() {
  sessionStorage.setItem("demur-changed", "yes");
  location.reload();
  return new Promise(() => {});
}

async function call(path, body, reader = caller.name) {
  const request = { method: body ? "POST" : "GET", body, headers: headers(body, reader) };
  for (let tries = 1; ; tries++) {
    const response = await fetch(path, request).catch(() => {
      throw new Error(NO_ANSWER);
    });
    if (response.ok) return response.json();
    if (response.status === 412) return startAgain();
    if (response.status !== 503 || tries === BUSY_TRIES) {
      const { detail, ...question } = await response.json().catch(() => ({}));
      const message = typeof detail === "string" ? detail : `The server refused this (${response.status}).`;
      throw Object.assign(new Error(message), { status: response.status }, question);
    }
    await new Promise((resume) => setTimeout(resume, 1000 * response.headers.get("Retry-After")));
  }
}

function form(entries) {
  const data = new FormData();
  for (const [name, value] of entries) data.append(name, value ?? "");
  return data;
}

const given = (query) => (Array.isArray(query) ? query : Object.entries(query)).filter(([, value]) => value !== null);

export const get = (path, query = {}) => call(`page/${path}?${new URLSearchParams(given(query))}`);
export const post = (path, body = {}, reader) => call(`page/${path}`, JSON.stringify(body), reader);
export const upload = (path, fields, reader) => call(`page/${path}`, form(Object.entries(fields)), reader);
export const model = () => call("v1/model");

let changes = Promise.resolve();

// Changes go in the order in which they were made. `send(reader)` gets the name of the reader who made it.
export function inTurn(send) {
  const reader = caller.name;
  const sent = changes.then(() => send(reader));
  changes = sent.catch(() => {});
  return sent;
}

// For what must follow the labels that are still on their way, such as an export or the end of blindness.
export const postInTurn = (path, body) => inTurn((reader) => post(path, body, reader));

let statesAsked = 0;
let newest = { turn: 0 };

// Answers can overtake each other. One that comes late gives way, as it may be from before a change of reader.
export async function state() {
  const turn = ++statesAsked;
  const answer = await get("state");
  if (turn > newest.turn) newest = { turn, answer };
  return newest.answer;
}

// Puts each of the server's questions to the user, and sends the request again. Null if they cancel.
export async function postAsking(path, body = {}, answers = {}) {
  try {
    return await postInTurn(path, { ...body, answers });
  } catch (error) {
    if (!error.key) throw error;
    const answer = await ask(error.message, { "": "Cancel", ...(error.no && { no: error.no }), yes: error.yes });
    return answer ? postAsking(path, body, { ...answers, [error.key]: answer === "yes" }) : null;
  }
}

export function predict({ file, box, frame, cropped }, explain) {
  const edges = EDGES.map((edge, at) => [edge, box?.[at]]);
  return call(
    "page/answer",
    form([["image", file], ["frame", frame], ...edges, ["explain", explain], ["cropped", cropped]]),
  );
}
