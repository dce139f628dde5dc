// Formatting of counts, sizes, durations and ids.

const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const BYTE_UNITS = ["B", "KB", "MB", "GB", "TB"];

export const formatInteger = (number) => integerFormat.format(number);
export const formatCompact = (number) => compactFormat.format(number);
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatBytes(byteCount) {
  const exponent = Math.min(Math.floor(Math.log2(Math.max(1, byteCount)) / 10), BYTE_UNITS.length - 1);
  const mantissa = byteCount / 1024 ** exponent;
  return `${Number(mantissa.toFixed(mantissa < 10 ? 1 : 0))} ${BYTE_UNITS[exponent]}`;
}

export function formatDuration(seconds) {
  if (seconds < 1e-3) return `${formatCompact(seconds * 1e6)} µs`;
  if (seconds < 1) return `${formatCompact(seconds * 1e3)} ms`;
  if (seconds < 120) return `${formatCompact(seconds)} s`;
  return seconds < 7200 ? `${formatCompact(seconds / 60)} min` : `${formatCompact(seconds / 3600)} h`;
}

export const formatAge = (seconds) => (seconds < 1 ? "now" : `${formatDuration(Math.round(seconds))} ago`);

/** Returns `groupId` without the cluster prefix that the built-in Butler adds. */
export const formatGroupId = (groupId) => groupId.replace(/^scaler-[0-9a-f]{16}-/, "");
