/** JavaScript values to MessagePack and back, without loss. The README has the table of types. */

import { addExtension, Packr } from "msgpackr";
import type { Id } from "./messages.js";

const REFERENCE_EXTENSION = 1;
const FIXED_EXTENSION_8 = 0xd7;
/** msgpackr keeps the largest buffer that it ever needed, so one above this size is released. */
const MAX_RETAINED_BUFFER_BYTES = 1 << 20;

/** Pre-encoded MessagePack, for values that msgpackr would encode differently. */
class RawBytes {
  constructor(readonly bytes: Uint8Array) {}
}

type Allocate = (size: number) => { target: Uint8Array; position: number };
function writeRawBytes({ bytes }: RawBytes, allocate: Allocate): void {
  const { target, position } = allocate(bytes.length);
  target.set(bytes, position);
}
// msgpackr's types leave out this form of `pack`, in which it writes its own typed arrays and dates.
addExtension({ Class: RawBytes, type: REFERENCE_EXTENSION, pack: writeRawBytes as never });

const NEGATIVE_ZERO = new RawBytes(Buffer.from("cb8000000000000000", "hex"));

const codec = new Packr({ useRecords: false, mapsAsObjects: false, int64AsType: "bigint" });

/** Encodes `value` without conversion: a number beyond 32 bits becomes a float. */
export function pack(value: unknown): Buffer {
  const bytes = codec.pack(value);
  if (bytes.length > MAX_RETAINED_BUFFER_BYTES) codec.useBuffer(Buffer.allocUnsafeSlow(MAX_RETAINED_BUFFER_BYTES));
  return bytes;
}

/** Decodes maps as Maps, 8-byte integers as bigints, and binaries as views of `bytes`. */
export function unpack(bytes: Uint8Array): unknown {
  return codec.unpack(bytes);
}

/** Returns the id or the payload that replaces `value` if it is a future, and otherwise undefined. */
export type FindReference = (value: object) => Id | Uint8Array | undefined;

export function encodePayload(value: unknown, findReference?: FindReference): Buffer {
  return pack(convertToWire(value, findReference));
}

export function decodePayload(bytes: Uint8Array): unknown {
  return convertFromWire(unpack(bytes));
}

function convertToWire(value: unknown, findReference?: FindReference): unknown {
  switch (typeof value) {
    case "number":
      if (Object.is(value, -0)) return NEGATIVE_ZERO;
      return (value | 0) !== value && Number.isSafeInteger(value) ? BigInt(value) : value;
    case "bigint":
      if (value < -(2n ** 63n) || value >= 2n ** 64n) throw new RangeError(`${value} does not fit in 64 bits`);
      return value;
    case "string":
      // msgpackr writes half of a surrogate pair as it is, which is not UTF-8.
      return value.toWellFormed();
    case "boolean":
      return value;
    case "undefined":
      return null;
    case "object":
      return value === null ? null : convertObjectToWire(value, findReference);
    default:
      throw new TypeError(`a ${typeof value} cannot be sent as MessagePack`);
  }
}

function convertObjectToWire(value: object, findReference?: FindReference): unknown {
  if (Array.isArray(value)) {
    const items = new Array(value.length);
    for (let index = 0; index < value.length; index++) items[index] = convertToWire(value[index], findReference);
    return items;
  }
  if (value instanceof Uint8Array || value instanceof Date) return value;
  const prototype = Object.getPrototypeOf(value);
  if (value instanceof Map || prototype === Object.prototype || prototype === null) {
    const entries = value instanceof Map ? [...value] : Object.entries(value);
    return new Map(
      entries.map(([key, item]) => [convertToWire(key, findReference), convertToWire(item, findReference)]),
    );
  }
  const id = findReference?.(value);
  if (id === undefined) throw new TypeError(`a ${value.constructor.name} cannot be sent as MessagePack`);
  if (id instanceof Uint8Array) return new RawBytes(id);
  const reference = Buffer.alloc(10);
  reference.set([FIXED_EXTENSION_8, REFERENCE_EXTENSION]);
  reference.writeBigUInt64BE(id, 2);
  return new RawBytes(reference);
}

function convertFromWire(value: unknown): unknown {
  if (typeof value === "bigint") return Number.isSafeInteger(Number(value)) ? Number(value) : value;
  if (typeof value !== "object") return value;
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length; index++) value[index] = convertFromWire(value[index]);
    return value;
  }
  // Copied, because the payload may be sent again and the caller may mutate the result.
  if (value instanceof Uint8Array) return Buffer.from(value);
  if (!(value instanceof Map)) return value;
  const entries = [...value].map(([key, item]) => [convertFromWire(key), convertFromWire(item)] as const);
  return entries.every(([key]) => typeof key === "string") ? Object.fromEntries(entries) : new Map(entries);
}
