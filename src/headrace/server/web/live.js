// The live view of the engine, polled from /ui/state.

import { call } from "./api.js";
import { offerImages } from "./attachments.js";
import { byId, element } from "./dom.js";
import { chosenModel, listModels, offerThinking } from "./settings.js";

const POLL_MILLISECONDS = 500;
const MAP_HEIGHT = 240;
const TIERS = ["Disk", "RAM", "GPU"]; // in the order of the server's digits
const USES = { dense: "Dense weights", slots: "Experts", kv: "KV cache", state: "State",
  workspace: "Workspace", runtime: "Runtime" };

const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function size(bytes) {
  return bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

// A part has a `kind` (its colour), a `label` and an `amount`.
function legendItems(parts, format) {
  return parts.map(({ kind, label, amount }) =>
    element("li", {}, element("i", { className: kind }), `${label} `, element("b", {}, format(amount))));
}

function stackedBar(parts, whole, format) {
  const bar = element("div", { className: "bar" });
  for (const { kind, amount } of parts) {
    const segment = bar.appendChild(element("i", { className: kind }));
    segment.style.width = `${(100 * amount) / (whole || 1)}%`;
  }
  return [bar, element("ul", { className: "legend" }, ...legendItems(parts, format))];
}

function byTier(amounts, hasGpu) {
  const parts = TIERS.map((label, tier) => ({ kind: label.toLowerCase(), label, amount: amounts[tier] }));
  return parts.slice(0, hasGpu ? 3 : 2).reverse();
}

// Returns how many experts each tier holds.
function drawMap(layers) {
  const canvas = byId("map");
  const columns = Math.max(...layers.map((layer) => layer.length));
  const cellWidth = Math.max(1, Math.round((canvas.clientWidth * devicePixelRatio) / columns));
  const cellHeight = Math.ceil(Math.min(16, MAP_HEIGHT / layers.length) * devicePixelRatio);
  Object.assign(canvas, { width: columns * cellWidth, height: layers.length * cellHeight });
  const style = getComputedStyle(canvas);
  const colours = TIERS.map((tier) => style.getPropertyValue(`--${tier.toLowerCase()}`));
  const context = canvas.getContext("2d");
  const [width, height] = [cellWidth, cellHeight].map((side) => (side > 4 ? side - 1 : side));
  const counts = [0, 0, 0];
  layers.forEach((layer, row) => {
    for (let column = 0; column < layer.length; column++) {
      counts[layer[column]]++;
      context.fillStyle = colours[layer[column]];
      context.fillRect(column * cellWidth, row * cellHeight, width, height);
    }
  });
  byId("map-size").textContent = `${layers.length} layers down, ${columns} experts across`;
  canvas.ariaLabel = TIERS.map((tier, index) => `${tier}: ${counts[index]} experts`).join(", ");
  return counts;
}

function showExperts({ experts, counters, plan }) {
  byId("experts").hidden = !experts.length;
  if (!experts.length) return;
  const counts = drawMap(experts);
  const hasGpu = Boolean(plan?.vram) || counts[2] > 0;
  byId("residency").replaceChildren(...legendItems(byTier(counts, hasGpu), (n) => n.toLocaleString()));
  const uses = [counters.disk_reads, counters.ram_hits, counters.gpu_hits];
  const share = (amount) => percent(amount, sum(uses));
  byId("hits").replaceChildren(...stackedBar(byTier(uses, hasGpu), sum(uses), share));
  const copied = hasGpu ? `, ${size(counters.link_bytes)} to the GPU` : "";
  byId("traffic").textContent = `${size(counters.disk_bytes)} read${copied}`;
}

function showPlan(plan) {
  const memories = [["GPU memory", plan?.vram], ["RAM", plan?.ram]].filter(([, account]) => account);
  byId("plan").replaceChildren(...memories.flatMap(([name, account]) => {
    const parts = Object.entries(USES).map(([kind, label]) => ({ kind, label, amount: account[kind] }));
    const totals = element("small", {}, `${size(account.planned)} of ${size(account.budget)}`);
    const used = parts.filter(({ amount }) => amount >= 2 ** 19);
    return [element("h2", {}, `${name} plan `, totals), ...stackedBar(used, account.budget, size)];
  }));
}

function showResident({ resident_bytes: now, peak_resident_bytes: peak, plan }) {
  const budget = plan?.ram.budget ?? peak;
  const parts = [
    { kind: "ram", label: "Now", amount: now },
    { kind: "disk", label: "Given back since the peak", amount: Math.max(0, peak - now) },
  ].filter(({ amount }) => amount >= 2 ** 19);
  const heading = element("h2", {}, "RAM in use ", element("small", {}, `${size(now)} of ${size(budget)}`));
  byId("resident").replaceChildren(heading, ...stackedBar(parts, budget, size));
}

function showSpeed(id, tokensPerSecond, running) {
  // An idle engine keeps its last speed, dimmed.
  if (tokensPerSecond > 0) byId(id).textContent = tokensPerSecond.toFixed(tokensPerSecond < 100 ? 1 : 0);
  byId(id).classList.toggle("stale", !running);
}

function showState(text, kind) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className: kind });
}

function showEngine(state) {
  const { pages, totals } = state;
  showState(state.problem ?? (state.running ? "Working" : "Ready"), state.problem ? "failed" : "well");
  showSpeed("decode", state.decode_tok_s, state.running);
  showSpeed("prefill", state.prefill_tok_s, state.running);
  byId("requests").textContent = `${state.running} + ${state.waiting}`;
  byId("cached").textContent = percent(totals.cached_tokens, totals.prompt_tokens);
  byId("context").textContent = `${state.context.toLocaleString()} tokens`;
  const held = [
    { kind: "kv", label: "In use", amount: pages.active },
    { kind: "runtime", label: "Kept for later prompts", amount: pages.cached },
  ];
  byId("pages").replaceChildren(...stackedBar(held, pages.total, (n) => percent(n, pages.total)));
  showExperts(state);
  showResident(state);
  showPlan(state.plan);
}

// `engine` is null while the model is not loaded.
function show({ models, sees, thinks, thinking, engine, loading }) {
  listModels(models);
  offerThinking(thinks, thinking ?? true);
  offerImages(sees);
  byId("live").hidden = !engine;
  byId("unloaded").hidden = Boolean(engine);
  if (engine) showEngine(engine);
  else showState(loading ? "Loading" : "Not loaded", "well");
}

async function poll() {
  try {
    const query = new URLSearchParams({ model: chosenModel() ?? "" });
    if (!document.hidden) show(await (await call(`ui/state?${query}`)).json());
  } catch {
    showState(byId("key-form").hidden ? "Not connected" : "Needs the API key", "failed");
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

byId("model").addEventListener("change", () => (byId("decode").textContent = byId("prefill").textContent = "–"));
poll();
