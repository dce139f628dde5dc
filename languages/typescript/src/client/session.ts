/**
 * A client's decisions, with no I/O and no clock: events come in, and messages and transfers go out.
 *
 * A task's states are running -> downloading (if its result is in the store) -> settled. The scheduler keeps a result
 * until it is dropped. A small one is dropped on arrival, and inlined for later dependents. A stored one is
 * dropped once it has been read and no running task needs it, and later tasks get a copy in their arguments.
 *
 * Large arguments are declared to the scheduler at once and get their value when the upload ends, so that tasks are
 * always submitted in order of creation, each after its dependencies.
 */

import {
  type Call,
  type Failure,
  type Id,
  INLINE_LIMIT_BYTES,
  type Stored,
  type Submit,
  type ToScheduler,
  type Value,
} from "../wire/messages.js";
import { encodePayload } from "../wire/payloads.js";
import type { CallTemplate } from "./options.js";

/** Lets the cluster start a long list of calls while the rest is still being encoded, and bounds a frame at about 4 MiB. */
export const CALLS_PER_MESSAGE = 1000;
const SEQUENCE_BITS = 36n;
const SEQUENCE_MASK = (1n << SEQUENCE_BITS) - 1n;
const EMPTY_PAYLOAD = new Uint8Array();

/** Returns `id` without its session number. A Map looks up a number much faster than a bigint. */
function getSequenceNumber(id: Id): number {
  return Number(id & SEQUENCE_MASK);
}

/** Arguments that go through the store. `value` is null until the upload ends. */
export type Upload = { readonly id: Id; readonly references: Id[]; value: Value | null };

/** The I/O that a session requests. None of these may call back synchronously. */
export interface Effects {
  /** Called when `takeMessages` has messages to return. */
  scheduleFlush(): void;
  /** Answered by `onUploaded`. */
  upload(upload: Upload, payload: Uint8Array): void;
  /** Answered by `onDownloaded`. */
  download(task: Task, stored: Stored): void;
  /** Deletes `stored`, which the scheduler will never learn of. */
  discard(stored: Stored): void;
}

export interface Listener {
  /** Called once for each task, when it has an outcome. */
  onSettled(task: Task): void;
}

export class Task {
  /** The result's payload, or the failure. */
  outcome: Uint8Array | Failure | undefined;
  /** The result's location in the store, while the session holds a reference to it. */
  stored: Stored | undefined;
  runningDependentCount = 0;

  constructor(
    readonly id: Id,
    readonly template: CallTemplate,
    readonly listener: Listener,
    /** Undefined once the task has stopped running. */
    public args: Uint8Array | Upload | undefined,
    public dependencies: readonly Task[],
  ) {}

  /** Replaces this task in a dependent's arguments: its id, or its result if that is too large to inline. */
  get reference(): Id | Uint8Array {
    const { outcome, stored } = this;
    return !stored && outcome instanceof Uint8Array && outcome.length > INLINE_LIMIT_BYTES ? outcome : this.id;
  }
}

export class Session {
  inlineLimitBytes = INLINE_LIMIT_BYTES;
  readonly #effects: Effects;
  /** Tasks that are running or have a result in the store, oldest first, by `getSequenceNumber` of their ids. */
  readonly #heldTasks = new Map<number, Task>();
  readonly #uploads = new Map<Id, Upload>();
  readonly #functions = new Map<string, [Id, Value]>();
  #lastId: Id;
  #outbox: ToScheduler[] = [];

  constructor(sessionNumber: bigint, effects: Effects) {
    this.#lastId = sessionNumber << SEQUENCE_BITS;
    this.#effects = effects;
  }

  takeMessages(): ToScheduler[] {
    const messages = this.#outbox;
    this.#outbox = [];
    return messages;
  }

