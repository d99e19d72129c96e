// Calls to the server. Paths are relative to the page.

import { askForKey, authorization, watchHealth } from "./connection.js";

const LOST = "The connection to the server was lost.";

/** `field` is the request field at fault, if there is one. */
export class RequestError extends Error {
  constructor(message, field) {
    super(message);
    this.field = field?.split(".")[0];
  }
}

async function call(path, options = {}) {
  for (;;) {
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...authorization() } });
    if (response.ok) return response;
    if (response.status !== 401) {
      // A proxy's error page is not JSON.
      const { error } = await response.json().catch(() => ({}));
      throw new RequestError(error?.message ?? `The server answered with status ${response.status}.`, error?.param);
    }
    await askForKey();
  }
}

export const getJson = async (path) => (await call(path)).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

/** An answer is plain data, so that it can be stored. Its `status` is running, done, stopped or failed. */
export const newAnswer = () => ({ status: "running", text: "", reasoning: "" });

/** Streams a request into `answer`, and awaits `onChunk` for each chunk. Returns the error, if it fails. */
export async function generate(request, answer, signal, onChunk) {
  try {
    const body = JSON.stringify({ ...request, stream: true });
    const headers = { "Content-Type": "application/json" };
    for await (const chunk of events(await call("generate/", { method: "POST", headers, body, signal }))) {
      if (chunk.error) throw new RequestError(chunk.error.message, chunk.error.param);
      const { response, reasoning, logprobs, token_ids, prompt_logprobs, prompt_token_ids, ...summary } = chunk;
      answer.text += response;
      answer.reasoning += reasoning ?? "";
      if (summary.finish_reason) answer.summary = summary;
      await onChunk(chunk);
    }
    if (!answer.summary) throw new RequestError(LOST);
    answer.status = "done";
    return undefined;
  } catch (caught) {
    answer.status = signal.aborted ? "stopped" : "failed";
    if (signal.aborted) return undefined;
    const error = caught instanceof RequestError ? caught : new RequestError(LOST);
    if (!error.field) watchHealth();
    answer.error = error.message;
    return error;
  }
}

/** Answers that are shown side by side share a seed, so that chance isn't what tells them apart. */
export function withSeed(request, defaultSeed) {
  const seed = request.seed ?? defaultSeed ?? -1;
  return { ...request, seed: seed < 0 ? Math.floor(Math.random() * 2 ** 31) : seed };
}
