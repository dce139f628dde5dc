// The statistics, tables and lists of the page.

import {
  createBadge,
  createBar,
  createDetails,
  createElement,
  createLegendItem,
  createMutedText,
  createPlaceholder,
  createTable,
  getElement,
  getFunctionColor,
  replaceContent,
  setColor,
} from "./elements.js";
import { formatAge, formatBytes, formatCount, formatDuration, formatGroupId, formatInteger } from "./format.js";

// In sort order: the most abnormal state is first.
const STATE_COLORS = {
  disconnected: "red",
  starting: "blue",
  draining: "amber",
  releasing: "amber",
  running: "green",
  gone: "muted",
};
const STATE_ORDER = Object.keys(STATE_COLORS);
const MEMORY_WARNING_FRACTION = 0.9;

const countBusyWorkers = (group) => group.workers.filter((worker) => worker.tasks).length;
const getGroupTags = (group) => [...new Set(group.workers.flatMap((worker) => worker.tags))];
const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);
const createStateBadge = (state) => createBadge(STATE_COLORS[state], state);
const createTagList = (tags) => createElement("span", "", ...tags.map((tag) => createElement("span", "tag", tag)));

function createMeter(color, value, total, formatValue) {
  const label = `${formatValue(value)} / ${formatValue(total)}`;
  return createElement("div", "meter", createBar(total, [color, value]), label);
}

function createStatistic(name, value, caption, color) {
  const children = [createMutedText(name), createElement("strong", "", value), createMutedText(caption)];
  const element = createElement("div", "statistic", ...children);
  return color ? setColor(color, element) : element;
}

/** Fills the panel `panelId` with `createTable(columns, items, getCells)`, or with `placeholder` if it is empty. */
function renderTable(panelId, columns, items, getCells, placeholder) {
  const content = items.length ? createTable(columns, items, getCells) : createPlaceholder(placeholder);
  replaceContent(getElement(panelId), content);
}

/** Fills the panel `panelId` with `entries`, or with `placeholder` if there are none. */
function renderList(panelId, entries, placeholder) {
  replaceContent(getElement(panelId), ...(entries.length ? entries : [createPlaceholder(placeholder)]));
}

export function renderStatistics(status, tasksPerSecond) {
  const { tasks, groups } = status;
  const startingCount = sumBy(groups, (group) => group.expected_workers);
  const unservableCount = sumBy(status.queues, (queue) => (queue.workers ? 0 : queue.queued));
  const startingText = startingCount ? `, ${formatInteger(startingCount)} starting` : "";
  const workerCaption = `${formatInteger(sumBy(groups, countBusyWorkers))} busy${startingText}`;
  const queueCaption = unservableCount
    ? `${formatInteger(unservableCount)} with no worker`
    : `${formatInteger(tasks.blocked)} blocked on inputs`;
  const cancelledCaption = `${formatInteger(tasks.cancelled)} cancelled`;
  replaceContent(
    getElement("statistics"),
    createStatistic("Workers", formatInteger(status.workers), workerCaption),
    createStatistic("Queued", formatInteger(tasks.queued), queueCaption, unservableCount && "amber"),
    createStatistic("Running", formatInteger(tasks.running), formatCount(status.clients, "client")),
    createStatistic("Done", formatInteger(tasks.done), `${formatInteger(tasksPerSecond)} per second`),
    createStatistic("Failed", formatInteger(tasks.failed), cancelledCaption, tasks.failed && "red"),
    createStatistic("Store", formatBytes(status.stored_bytes), formatCount(status.objects, "object")),
  );
}

export function renderFunctions({ functions }) {
  for (const { name } of functions) getFunctionColor(name); // assigned in submission order, so all pages agree
  const isFinished = ({ waiting, running }) => !(waiting || running);
  const columns = {
    Function: "",
    Progress: "wide",
    Done: "number",
    Running: "number",
    Failed: "number",
    Mean: "number",
  };
  const getCells = ({ name, waiting, running, done, failed, cancelled, mean_seconds: meanSeconds }) => {
    const [total, color] = [waiting + running + done + failed + cancelled, getFunctionColor(name)];
    return [
      createLegendItem(color, name),
      createBar(total, [color, done], ["red", failed], ["grey", cancelled]),
      createElement("span", "", formatInteger(done), createMutedText(` / ${formatInteger(total)}`)),
      formatInteger(running),
      createElement("span", failed ? "error" : "muted", formatInteger(failed)),
      meanSeconds === null ? "" : formatDuration(meanSeconds),
    ];
  };
  const sortedFunctions = functions.toReversed().sort((a, b) => isFinished(a) - isFinished(b));
  renderTable("functions", columns, sortedFunctions, getCells, "No task has been submitted.");
}

