/** `client.js ADDRESS TAG` runs the conformance cases on the workers that carry TAG. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import * as scaler from "../src/index.js";

/** Far longer than any case takes, so exceeding it means that a call was not stopped. */
const CASE_TIMEOUT_SECONDS = 120;
const LONG_SLEEP_SECONDS = 3600;

const [address, tag] = process.argv.slice(2);
if (!address || !tag) {
  console.error("usage: client.js ADDRESS TAG");
  process.exit(2);
}
const client = await scaler.Client.connect(address);
const workers = client.options({ tags: [tag] });

async function checkEchoes(...values: unknown[]): Promise<void> {
  assert.deepEqual(await workers.map("echo", values), values);
}

async function checkStillWorks(): Promise<void> {
  assert.equal(await workers.call("add", 1, 2), 3);
}

const cases: Record<string, () => Promise<unknown>> = {
  "64-bit integers": async () => {
    await checkEchoes(
      0,
      -1,
      2 ** 32,
      -(2 ** 40),
      2 ** 53 - 1,
      2n ** 53n + 1n,
      2n ** 63n - 1n,
      -(2n ** 63n),
      2n ** 64n - 1n,
    );
    assert.equal(await workers.call("add", 2n ** 62n, 1), 2n ** 62n + 1n);
  },
  "NaN and other floats": () => checkEchoes(NaN, Infinity, -Infinity, 0.1, 5e-324, 1.5e300),
  bytes: () => checkEchoes(Buffer.alloc(0), Buffer.from(Array.from({ length: 256 }, (_, byte) => byte))),
  "non-ASCII text": () => checkEchoes("", "żółć 日本語 🦀", "nul \0 inside", "é".repeat(10_000)),
  nesting: () => checkEchoes(null, [], {}, { a: [1, { b: [null, true, [[["deep"]]]] }], ż: Buffer.of(1) }),
  "50 MB": async () => {
    const large = randomBytes(50_000_000);
    assert.ok(large.equals(await workers.call<Buffer>("echo", large)));
  },
  "many calls at once": async () => {
    const numbers = Array.from({ length: 5000 }, (_, number) => number);
    await checkEchoes(...numbers);
    // Together these overflow a worker's journal.
    await checkEchoes(...numbers.slice(0, 300).map(() => randomBytes(4000)));
  },
  errors: async () => {
    await assert.rejects(workers.call("fail", "zażółć"), { name: "TaskError", message: /zażółć/ });
    await checkStillWorks();
  },
  "a crash": async () => {
    const [before, crash, after] = [workers.call("add", 1, 1), workers.call("crash"), workers.call("add", 2, 2)];
    await assert.rejects(crash, scaler.ProcessDiedError);
    assert.deepEqual([await before, await after], [2, 4]);
  },
  cancel: async () => {
    const sleeping = workers.call("sleep", LONG_SLEEP_SECONDS);
    const dependent = workers.call("echo", sleeping);
    await sleep(300); // Most likely it is running by now. Either way it must stop.
    assert.ok(sleeping.cancel());
    await assert.rejects(sleeping, scaler.CancelledError);
    await assert.rejects(dependent, scaler.CancelledError);
    await checkStillWorks();
  },
  "cancel by a signal": async () => {
    const sleeping = workers
      .options({ signal: AbortSignal.timeout(300) })
      .map("sleep", Array(8).fill(LONG_SLEEP_SECONDS));
    await assert.rejects(sleeping, scaler.CancelledError);
    await checkStillWorks();
  },
  timeout: async () => {
    await assert.rejects(workers.options({ timeout: 0.2 }).call("sleep", LONG_SLEEP_SECONDS), scaler.TimeoutError);
    await checkStillWorks();
  },
  "futures as arguments": async () => {
    const three = workers.call("add", 1, 2);
    assert.deepEqual(await workers.call("echo", { deep: [three, workers.call("add", three, 1)] }), { deep: [3, 4] });
    assert.equal(await workers.call("add", three, three), 6);
    const failed = workers.call("fail", "the first step");
    await assert.rejects(workers.call("echo", failed), /the first step/);
    await assert.rejects(workers.call("echo", failed), /the first step/);
  },
  "futures with large values": async () => {
    const large = randomBytes(100_000);
    const ended = workers.call("add", 1, 2);
    await ended;
    const stored = workers.call("echo", large);
    const mixed = workers.call("echo", [large, stored, ended, workers.call("add", 2, 2)]);
    assert.deepEqual(await mixed, [large, large, 3, 4]);
    await stored;
    assert.deepEqual(await workers.call("echo", [stored]), [large]);
    await assert.rejects(workers.call("echo", [large, workers.call("fail", "the first step")]), /the first step/);
  },
  "a wrong token": () =>
    assert.rejects(
      scaler.Client.connect(address, { token: randomBytes(16).toString("hex") }),
      scaler.AuthenticationError,
    ),
  "a wrong version": async () => {
    const listener = createServer((socket) => socket.once("data", () => socket.end("SCALER\x00\x63")));
    await once(listener.listen(0, "127.0.0.1"), "listening");
    const connecting = scaler.Client.connect(`tcp://127.0.0.1:${(listener.address() as AddressInfo).port}`);
    await assert
      .rejects(connecting, { name: "VersionError", message: /version 99.*version \d/ })
      .finally(() => listener.close());
  },
};

for (const [name, runCase] of Object.entries(cases)) {
  const timeout = sleep(CASE_TIMEOUT_SECONDS * 1000, null, { ref: false }).then(() =>
    assert.fail("the case timed out"),
  );
  try {
    await Promise.race([runCase(), timeout]);
    console.log(`ok ${name}`);
  } catch (error) {
    console.log(`FAILED ${name}: ${error}`);
    process.exitCode = 1;
  }
}
await client.close();
