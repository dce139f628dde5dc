import assert from "node:assert/strict";
import { test } from "node:test";
import { checkOptions, createCallTemplate } from "../src/client/options.js";
import { parseEndpoint } from "../src/wire/connection.js";

test("tags are normalised and sorted, and preferred tags keep their order", () => {
  const options = checkOptions({ tags: ["SSD", " GPU : Nvidia", "ssd"], prefer: ["b", "A"], priority: -1, retries: 2 });
  assert.deepEqual(createCallTemplate("add", options).taskOptions, [
    "function:add",
    ["gpu:nvidia", "ssd"],
    ["b", "a"],
    -1,
    2,
  ]);
});

test("the error for an invalid option names it", () => {
  assert.throws(() => checkOptions({ tag: ["a"] } as never), /unknown option "tag"/);
  assert.throws(() => checkOptions({ tags: "gpu" } as never), /tags must be an array/);
  assert.throws(() => checkOptions({ prefer: ["gpu:"] }), /"gpu:" is not a tag/);
  assert.throws(() => checkOptions({ priority: 0.5 }), /priority/);
  assert.throws(() => checkOptions({ retries: -1 }), /retries/);
  assert.throws(() => checkOptions({ timeout: NaN }), /timeout/);
  assert.throws(() => createCallTemplate("", {}), /name/);
});

test("an address has a host and a port", () => {
  assert.equal(parseEndpoint("tcp://[::1]:2345", "").host, "::1");
  assert.throws(() => parseEndpoint("localhost:2345", ""), /tcp:\/\/HOST:PORT/);
});
