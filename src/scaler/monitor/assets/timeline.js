// The timeline of tasks, with one row per worker. The row height shrinks as the worker count grows.

import { attachTooltip, createPlot } from "./canvas.js";
import { createLegendItem, createMutedText, getElement, getFunctionColor, replaceContent } from "./elements.js";
import { formatCount, formatDuration, formatGroupId, formatInteger } from "./format.js";

const MAX_HEIGHT = 500;
const MAX_ROW_HEIGHT = 18;
const LABEL_HEIGHT = 14;
const LABEL_WIDTH = 150;
const MAX_LEGEND_ITEMS = 8;
const HOVER_TOLERANCE_PIXELS = 2;

let groupOrder = new Set(); // visible group ids by first appearance, so rows keep their position across updates

export function decodeSpan([period, group, worker, name, start, end, busySeconds, taskCount, failedCount]) {
  return { period, group, worker, name, start, end, busySeconds, taskCount, failedCount };
}

/** Returns a span for a running task, from `start` to `now`. */
export function decodeRunningTask([group, worker, name, start], now) {
  return { group, worker, name, start, end: now, busySeconds: now - start, taskCount: 0, failedCount: 0 };
}

/** Draws the part of `allSpans` in `timeRange`, for `groups` and for removed groups whose id passes `isVisible`. */
export function drawTimeline(allSpans, groups, isVisible, timeRange) {
  const rowCounts = new Map(groups.map((group) => [group.id, group.workers.length]));
  const spans = allSpans.filter(
    (span) => span.end >= timeRange.now - timeRange.seconds && (rowCounts.has(span.group) || isVisible(span.group)),
  );
  for (const { group, worker } of spans) rowCounts.set(group, Math.max(rowCounts.get(group) ?? 0, worker + 1));
  const firstRows = new Map();
  let rowCount = 0;
  groupOrder = new Set([...groupOrder, ...rowCounts.keys()].filter((groupId) => rowCounts.get(groupId)));
  for (const groupId of groupOrder) {
    firstRows.set(groupId, rowCount);
    rowCount += rowCounts.get(groupId);
  }

  const canvas = getElement("timeline");
  const rowHeight = Math.min(MAX_ROW_HEIGHT, MAX_HEIGHT / (rowCount || 1));
  canvas.style.height = `${Math.max(rowCount, 2) * rowHeight + 22}px`;
  const plot = createPlot(canvas, timeRange, Math.min(LABEL_WIDTH, canvas.clientWidth / 4), 0);
  const getTop = (span) => (firstRows.get(span.group) + span.worker) * rowHeight;
  drawGroupLabels(plot, firstRows, rowCounts, rowHeight);
  for (const span of spans) drawSpan(plot, span, getTop(span), rowHeight);
  for (const span of spans) if (span.failedCount) drawFailureMarker(plot, span, getTop(span), rowHeight);

  const workerCount = groups.reduce((total, group) => total + group.workers.length, 0);
  renderLegend(spans, workerCount, rowCount - workerCount);
  attachTooltip(canvas, (x, y) => {
    const [start, end] = [plot.xToTime(x - HOVER_TOLERANCE_PIXELS), plot.xToTime(x + HOVER_TOLERANCE_PIXELS)];
    const isOnRow = (span) => Math.abs(getTop(span) + rowHeight / 2 - y) <= Math.max(rowHeight / 2, 1);
    const hits = spans.filter((span) => span.start <= end && span.end >= start && isOnRow(span));
    return hits.length && x >= plot.left ? formatSpan(hits.find((span) => span.failedCount) ?? hits.at(-1)) : null;
  });
}

function renderLegend(spans, workerCount, removedCount) {
  const names = [...new Set(spans.map((span) => span.name))].sort().slice(0, MAX_LEGEND_ITEMS);
  const removedText = removedCount > 0 ? `, ${formatInteger(removedCount)} removed` : "";
  replaceContent(
    getElement("timeline-legend"),
    createMutedText(formatCount(workerCount, "worker") + removedText),
    ...names.map((name) => createLegendItem(getFunctionColor(name), name)),
    createLegendItem("red", "failed"),
  );
}

/** Draws the background of `plot`, and a label at each of `firstRows` that does not overlap the previous label. */
function drawGroupLabels(plot, firstRows, rowCounts, rowHeight) {
  let nextLabelTop = 0;
  plot.drawRectangle("inset", plot.left, 0, plot.right - plot.left, plot.bottom);
  for (const [groupId, firstRow] of firstRows) {
    const [top, height] = [firstRow * rowHeight, rowCounts.get(groupId) * rowHeight];
    if (top < nextLabelTop || top + LABEL_HEIGHT > plot.bottom) continue;
    nextLabelTop = top + (height < LABEL_HEIGHT ? 2 * LABEL_HEIGHT : LABEL_HEIGHT);
    plot.drawRectangle("line", 0, Math.round(top), plot.left, 1);
    const label = truncateMiddle(plot.context, formatGroupId(groupId), plot.left - 12);
    plot.drawLabel(label, 0, top + LABEL_HEIGHT / 2 + 2, "left");
  }
}

/** Replaces the middle of `text` with an ellipsis until it fits `maxWidth` in the font of `context`. */
function truncateMiddle(context, text, maxWidth) {
  let truncated = text;
  for (let length = 20; length > 0 && context.measureText(truncated).width > maxWidth; length--) {
    if (text.length > 2 * length) truncated = `${text.slice(0, length)}…${text.slice(-length)}`;
  }
  return truncated;
}

/** Draws `span` in the row at `top`. Its opacity is lower if the worker was partly idle or the task is running. */
function drawSpan(plot, span, top, rowHeight) {
  const left = Math.max(plot.left, plot.timeToX(span.start));
  const fullWidth = plot.timeToX(span.end) - left;
  const utilization = Math.min(1, span.busySeconds / (span.end - span.start || 1));
  const gap = rowHeight > 4 ? 1 : 0;
  const width = Math.max(1, fullWidth > 4 ? fullWidth - gap : fullWidth);
  plot.context.globalAlpha = span.taskCount ? 0.4 + 0.6 * utilization : 0.45;
  plot.drawRectangle(getFunctionColor(span.name), left, top + gap, width, rowHeight - gap);
  plot.context.globalAlpha = 1;
}

function drawFailureMarker(plot, span, top, rowHeight) {
  plot.drawRectangle("red", Math.max(plot.left, plot.timeToX(span.end) - 3), top, 3, Math.max(3, rowHeight));
}

function formatSpan({ name, group, worker, busySeconds, taskCount, failedCount }) {
  const duration = formatDuration(busySeconds);
  const summary = taskCount ? `${formatCount(taskCount, "task")} in ${duration}` : `running for ${duration}`;
  return `${name}\n${summary}${failedCount ? `, ${failedCount} failed` : ""}\nworker ${worker} of ${group}`;
}
