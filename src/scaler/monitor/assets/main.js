// Polls the scheduler for updates, accumulates the history, and renders the page.

import { appendSample, drawCharts } from "./charts.js";
import { getElement, setColor } from "./elements.js";
import * as panels from "./panels.js";
import { decodeRunningTask, decodeSpan, drawTimeline } from "./timeline.js";

const RETENTION_SECONDS = 600; // the longest time range
const MAX_SPANS = 100_000;
const RETRY_SECONDS = 2;
const REQUEST_TIMEOUT_SECONDS = 15;
const UNAUTHORIZED_MESSAGE = "This page needs the complete URL that the scheduler logged, including the part after #.";

let history = { startedAt: null, samples: [], spans: [], latestUpdate: null };
let isPaused = false;

async function fetchUpdate() {
  const query = { since: history.samples.at(-1)?.at ?? 0, period: history.latestUpdate?.period ?? 0 };
  const response = await fetch(`update?${new URLSearchParams(query)}`, {
    headers: { Authorization: `Bearer ${location.hash.slice(1)}` },
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_SECONDS * 1000),
  });
  if (!response.ok) return { error: response.status === 401 ? UNAUTHORIZED_MESSAGE : await response.text() };
  return {
    update: await response.json(),
    startedAt: response.headers.get("Scaler-Started-At"),
    pollSeconds: Number(response.headers.get("Scaler-Poll-Seconds")),
  };
}

/** Merges `update` into the history. It resends the spans of the last open period, which replace the stored ones. */
function mergeUpdate(update) {
  const cutoff = update.now - RETENTION_SECONDS;
  const firstResentPeriod = history.latestUpdate?.period ?? 0;
  const finalSpans = history.spans.filter((span) => span.period < firstResentPeriod && span.end >= cutoff);
  history.spans = finalSpans.concat(update.spans.map(decodeSpan)).slice(-MAX_SPANS);
  history.samples = history.samples.filter((sample) => sample.at >= cutoff);
  for (const sample of update.samples) appendSample(history.samples, sample);
  history.latestUpdate = update;
}

function renderPage() {
  if (!history.latestUpdate) return;
  const { status, now, running } = history.latestUpdate;
  const timeRange = { now, seconds: Number(getElement("time-range").value) };
  const filter = getElement("filter").value.trim().toLowerCase();
  const groups = status.groups.filter((group) => panels.matchesFilter(group, filter));
  document.querySelector("main").hidden = false;
  panels.renderStatistics(status, history.samples.at(-1)?.done_per_second ?? 0);
  panels.renderFunctions(status);
  panels.renderQueues(status);
  panels.renderGroups(groups);
  panels.renderEvents(history.latestUpdate);
  panels.renderFailures(status);
  panels.renderButlerCalls(status);
  const spans = history.spans.concat(running.map((task) => decodeRunningTask(task, now)));
  drawTimeline(spans, groups, (groupId) => groupId.toLowerCase().includes(filter), timeRange);
  drawCharts(history.samples, timeRange);
}

/** Shows `state` in a badge of `color`. A non-empty `message` appears in a banner and dims the panels. */
function renderConnectionState(color, state, message = "") {
  setColor(color, getElement("connection")).textContent = state;
  const banner = getElement("notice");
  if (banner.textContent !== message) Object.assign(banner, { textContent: message, hidden: !message });
  document.querySelector("main").classList.toggle("stale", Boolean(message));
}

/** Fetches and renders one update. Returns the delay in seconds before the next poll. */
async function pollScheduler() {
  const { update, startedAt, pollSeconds, error } = await fetchUpdate().catch(() => ({}));
  if (isPaused) return 1;
  if (!update) {
    renderConnectionState("red", error ? "refused" : "offline", error ?? "The scheduler is not responding. Retrying.");
    return RETRY_SECONDS;
  }
  if (history.latestUpdate && startedAt !== history.startedAt) {
    history = { startedAt, samples: [], spans: [], latestUpdate: null }; // a restart resets the scheduler's counters
    return 0;
  }
  history.startedAt = startedAt;
  mergeUpdate(update);
  renderConnectionState("green", "live");
  renderPage();
  return pollSeconds;
}

getElement("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  getElement("pause").textContent = isPaused ? "Resume" : "Pause";
  renderConnectionState("amber", isPaused ? "paused" : "resuming");
});
getElement("time-range").addEventListener("change", renderPage);
getElement("filter").addEventListener("input", renderPage);
addEventListener("resize", renderPage);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", renderPage);

for (;;) {
  const delaySeconds = isPaused || document.hidden ? 0.25 : await pollScheduler();
  await new Promise((resolve) => setTimeout(resolve, delaySeconds * 1000));
}
