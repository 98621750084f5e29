// Calls to the server, and the API key that they carry.

import { byId } from "./dom.js";

const UNREACHABLE = "The server cannot be reached. Is it running?";
const CUT_OFF = "The connection closed before the reply ended.";

// A header holds bytes, and `fetch` refuses characters that are not one.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// Browsers word a network failure in their own ways, none of which says what to do.
const explaining = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

function askForKey(refused) {
  byId("key-form").hidden = false;
  if (!refused) return;
  sessionStorage.removeItem("key");
  const hint = /[^ -~]/.test(refused) ? " It holds a character such as a curly quote." : "";
  byId("key-problem").textContent = `The server refused that key.${hint} Try again.`;
}

export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${asBytes(key)}`;
  const response = await fetch(path, { ...options, headers }).catch(explaining(UNREACHABLE));
  if (key === sessionStorage.getItem("key")) {
    if (response.status === 401) askForKey(key);
    else byId("key-form").hidden = true;
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

// Yields a chat completion's chunks. The last one holds the usage.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(explaining(CUT_OFF));
    if (done) throw new Error(CUT_OFF);
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
      if (chunk.usage) return;
    }
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = byId("key-problem").textContent = "";
});
