// Canvas setup, the time axis and tooltips, shared by the charts and the timeline.

import { getElement } from "./elements.js";

const AXIS_HEIGHT = 20;
const TICK_SECONDS = [5, 10, 15, 30, 60, 120, 300];
const MIN_TICK_SPACING = 70;

/** Clears `canvas`, draws an axis for `timeRange` between `left` and `rightMargin`, and returns drawing helpers. */
export function createPlot(canvas, timeRange, left, rightMargin) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  context.font = `11px ${style.fontFamily}`;
  context.textBaseline = "middle";
  const colorCache = {};
  const [right, bottom] = [width - rightMargin, height - AXIS_HEIGHT];
  const pixelsPerSecond = (right - left) / timeRange.seconds;
  const plot = {
    context,
    left,
    right,
    bottom,
    timeToX: (time) => right - (timeRange.now - time) * pixelsPerSecond,
    xToTime: (x) => timeRange.now - (right - x) / pixelsPerSecond,
    resolveColor(name) {
      colorCache[name] ??= style.getPropertyValue(`--${name}`);
      return colorCache[name];
    },
    drawRectangle(color, ...bounds) {
      context.fillStyle = plot.resolveColor(color);
      context.fillRect(...bounds);
    },
    drawLabel(text, x, y, alignment, color = "muted") {
      context.fillStyle = plot.resolveColor(color);
      context.textAlign = alignment;
      context.fillText(text, x, y);
    },
  };
  const step = TICK_SECONDS.find((seconds) => seconds * pixelsPerSecond >= MIN_TICK_SPACING) ?? timeRange.seconds;
  for (let age = 0; age <= timeRange.seconds; age += step) {
    const text = age % 60 ? `-${age} s` : `-${age / 60} min`;
    plot.drawLabel(age ? text : "now", plot.timeToX(timeRange.now - age), bottom + 13, age ? "center" : "right");
  }
  return plot;
}

/** Shows `getText(x, y)` as a tooltip while the pointer is over `canvas`. A null result hides the tooltip. */
export function attachTooltip(canvas, getText) {
  const tooltip = getElement("tooltip");
  canvas.onpointermove = (event) => {
    tooltip.textContent = getText(event.offsetX, event.offsetY) ?? "";
    tooltip.hidden = !tooltip.textContent;
    tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${Math.max(0, event.clientY - tooltip.offsetHeight - 10)}px`;
  };
  canvas.onpointerleave = () => {
    tooltip.hidden = true;
  };
}
