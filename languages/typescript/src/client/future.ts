import { createError } from "../errors.js";
import { decodePayload } from "../wire/payloads.js";
import type { Listener, Session, Task } from "./session.js";

/** Returns the result of a settled task, or throws its error. */
export function getResult({ outcome }: Task): unknown {
  if (outcome instanceof Uint8Array) return decodePayload(outcome);
  throw outcome ? createError(outcome) : new Error("the task has not settled");
}

/**
 * The pending result of a task. Await it, or put it anywhere in another call's arguments.
 *
 * Its promise is made when it is first awaited, so a failed task that is only an argument is no unhandled rejection.
 */
export class Future<Result = unknown> implements Promise<Result> {
  /** @internal */
  readonly task: Task;
  /** @internal */
  readonly session: Session;
  #promise: Promise<Result> | undefined;
  #settlePromise: (() => void) | undefined;

  /** @internal */
  constructor(session: Session, submit: (listener: Listener) => Task) {
    this.session = session;
    this.task = submit(this);
  }

  get [Symbol.toStringTag](): string {
    return "Future";
  }

  /** Cancels the task and its dependents. Returns false if it had already finished. */
  cancel(): boolean {
    return this.session.cancel(this.task);
  }

  // biome-ignore lint/suspicious/noThenProperty: a future is awaitable.
  then<Next = Result, Recovered = never>(
    onResult?: ((result: Result) => Next | PromiseLike<Next>) | null,
    onError?: ((error: unknown) => Recovered | PromiseLike<Recovered>) | null,
  ): Promise<Next | Recovered> {
    this.#promise ??= new Promise((resolve, reject) => {
      this.#settlePromise = () => {
        try {
          resolve(getResult(this.task) as Result);
        } catch (error) {
          reject(error);
        }
      };
      if (this.task.outcome) this.#settlePromise();
    });
    return this.#promise.then(onResult, onError);
  }

  catch<Recovered = never>(
    onError?: ((error: unknown) => Recovered | PromiseLike<Recovered>) | null,
  ): Promise<Result | Recovered> {
    return this.then(null, onError);
  }

  finally(onFinally?: (() => void) | null): Promise<Result> {
    return this.then().finally(onFinally);
  }

  /** @internal */
  onSettled(): void {
    this.#settlePromise?.();
  }
}
