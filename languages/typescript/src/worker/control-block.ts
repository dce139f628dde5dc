import { crc32 } from "node:zlib";
import type { Result } from "../wire/messages.js";
import { pack } from "../wire/payloads.js";

export const CONTROL_BLOCK_BYTES = 262_144;
const HEADER_BYTES = 64;
const ENTRY_HEADER_BYTES = 8;
const [CURRENT_CALL, REVOKED_BELOW, DEADLINE_NS, JOURNAL_FIRST_CALL] = [0, 1, 2, 3];

/** Shared memory through which the agent observes the running call and revokes later ones. See docs/protocol.md. */
export class ControlBlock {
  readonly #words: BigUint64Array;
  readonly #bytes: Buffer;
  #journalEnd = HEADER_BYTES;
  /** The low 32 bits of the next entry's call number. */
  #checksumSeed = 0;

  constructor(memory: ArrayBuffer) {
    this.#words = new BigUint64Array(memory);
    this.#bytes = Buffer.from(memory);
  }

  /** Publishes `callNumber` as the current call. Returns false if it is revoked. Atomics order the write and read. */
  tryStartCall(callNumber: bigint): boolean {
    Atomics.store(this.#words, CURRENT_CALL, callNumber);
    return Atomics.load(this.#words, REVOKED_BELOW) <= callNumber;
  }

  setDeadline(monotonicNanoseconds: bigint): void {
    Atomics.store(this.#words, DEADLINE_NS, monotonicNanoseconds);
  }

  /** Starts an empty journal whose first entry will belong to the call `firstCall`. */
  resetJournal(firstCall: bigint): void {
    this.#journalEnd = HEADER_BYTES;
    this.#checksumSeed = Number(BigInt.asUintN(32, firstCall));
    Atomics.store(this.#words, JOURNAL_FIRST_CALL, firstCall);
  }

  /** Appends the next call's `result`. Returns false if the journal is full. */
  appendToJournal(result: Result): boolean {
    if (result.length > CONTROL_BLOCK_BYTES) return false;
    const encoded = pack(result);
    const start = this.#journalEnd + ENTRY_HEADER_BYTES;
    if (start + encoded.length > CONTROL_BLOCK_BYTES) return false;
    this.#bytes.writeUInt32BE(encoded.length, this.#journalEnd);
    this.#bytes.writeUInt32BE(crc32(encoded, this.#checksumSeed), this.#journalEnd + 4);
    this.#bytes.set(encoded, start);
    this.#journalEnd = start + encoded.length;
    this.#checksumSeed = (this.#checksumSeed + 1) >>> 0;
    return true;
  }
}
