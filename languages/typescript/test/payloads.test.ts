import assert from "node:assert/strict";
import { test } from "node:test";
import { decodePayload, encodePayload } from "../src/wire/payloads.js";

test("values round-trip", () => {
  const values = [
    ...[
      -0,
      NaN,
      0.1,
      2 ** 53 - 1,
      2 ** 53,
      2n ** 53n,
      -(2n ** 63n),
      2n ** 64n - 1n,
      "żółć 🦀",
      Buffer.of(1),
      new Date(5),
    ],
    new Map([[1, "a key that is no string"]]),
    JSON.parse('{"__proto__": 1, "constructor": 2}'),
    Object.fromEntries(Array.from({ length: 70_000 }, (_, number) => [`key ${number}`, -0])),
  ];
  for (const value of values) assert.deepEqual(decodePayload(encodePayload(value)), value);
});

test("a whole number beyond 32 bits is sent as an integer", () => {
  assert.equal(encodePayload(2 ** 40).toString("hex"), "d30000010000000000");
});

test("half of a surrogate pair is sent as the replacement character", () => {
  assert.equal(encodePayload("🦀".slice(1)).toString("hex"), "a3efbfbd");
});

test("the error for an unsupported value names its type", () => {
  assert.throws(() => encodePayload(2n ** 64n), /64 bits/);
  assert.throws(() => encodePayload({ deep: [new Set()] }), /a Set cannot/);
  assert.throws(() => encodePayload(Promise.resolve()), /a Promise cannot/);
  assert.throws(() => encodePayload(() => {}), /a function cannot/);
});

test("a reference is extension 1, and a payload is inlined unchanged", () => {
  assert.equal(encodePayload([new Set()], () => 7n).toString("hex"), "91d7010000000000000007");
  const large = Buffer.alloc(3_000_000, 1);
  const payload = encodePayload(large);
  assert.deepEqual(decodePayload(encodePayload([1, new Set(), 2], () => payload)), [1, large, 2]);
});

test("changing a result does not change its payload", () => {
  const payload = encodePayload(Buffer.of(1));
  (decodePayload(payload) as Buffer).fill(9);
  assert.deepEqual(decodePayload(payload), Buffer.of(1));
});
