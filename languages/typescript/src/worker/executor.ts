import { inspect } from "node:util";
import type { Calls, Result, ToAgent } from "../wire/messages.js";
import { decodePayload, encodePayload } from "../wire/payloads.js";
import type { ControlBlock } from "./control-block.js";

/** Any function, sync or async, whose arguments and result are MessagePack values. */
export type TaskFunction = (...args: never[]) => unknown;
/** Resolves when the messages have been written to the socket, so that a later crash cannot lose them. */
export type Send = (messages: ToAgent[]) => Promise<void>;

const MAX_RESULT_BYTES = 255 << 20;
/** The agent keeps 1,000 characters, each of which may be a surrogate pair. */
const MAX_ERROR_LENGTH = 2000;
/** Keeps a deadline within 64 bits. It is over 30 years. */
const MAX_TIMEOUT_SECONDS = 1e9;

/** Runs `calls` with `taskFunction` as docs/protocol.md specifies, journals the results and reports them with `send`. */
export async function runCalls(
  taskFunction: TaskFunction,
  calls: Calls,
  controlBlock: ControlBlock,
  send: Send,
): Promise<void> {
  const [, first, , payloads, timeoutsSeconds] = calls;
  let callNumber = BigInt(first);
  let results: Result[] = [];
  let startedAt = performance.now();
  const takeResults = (): ToAgent[] => {
    const [finishedResults, seconds] = [results, (performance.now() - startedAt) / 1000];
    results = [];
    return finishedResults.length > 0
      ? [["Results", callNumber - BigInt(finishedResults.length), finishedResults, seconds]]
      : [];
  };

  controlBlock.resetJournal(callNumber);
  for (let index = 0; index < payloads.length; index++) {
    if (!controlBlock.tryStartCall(callNumber))
      return send([...takeResults(), ["Skipped", callNumber, payloads.length - index]]);
    const timeoutSeconds = Math.min(timeoutsSeconds[index] ?? 0, MAX_TIMEOUT_SECONDS);
    // hrtime reads CLOCK_MONOTONIC.
    if (timeoutSeconds) controlBlock.setDeadline(process.hrtime.bigint() + BigInt(Math.ceil(timeoutSeconds * 1e9)));
    let result: Result;
    try {
      const payload = payloads[index];
      const returned = payload ? taskFunction(...(decodePayload(payload) as never[])) : null;
      result = encodeResult(isThenable(returned) ? await returned : returned);
    } catch (error) {
      result = [formatError(error)];
    }
    if (timeoutSeconds) controlBlock.setDeadline(0n);
    results.push(result);
    callNumber += 1n;
    if (index + 1 < payloads.length && !controlBlock.appendToJournal(result)) {
      await send(takeResults());
      controlBlock.resetJournal(callNumber);
      startedAt = performance.now();
    }
  }
  return send(takeResults());
}

function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as PromiseLike<unknown> | undefined)?.then === "function";
}

function encodeResult(value: unknown): Uint8Array {
  const payload = encodePayload(value);
  if (payload.length > MAX_RESULT_BYTES) throw new RangeError(`a result of ${payload.length} bytes is over 255 MiB`);
  return payload;
}

function formatError(error: unknown): string {
  return (typeof error === "string" ? error : inspect(error)).slice(0, MAX_ERROR_LENGTH).toWellFormed();
}
