import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { AuthenticationError, createError, RefusedError, TaskError } from "../src/errors.js";
import { encodeFrames, FrameReader } from "../src/wire/frames.js";
import * as handshake from "../src/wire/handshake.js";
import { type FailureKind, PROTOCOL_VERSION, type Result } from "../src/wire/messages.js";
import { unpack } from "../src/wire/payloads.js";
import { CONTROL_BLOCK_BYTES, ControlBlock } from "../src/worker/control-block.js";

type Tagged = { int?: string; float?: number; bin?: string; map?: [Notation, Notation][] };
type Notation = null | boolean | string | Notation[] | Tagged;
type Vector = { direction: string; message: Notation[]; frame: string };

const vectors = JSON.parse(readFileSync(new URL("../../../../docs/protocol/vectors.json", import.meta.url), "utf8"));
const frames: Vector[] = vectors.frames;
const decodeHex = (hexadecimal: string) => Buffer.from(hexadecimal, "hex");

function parseNotation(value: Notation): unknown {
  if (Array.isArray(value)) return value.map(parseNotation);
  if (value === null || typeof value !== "object") return value;
  if (value.int !== undefined) return Math.abs(Number(value.int)) < 2 ** 32 ? Number(value.int) : BigInt(value.int);
  if (value.bin !== undefined) return decodeHex(value.bin);
  return value.map ? new Map(value.map.map(([key, item]) => [parseNotation(key), parseNotation(item)])) : value.float;
}

test("the vectors are for this version", () => {
  assert.equal(vectors.version, PROTOCOL_VERSION);
  assert.ok(frames.length > 0);
});

test("each frame is read", () => {
  for (const { message, frame } of frames) {
    assert.deepEqual(new FrameReader().feed(decodeHex(frame)), [parseNotation(message)]);
  }
});

test("each frame is written byte for byte, except for the sign of 8-byte integers", () => {
  for (const { message, frame } of frames) {
    // msgpackr writes a bigint below 2^63 as int 64 (d3), where the vectors have uint 64 (cf).
    const written = encodeFrames([parseNotation(message)]).toString("hex");
    assert.equal(written.replaceAll("d34000", "cf4000"), frame);
  }
});

test("frames are read with any chunk size", () => {
  const stream = decodeHex(frames.map((vector) => vector.frame).join(""));
  for (const size of [1, 3, 50, 1000]) {
    const reader = new FrameReader();
    const messages = [];
    for (let start = 0; start < stream.length; start += size)
      messages.push(...reader.feed(stream.subarray(start, start + size)));
    assert.deepEqual(
      messages,
      frames.map((vector) => parseNotation(vector.message)),
    );
  }
});

test("each journal entry is written byte for byte", () => {
  for (const { call, result, entry } of vectors.journal) {
    const memory = new ArrayBuffer(CONTROL_BLOCK_BYTES);
    const controlBlock = new ControlBlock(memory);
    controlBlock.resetJournal(BigInt(call.int));
    controlBlock.appendToJournal(unpack(decodeHex(result)) as Result);
    assert.equal(Buffer.from(memory, 64, entry.length / 2).toString("hex"), entry);
  }
});

test("frames from a later release are read, and an unknown failure kind is a TaskError", () => {
  for (const { frame, decoded_as } of vectors.extensions) {
    const [message = []] = new FrameReader<unknown[]>().feed(decodeHex(frame));
    const [expected = ["FutureMessage"]] = new FrameReader<unknown[]>().feed(decodeHex(decoded_as));
    assert.deepEqual(message.slice(0, expected.length), expected);
  }
  assert.ok(createError(["future_kind" as FailureKind, "text"]) instanceof TaskError);
});

test("an oversized or malformed frame is an error", () => {
  assert.throws(() => new FrameReader().feed(decodeHex("10000001")), /over the protocol's limit/);
  assert.throws(() => new FrameReader().feed(decodeHex("0000000107")), /not contain a message/);
});

test("the handshake gives the vector's bytes, and accepts only its proof", () => {
  const vector = vectors.handshake;
  const [greeting, reply] = [decodeHex(vector.greeting), decodeHex(vector.reply)];
  assert.deepEqual(handshake.makeGreeting(handshake.Service.scheduler, greeting.subarray(9, 41)), greeting);
  handshake.checkPreamble(reply, "peer");
  handshake.checkReply(reply, "peer");
  const proofs = handshake.makeProofs(vector.token, greeting, reply, decodeHex(vector.certificate));
  assert.deepEqual(proofs.dialer, decodeHex(vector.dialer_proof));
  handshake.checkAuthenticationResult(decodeHex(`00${vector.listener_proof}`), proofs, "peer");
  assert.throws(
    () => handshake.checkAuthenticationResult(decodeHex(`00${vector.dialer_proof}`), proofs, "peer"),
    AuthenticationError,
  );
});

test("a listener without TLS, or of another protocol, is refused", () => {
  assert.throws(() => handshake.checkReply(decodeHex(vectors.handshake.reply).fill(0, 8, 9), "peer"), /TLS/);
  assert.throws(() => handshake.checkPreamble(Buffer.from("HTTP/1.1"), "peer"), RefusedError);
});
