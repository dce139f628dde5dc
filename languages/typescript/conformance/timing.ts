/** `timing.js ADDRESS call|starmap COUNT` prints the microseconds that a trivial call takes, of COUNT made at once. */

import assert from "node:assert/strict";
import { Client } from "../src/index.js";

/** Enough for V8 to optimise both ends, and for the scheduler to learn how short the calls are. */
const WARM_UP_CALLS = 20_000;

type SubmitMethod = (client: Client, rows: number[][]) => Promise<unknown[]>;
const SUBMIT_METHODS: Record<string, SubmitMethod> = {
  call: (client, rows) => Promise.all(rows.map((row) => client.call("add", ...row))),
  starmap: (client, rows) => client.starmap("add", rows),
};

async function timeCalls(client: Client, submitMethod: SubmitMethod, count: number): Promise<number> {
  const rows = Array.from({ length: count }, (_, number) => [number, 1]);
  const startedAt = performance.now();
  const sums = await submitMethod(client, rows);
  const microseconds = (performance.now() - startedAt) * 1000;
  assert.ok(sums.length === count && sums.every((sum, number) => sum === number + 1), "a sum is wrong");
  return microseconds / count;
}

const [address, submitMethod, count] = [
  process.argv[2],
  SUBMIT_METHODS[process.argv[3] ?? ""],
  Number(process.argv[4]),
];
if (!submitMethod || !Number.isInteger(count) || count < 1) {
  console.error("usage: timing.js ADDRESS call|starmap COUNT");
  process.exit(2);
}
const client = await Client.connect(address);
await timeCalls(client, submitMethod, WARM_UP_CALLS);
console.log((await timeCalls(client, submitMethod, count)).toFixed(2));
await client.close();