export function renderQueues({ queues }) {
  const columns = { Tags: "", Tasks: "number", Workers: "number", Reason: "wrapped" };
  const getCells = (queue) => [
    queue.tags.length ? createTagList(queue.tags) : createMutedText("no tags"),
    formatInteger(queue.queued),
    queue.workers ? formatInteger(queue.workers) : createBadge("amber", "none"),
    queue.reason,
  ];
  renderTable("queues", columns, queues, getCells, "No queued tasks.");
}

/** Returns whether the id, host or a tag of `group` contains the lower-case string `filter`. */
export function matchesFilter(group, filter) {
  return !filter || [group.id, group.host, ...getGroupTags(group)].some((text) => text.toLowerCase().includes(filter));
}

export function renderGroups(groups) {
  const columns = { Group: "", State: "", Host: "", Busy: "", Memory: "", Tags: "wide" };
  const getCells = (group) => {
    const { memory_bytes: usedBytes, memory_limit_bytes: limitBytes } = group;
    const memoryColor = usedBytes > MEMORY_WARNING_FRACTION * limitBytes ? "red" : "grey";
    return [
      formatGroupId(group.id),
      createStateBadge(group.state),
      group.host,
      group.workers.length
        ? createMeter("blue", countBusyWorkers(group), group.workers.length, String)
        : createMutedText(group.expected_workers ? `${group.expected_workers} expected` : ""),
      limitBytes ? createMeter(memoryColor, usedBytes, limitBytes, formatBytes) : "",
      group.reason ? createMutedText(group.reason) : createTagList(getGroupTags(group)),
    ];
  };
  const sortedGroups = groups.toSorted((a, b) => STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state));
  renderTable("groups", columns, sortedGroups, getCells, "No worker groups.");
  const legendItems = [...Map.groupBy(sortedGroups, (group) => group.state)].map(([state, members]) =>
    createLegendItem(STATE_COLORS[state], `${formatInteger(members.length)} ${state}`),
  );
  replaceContent(getElement("group-counts"), ...legendItems);
}

export function renderEvents({ events, now }) {
  const columns = { Group: "", "New state": "", Time: "number" };
  const getCells = (event) => [
    formatGroupId(event.group),
    createStateBadge(event.state),
    createMutedText(formatAge(now - event.at)),
  ];
  renderTable("events", columns, events.toReversed(), getCells, "No group events.");
}

export function renderFailures({ failures }) {
  const entries = failures.map((failure) => {
    const summary = [
      createBadge("red", formatInteger(failure.count)),
      createElement("b", "", failure.function),
      createElement("span", "excerpt", failure.message),
      createMutedText(formatAge(failure.seconds_ago)),
    ];
    const lastFrame = failure.traceback.split('  File "').at(-1);
    const key = JSON.stringify([failure.function, failure.kind, failure.message.split(":")[0], lastFrame]);
    return createDetails(key, summary, failure.traceback + failure.message);
  });
  renderList("failures", entries, "No task has failed.");
}

export function renderButlerCalls({ butlers, butler_calls: calls, responsiveness }) {
  const entries = calls.toReversed().map((call) => {
    const summary = [
      createBadge(call.ok ? "green" : "red", call.ok ? "ok" : "failed"),
      createElement("b", "", call.path),
      createElement("span", "excerpt", call.ok ? call.body : call.answer),
      createMutedText(`${formatDuration(call.seconds)}, at ${new Date(call.made_at * 1000).toLocaleTimeString()}`),
    ];
    return createDetails(`${call.made_at}`, summary, `POST ${call.butler}${call.path}\n${call.body}`, call.answer);
  });
  renderList("calls", entries, butlers.length ? "No calls yet." : "This cluster has no Butler.");
  const legendItems = butlers.map((butler) => createLegendItem(butler.problem ? "red" : "green", butler.url));
  replaceContent(getElement("butlers"), ...legendItems, butlers.length ? `responsiveness ${responsiveness}` : "");
}