  submit(template: CallTemplate, payload: Uint8Array, dependencies: readonly Task[], listener: Listener): Task {
    const args = payload.length > this.inlineLimitBytes ? this.#startUpload(payload, dependencies) : payload;
    const task = new Task(++this.#lastId, template, listener, args, dependencies);
    for (const dependency of dependencies) dependency.runningDependentCount += 1;
    this.#heldTasks.set(getSequenceNumber(task.id), task);
    this.#sendCall(task, args);
    return task;
  }

  /** Settles `task` with `failure`, without waiting for the scheduler. Returns whether it was still running. */
  cancel(task: Task, failure: Failure = ["cancelled", "the task was cancelled"]): boolean {
    if (!task.args) return false;
    this.#sendIds("CancelTasks", task.id);
    this.#finishTask(task, failure);
    return true;
  }

  cancelAll(failure: Failure): void {
    for (const task of [...this.#heldTasks.values()]) this.cancel(task, failure);
  }

  onTaskResults(values: Map<Id, Value>): void {
    for (const [id, [data = EMPTY_PAYLOAD, failure]] of values) {
      const task = this.#heldTasks.get(getSequenceNumber(id));
      if (!task) this.#sendIds("ReleaseObjects", id);
      else if (!task.args)
        continue; // Sent again after a reconnection.
      else if (failure) this.#finishTask(task, failure);
      else if (data instanceof Uint8Array) this.#finishTask(task, data);
      else {
        task.stored = data;
        this.#stopRunning(task);
        this.#effects.download(task, data);
      }
    }
  }

  onUploaded(upload: Upload, stored: Stored | undefined, failure: Failure | null): void {
    if (this.#uploads.has(upload.id)) {
      upload.value = [stored ?? EMPTY_PAYLOAD, failure, stored ? upload.references : []];
      this.#enqueue(["RetainObjects", new Map([[upload.id, upload.value]])]);
    } else if (stored) this.#effects.discard(stored);
  }

  onDownloaded(task: Task, outcome: Uint8Array | Failure): void {
    this.#settleTask(task, outcome);
  }

  /** Replaces the unsent messages with the session's whole state, which a restarted scheduler needs. */
  onReconnected(): void {
    const values = new Map<Id, Value | null>([...this.#uploads].map(([id, upload]) => [id, upload.value]));
    for (const task of this.#heldTasks.values()) if (task.stored) values.set(task.id, [task.stored]);
    this.inlineLimitBytes = INLINE_LIMIT_BYTES;
    this.#outbox = [];
    this.#enqueue(["Resume", [...this.#heldTasks.values(), ...this.#uploads.values()].map((held) => held.id)]);
    if (values.size > 0) this.#enqueue(["RetainObjects", values]);
    for (const task of this.#heldTasks.values()) if (task.args) this.#sendCall(task, task.args);
  }

  #startUpload(payload: Uint8Array, dependencies: readonly Task[]): Upload {
    const upload = { id: ++this.#lastId, references: dependencies.map((dependency) => dependency.id), value: null };
    this.#uploads.set(upload.id, upload);
    this.#enqueue(["RetainObjects", new Map([[upload.id, null]])]);
    this.#effects.upload(upload, payload);
    return upload;
  }

  #finishTask(task: Task, outcome: Uint8Array | Failure): void {
    this.#stopRunning(task);
    this.#settleTask(task, outcome);
  }

  #stopRunning(task: Task): void {
    const { args, dependencies } = task;
    task.args = undefined;
    if (args && !(args instanceof Uint8Array)) {
      this.#uploads.delete(args.id);
      this.#sendIds("ReleaseObjects", args.id);
    }
    if (dependencies.length === 0) return;
    task.dependencies = [];
    for (const dependency of dependencies) {
      dependency.runningDependentCount -= 1;
      if (dependency.stored) this.#releaseIfUnused(dependency);
    }
  }

  #settleTask(task: Task, outcome: Uint8Array | Failure): void {
    task.outcome = outcome;
    this.#releaseIfUnused(task);
    task.listener.onSettled(task);
  }

  #releaseIfUnused(task: Task): void {
    if (!task.outcome || (task.stored && task.runningDependentCount > 0)) return;
    task.stored = undefined;
    this.#heldTasks.delete(getSequenceNumber(task.id));
    this.#sendIds("ReleaseObjects", task.id);
  }

  #sendCall(task: Task, args: Uint8Array | Upload): void {
    const { template } = task;
    const [functionId, functionValue] = this.#getFunctionEntry(template.name);
    let submit = this.#outbox.at(-1);
    if (submit?.[0] !== "Submit" || submit[2] !== template.taskOptions || submit[3].length >= CALLS_PER_MESSAGE) {
      submit = [
        "Submit",
        template.name,
        template.taskOptions,
        [],
        new Map([[functionId, functionValue]]),
      ] satisfies Submit;
      this.#enqueue(submit);
    }
    const isInline = args instanceof Uint8Array;
    const call: Call = [task.id, functionId, isInline ? args : args.id];
    if (!isInline || task.dependencies.length > 0 || template.timeoutSeconds) {
      // Listed even with an upload: the scheduler could otherwise release them before the upload's `RetainObjects` arrives.
      const dependencies = task.dependencies.map((dependency) => dependency.id);
      call.push(isInline ? dependencies : [args.id, ...dependencies], template.timeoutSeconds);
    }
    submit[3].push(call);
    for (const { id, outcome, stored } of task.dependencies) {
      if (outcome && !stored) submit[4].set(id, outcome instanceof Uint8Array ? [outcome] : [EMPTY_PAYLOAD, outcome]);
    }
  }

  #getFunctionEntry(name: string): [Id, Value] {
    let entry = this.#functions.get(name);
    if (!entry) {
      entry = [++this.#lastId, [encodePayload(name)]];
      this.#functions.set(name, entry);
    }
    return entry;
  }

  #sendIds(name: "ReleaseObjects" | "CancelTasks", id: Id): void {
    // Cancelling many tasks alternates the two messages.
    // A cancellation may overtake the release of other ids, so each stays one message.
    const skippedCount = name === "CancelTasks" && this.#outbox.at(-1)?.[0] === "ReleaseObjects" ? 1 : 0;
    const last = this.#outbox.at(-1 - skippedCount);
    if (last?.[0] === name) last[1].push(id);
    else this.#enqueue([name, [id]]);
  }

  #enqueue(message: ToScheduler): void {
    if (this.#outbox.push(message) === 1) this.#effects.scheduleFlush();
  }
}
