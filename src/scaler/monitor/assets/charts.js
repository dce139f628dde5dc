// Time series charts of demand, throughput and memory.

import { attachTooltip, createPlot } from "./canvas.js";
import { createLegendItem, getElement, replaceContent } from "./elements.js";
import { formatAge, formatBytes, formatCompact } from "./format.js";

const TOP_MARGIN = 8;
const HEADROOM_FACTOR = 1.05;
const AXIS_WIDTH = 48;
const RATE_WINDOW_SAMPLES = 4; // results arrive in bursts, so rates are averaged over two seconds

const DEMAND_SERIES = [
  { name: "queued", color: "amber", field: "queued", usesRightAxis: true },
  { name: "starting", color: "grey", field: "total_workers", tooltipField: "starting_workers" },
  { name: "workers", color: "blue", field: "workers" },
  { name: "busy", color: "green", field: "busy_workers" },
];
const THROUGHPUT_SERIES = [
  { name: "failed", color: "red", field: "failed_per_second" },
  { name: "done", color: "green", field: "done_per_second" },
];
const MEMORY_SERIES = [
  { name: "scheduler", color: "grey", field: "memory_bytes" },
  { name: "store", color: "blue", field: "stored_bytes" },
];

/** Appends `sample` to `samples`, adding the derived rates and the total worker count. */
export function appendSample(samples, sample) {
  const baseline = samples.at(-Math.min(RATE_WINDOW_SAMPLES, samples.length)) ?? sample;
  const computeRate = (field) => (sample[field] - baseline[field]) / (sample.at - baseline.at || 1);
  samples.push({
    ...sample,
    total_workers: sample.workers + sample.starting_workers,
    done_per_second: computeRate("done"),
    failed_per_second: computeRate("failed"),
  });
}

export function drawCharts(allSamples, timeRange) {
  const samples = allSamples.filter((sample) => sample.at >= timeRange.now - timeRange.seconds);
  drawChart(getElement("demand"), DEMAND_SERIES, samples, timeRange, formatCompact, roundUpCount);
  drawChart(getElement("throughput"), THROUGHPUT_SERIES, samples, timeRange, formatCompact, roundUpCount);
  drawChart(getElement("memory"), MEMORY_SERIES, samples, timeRange, formatBytes, roundUpToPowerOfTwo);
}

const roundUpToPowerOfTwo = (value) => 2 ** Math.ceil(Math.log2(Math.max(2, value)));

/** Rounds `value` up to an axis maximum whose midpoint is also a round integer. */
function roundUpCount(value) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  const candidates = [1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].map((step) => step * magnitude);
  return candidates.find((candidate) => candidate >= value && candidate % 2 === 0);
}

/** Plots `seriesList` from `samples` on `canvas`. `formatValue` labels values, and `roundUp` picks axis maxima. */
function drawChart(canvas, seriesList, samples, timeRange, formatValue, roundUp) {
  const rightSeries = seriesList.find((series) => series.usesRightAxis);
  const plot = createPlot(canvas, timeRange, AXIS_WIDTH, rightSeries ? AXIS_WIDTH - 10 : 0);
  const { context } = plot;
  const getValues = ({ field }) => samples.map((sample) => sample[field]);
  const getAxisMax = (axisSeries) => roundUp(HEADROOM_FACTOR * Math.max(0, ...axisSeries.flatMap(getValues)));
  const leftMax = getAxisMax(seriesList.filter((series) => series !== rightSeries));
  const rightMax = rightSeries && getAxisMax([rightSeries]);
  const fractionToY = (fraction) => plot.bottom - fraction * (plot.bottom - TOP_MARGIN);
  for (const fraction of [0, 0.5, 1]) {
    const y = fractionToY(fraction);
    plot.drawRectangle("line", plot.left, Math.round(y), plot.right - plot.left, 1);
    plot.drawLabel(formatValue(fraction * leftMax), plot.left - 6, y, "right");
    if (rightSeries) plot.drawLabel(formatValue(fraction * rightMax), plot.right + 6, y, "left", rightSeries.color);
  }
  for (const { color, field, usesRightAxis } of samples.length ? seriesList : []) {
    const [axisMax, style] = [usesRightAxis ? rightMax : leftMax, plot.resolveColor(color)];
    context.beginPath();
    for (const sample of samples) context.lineTo(plot.timeToX(sample.at), fractionToY(sample[field] / axisMax));
    Object.assign(context, { strokeStyle: style, fillStyle: style, lineJoin: "round", lineWidth: 1.75 });
    context.stroke();
    context.lineTo(plot.timeToX(samples.at(-1).at), plot.bottom);
    context.lineTo(plot.timeToX(samples[0].at), plot.bottom);
    context.globalAlpha = 0.05;
    context.fill();
    context.globalAlpha = 1;
  }
  const legendSeries = seriesList.toReversed();
  const legendItems = legendSeries.map(({ name, color }) => createLegendItem(color, name));
  replaceContent(canvas.parentElement.querySelector(".legend"), ...legendItems);
  attachTooltip(canvas, (x) => {
    const sample = samples.findLast(({ at }) => at <= plot.xToTime(x));
    if (!sample) return null;
    const formatLine = ({ name, field, tooltipField = field }) => `${name}: ${formatValue(sample[tooltipField])}`;
    return [formatAge(timeRange.now - sample.at), ...legendSeries.map(formatLine)].join("\n");
  });
}
