import assert from "node:assert/strict";
import { test } from "node:test";
import type { ToAgent } from "../src/wire/messages.js";
import { encodePayload } from "../src/wire/payloads.js";
import { CONTROL_BLOCK_BYTES, ControlBlock } from "../src/worker/control-block.js";
import { runCalls, type TaskFunction } from "../src/worker/executor.js";

const FIRST_CALL = 10;

function createFakeAgent() {
  const memory = new ArrayBuffer(CONTROL_BLOCK_BYTES);
  async function runBatch(taskFunction: TaskFunction, rows: (unknown[] | null)[], timeoutsSeconds = rows.map(() => 0)) {
    const sent: ToAgent[] = [];
    const payloads = rows.map((row) => row && encodePayload(row));
    await runCalls(
      taskFunction,
      ["Calls", FIRST_CALL, "name", payloads, timeoutsSeconds],
      new ControlBlock(memory),
      async (messages) => {
        sent.push(...messages);
      },
    );
    return sent.map((message) => message.slice(0, 3));
  }
  return { runBatch, words: new BigUint64Array(memory), bytes: Buffer.from(memory) };
}

test("sync, async, throwing and already failed calls are reported together", async () => {
  const taskFunction = (behaviour: string) => {
    if (behaviour === "throw") throw "thrown";
    if (behaviour === "reject") return Promise.reject("rejected");
    return behaviour === "async" ? Promise.resolve(2) : 1;
  };
  assert.deepEqual(await createFakeAgent().runBatch(taskFunction, [["sync"], ["async"], ["throw"], ["reject"], null]), [
    ["Results", 10n, [Buffer.of(1), Buffer.of(2), ["thrown"], ["rejected"], Buffer.of(0xc0)]],
  ]);
});

test("an error's text is made valid Unicode", async () => {
  assert.deepEqual(await createFakeAgent().runBatch(() => Promise.reject("🦀".slice(1)), [[]]), [
    ["Results", 10n, [["\ufffd"]]],
  ]);
});

test("during a call the control block has its number, its deadline and the earlier results", async () => {
  const { runBatch, words, bytes } = createFakeAgent();
  const states: unknown[] = [];
  const recordState = () => states.push([words[0], words[2] !== 0n, words[3], bytes.toString("hex", 72, 75)]);
  await runBatch(recordState, [[], []], [5, 0]);
  assert.deepEqual(states, [
    [10n, true, 10n, "000000"],
    [11n, false, 10n, "c40101"],
  ]);
});

test("revoked calls are skipped", async () => {
  const { runBatch, words } = createFakeAgent();
  assert.deepEqual(await runBatch(() => Number(words.fill(13n, 1, 2)[1]), [[], [], []]), [
    ["Results", 10n, [Buffer.of(13)]],
    ["Skipped", 11n, 2],
  ]);
});

test("a result that does not fit the journal is sent at once, with those before it", async () => {
  const { runBatch, words } = createFakeAgent();
  const sent = await runBatch((size: number) => Buffer.alloc(size), [[1], [CONTROL_BLOCK_BYTES], [1]]);
  assert.deepEqual(
    sent.map(([, first, results]) => [first, (results as unknown[]).length]),
    [
      [10n, 2],
      [12n, 1],
    ],
  );
  assert.equal(words[3], 12n);
});
