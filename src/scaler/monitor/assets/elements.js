// DOM construction. Strings become text nodes only, and the Content Security Policy forbids parsing them as HTML.

import { formatInteger } from "./format.js";

const MAX_TABLE_ROWS = 200; // longer tables slow down every update
const FUNCTION_COLOR_COUNT = 8;
const colorIndexByFunction = new Map();

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** Sets the `--color` property of `element` to the theme color named `color`, and returns `element`. */
export function setColor(color, element) {
  element.style.setProperty("--color", `var(--${color})`);
  return element;
}

/** Returns the theme color of `functionName`, assigning the next one on first use. */
export function getFunctionColor(functionName) {
  if (!colorIndexByFunction.has(functionName)) {
    colorIndexByFunction.set(functionName, colorIndexByFunction.size % FUNCTION_COLOR_COUNT);
  }
  return `function-${colorIndexByFunction.get(functionName)}`;
}

export const createLegendItem = (color, text) => setColor(color, createElement("span", "legend-item", text));
export const createBadge = (color, text) => setColor(color, createElement("span", "badge", text));
export const createMutedText = (text) => createElement("span", "muted", text);
export const createPlaceholder = (text) => createElement("p", "empty", text);

/** Returns a stacked bar of `segments`, which are [color, value] pairs, scaled to `total`. */
export function createBar(total, ...segments) {
  const children = segments.map(([color, value]) => {
    const child = setColor(color, createElement("span", ""));
    child.style.width = `${(100 * value) / (total || 1)}%`;
    return child;
  });
  return createElement("div", "bar", ...children);
}

/** Returns a table of `items`. `columns` maps each heading to a CSS class, and `getCells` maps an item to its cells. */
export function createTable(columns, items, getCells) {
  const classNames = Object.values(columns);
  const createRow = (tagName, contents) => {
    const cells = contents.map((content, index) => createElement(tagName, classNames[index], content));
    for (const cell of cells) cell.title = cell.textContent; // reveals truncated text on hover
    return createElement("tr", "", ...cells);
  };
  const head = createElement("thead", "", createRow("th", Object.keys(columns)));
  const rows = items.slice(0, MAX_TABLE_ROWS).map((item) => createRow("td", getCells(item)));
  const table = createElement("table", "", head, createElement("tbody", "", ...rows));
  if (items.length <= MAX_TABLE_ROWS) return table;
  return createElement("div", "", table, createPlaceholder(`and ${formatInteger(items.length - MAX_TABLE_ROWS)} more`));
}

/** Returns a <details> element with the `summary` nodes and `texts`. `key` identifies it across updates. */
export function createDetails(key, summary, ...texts) {
  const blocks = texts.map((text) => createElement("pre", "", text));
  const details = createElement("details", "", createElement("summary", "", ...summary), ...blocks);
  details.dataset.key = key;
  return details;
}

/** Fills `panel` with `children`, preserving open and focused <details>. Does nothing while its text is selected. */
export function replaceContent(panel, ...children) {
  const selection = getSelection();
  if (!selection.isCollapsed && panel.contains(selection.anchorNode)) return;
  const openKeys = new Set([...panel.querySelectorAll("[open]")].map((details) => details.dataset.key));
  const focusedKey = panel.querySelector("summary:focus")?.parentElement.dataset.key;
  panel.replaceChildren(...children);
  for (const details of panel.querySelectorAll("details")) {
    details.open = openKeys.has(details.dataset.key);
    if (details.dataset.key === focusedKey) details.firstChild.focus({ preventScroll: true });
  }
}
