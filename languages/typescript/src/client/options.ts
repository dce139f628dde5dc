import type { WireTaskOptions } from "../wire/messages.js";

export type TaskOptions = {
  /** Tags that the worker must have. */
  tags?: readonly string[];
  /** Preferred tags, the most important first. They never make a task wait. */
  prefer?: readonly string[];
  /** Higher runs sooner. */
  priority?: number;
  /** How many times to retry a task when its function throws. */
  retries?: number;
  /** Seconds for which a task may run. 0 is no limit. */
  timeout?: number;
  /** Cancels the unfinished tasks when it aborts. */
  signal?: AbortSignal;
};

/** The fields that all calls in one `Submit` share. */
export type CallTemplate = { name: string; taskOptions: WireTaskOptions; timeoutSeconds: number };

/** The protocol's limits. The scheduler drops a connection that exceeds one, so they are checked here. */
const MAX_TAG_LENGTH = 256;
const MAX_TAG_COUNT = 256;
const MAX_NAME_LENGTH = 1024 - "function:".length;
/** Larger numbers would be written as floats. */
const MAX_INTEGER = 2 ** 31 - 1;

/** Validates `options`, and returns them with defaults applied and tags normalized. */
export function checkOptions(options: TaskOptions): TaskOptions {
  const { tags = [], prefer = [], priority = 0, retries = 0, timeout = 0, signal, ...unknown } = options;
  const [unknownName] = Object.keys(unknown);
  if (unknownName)
    throw new TypeError(`unknown option "${unknownName}": use tags, prefer, priority, retries, timeout or signal`);
  checkInteger("priority", priority, -MAX_INTEGER);
  checkInteger("retries", retries, 0);
  if (!Number.isFinite(timeout) || timeout < 0)
    throw new RangeError(`timeout must be 0 or more seconds, not ${timeout}`);
  return {
    tags: normalizeTags("tags", tags).sort(),
    prefer: normalizeTags("prefer", prefer),
    priority,
    retries,
    timeout,
    signal,
  };
}

export function createCallTemplate(name: string, options: TaskOptions): CallTemplate {
  if (typeof name !== "string" || !name || name.length > MAX_NAME_LENGTH || !name.isWellFormed()) {
    throw new TypeError(`a function's name must be a string of 1 to ${MAX_NAME_LENGTH} whole characters`);
  }
  const { tags = [], prefer = [], priority = 0, retries = 0, timeout = 0 } = options;
  return {
    name,
    taskOptions: [`function:${name}`, [...tags], [...prefer], priority, retries],
    timeoutSeconds: timeout,
  };
}

function checkInteger(option: string, value: number, minimum: number): void {
  if (!Number.isInteger(value) || value < minimum || value > MAX_INTEGER) {
    throw new RangeError(`${option} must be an integer from ${minimum} to ${MAX_INTEGER}, not ${value}`);
  }
}

function normalizeTags(option: string, tags: readonly string[]): string[] {
  if (!Array.isArray(tags) || tags.length > MAX_TAG_COUNT || tags.some((tag) => typeof tag !== "string")) {
    throw new TypeError(`${option} must be an array of at most ${MAX_TAG_COUNT} strings`);
  }
  return [...new Set(tags.map(normalizeTag))];
}

function normalizeTag(text: string): string {
  const parts = text.split(":").map((part) => part.trim().toLowerCase());
  const tag = parts.join(":").toWellFormed();
  if (parts.includes("") || tag.includes(",") || tag.length > MAX_TAG_LENGTH) {
    throw new RangeError(`"${text}" is not a tag: it has a comma, an empty part, or over ${MAX_TAG_LENGTH} characters`);
  }
  return tag;
}
