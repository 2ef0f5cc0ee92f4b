// Calls to the server.

export const EDGES = ["xmin", "ymin", "xmax", "ymax"];
const BUSY_TRIES = 30;

async function call(path, body) {
  const token = sessionStorage.getItem("demur-token");
  const options = { method: body ? "POST" : "GET", body, headers: token ? { Authorization: `Bearer ${token}` } : {} };
  for (let tries = 1; ; tries++) {
    const response = await fetch(path, options).catch(() => {
      throw new Error("The server did not answer. Is it still running, and is the file under 128 MB?");
    });
    if (response.ok) return response.json();
    if (response.status !== 503 || tries === BUSY_TRIES) {
      const { detail } = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
      throw Object.assign(new Error(detail), { status: response.status });
    }
    await new Promise((resume) => setTimeout(resume, 1000 * response.headers.get("Retry-After")));
  }
}

function form(entries) {
  const data = new FormData();
  for (const [name, value] of entries) data.append(name, value ?? "");
  return data;
}

export const model = () => call("v1/model");
export const preview = (file, frame) => call("page/preview", form([["image", file], ["frame", frame]]));
export const manifest = (file) => call("page/manifest", form([["manifest", file]]));

// Each view is { file, box, frame }. Several are one lesion.
export function predict(views, explain, cropped = false) {
  const fields = views.flatMap(({ file, box, frame }) => [
    ["image", file],
    ["frame", frame],
    ...EDGES.map((edge, at) => [edge, box?.[at]]),
  ]);
  return call("v1/predict", form([...fields, ["explain", explain], ["cropped", cropped]]));
}
