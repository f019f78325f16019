// The server's routes. Their paths are relative, so the page also works under a proxy's prefix.

const INTERVAL_MS = 200; // each arrival, and its drawing, takes a core from the model

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `its status is ${status}`);
    this.status = status;
    this.code = error?.code;
  }
}

async function ask(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error);
}

export async function modelNames(key) {
  const { data } = await (await ask("v1/models", key)).json();
  return data.filter((model) => model.task === "completion").map((model) => model.id);
}

// Gives the tokens to `onTokens`, several at a time. Resolves to the answer's timings, and the reason for its end.
export async function streamAnswer(request, key, signal, onTokens) {
  const options = { include_usage: true, interval_ms: INTERVAL_MS };
  const body = JSON.stringify({ ...request, stream: true, stream_options: options, token_sources: true });
  const response = await ask("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  let reason = null;
  for (let part; !(part = await reader.read()).done;) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    const chunks = events
      .filter((event) => event.startsWith("data: {"))
      .map((event) => JSON.parse(event.slice("data: ".length)));
    const choices = chunks.flatMap((chunk) => chunk.choices ?? []);
    onTokens(
      choices.map(({ delta, token_sources: sources }) => ({
        text: delta.content ?? "",
        thought: delta.reasoning_content ?? "",
        source: sources?.[0],
      })),
    );
    reason = choices.at(-1)?.finish_reason ?? reason;
    const last = chunks.at(-1);
    if (last?.error) throw new Refusal(500, last.error);
    if (last?.usage) return { timings: last.timings, reason };
  }
  throw new Error("the stream has ended early");
}
