import { CancelledError, createError } from "../errors.js";
import { parseEndpoint } from "../wire/connection.js";
import type { Failure } from "../wire/messages.js";
import { encodePayload } from "../wire/payloads.js";
import { Future, getResult } from "./future.js";
import { type CallTemplate, checkOptions, createCallTemplate, type TaskOptions } from "./options.js";
import { SchedulerConnection } from "./scheduler-connection.js";
import { CALLS_PER_MESSAGE, type Listener, type Task } from "./session.js";
import { SignalWatcher } from "./signals.js";
import { loadToken } from "./token.js";

const MAX_ARGUMENTS_BYTES = 255 << 20;
const NO_DEPENDENCIES: readonly Task[] = [];

export type ConnectOptions = {
  /** By default from `$SCALER_TOKEN`, else from the token file. */
  token?: string;
  /** How long to wait for a scheduler that is still starting. 10 by default. */
  connectSeconds?: number;
  /** How long to reconnect to a lost scheduler or store. The scheduler keeps the session as long. 60 by default. */
  reconnectSeconds?: number;
  /** Called when tasks cannot start, a connection is lost or the store is unsupported. Default: a process warning. */
  onWarning?: (message: string) => void;
};

/** Calls named functions on a cluster, with one set of options. */
export class Caller {
  readonly #connection: SchedulerConnection;
  readonly #options: TaskOptions;
  readonly #templates = new Map<string, CallTemplate>();
  readonly #watcher: SignalWatcher | undefined;

  /** @internal */
  constructor(connection: SchedulerConnection, options: TaskOptions) {
    this.#connection = connection;
    this.#options = checkOptions(options);
    this.#watcher = options.signal && new SignalWatcher(options.signal, connection.session);
  }

  /** Returns a caller on the same connection, with `options` overriding this caller's. */
  options(options: TaskOptions): Caller {
    return new Caller(this.#connection, { ...this.#options, ...options });
  }

  /** Runs the function `name` with `args` on a worker that offers it. */
  call<Result = unknown>(name: string, ...args: unknown[]): Future<Result> {
    const template = this.#prepareCall(name);
    return new Future(this.#connection.session, (listener) => this.#submit(template, args, listener));
  }

  /** Calls `name` with each of `items`. The results are in order. The first failure cancels the rest. */
  map<Result = unknown>(name: string, items: Iterable<unknown>): Promise<Result[]> {
    return this.starmap(
      name,
      Array.from(items, (item) => [item]),
    );
  }

  /** Like `map`, but each of `rows` is the array of arguments for one call. */
  async starmap<Result = unknown>(name: string, rows: Iterable<readonly unknown[]>): Promise<Result[]> {
    const template = this.#prepareCall(name);
    const tasks: Task[] = [];
    try {
      const failure = await new Promise<Failure | undefined>((resolve) => {
        let settledCount = 0;
        const listener = {
          onSettled({ outcome }: Task) {
            if (Array.isArray(outcome)) resolve(outcome);
            else if (++settledCount === tasks.length) resolve(undefined);
          },
        };
        for (const args of rows) {
          if (!Array.isArray(args)) throw new TypeError("starmap needs an array of arguments for each call");
          if (tasks.push(this.#submit(template, args, listener)) % CALLS_PER_MESSAGE === 0) this.#connection.flush();
        }
        if (tasks.length === 0) resolve(undefined);
      });
      if (failure) throw createError(failure);
    } catch (error) {
      for (const task of tasks) this.#connection.session.cancel(task);
      throw error;
    }
    return tasks.map(getResult) as Result[];
  }

  #prepareCall(name: string): CallTemplate {
    this.#connection.throwIfClosed();
    if (this.#options.signal?.aborted) throw new CancelledError("the signal has already aborted");
    let template = this.#templates.get(name);
    if (!template) {
      template = createCallTemplate(name, this.#options);
      this.#templates.set(name, template);
    }
    return template;
  }

  #submit(template: CallTemplate, args: readonly unknown[], listener: Listener): Task {
    const { session } = this.#connection;
    let referencedTasks: Set<Task> | undefined;
    const payload = encodePayload(args, (value) => {
      if (!(value instanceof Future)) return undefined;
      if (value.session !== session) throw new TypeError("a future of another client cannot be an argument: await it");
      const { reference } = value.task;
      if (typeof reference === "bigint") referencedTasks = (referencedTasks ?? new Set()).add(value.task);
      return reference;
    });
    if (payload.length > MAX_ARGUMENTS_BYTES) {
      throw new RangeError(`arguments of ${payload.length} bytes are over 255 MiB`);
    }
    const dependencies = referencedTasks ? [...referencedTasks] : NO_DEPENDENCIES;
    if (!this.#watcher) return session.submit(template, payload, dependencies, listener);
    return this.#watcher.watch(listener, (wrappedListener) =>
      session.submit(template, payload, dependencies, wrappedListener),
    );
  }
}

/** A connection to a scheduler. It keeps the process alive until it is closed. */
export class Client extends Caller {
  readonly #connection: SchedulerConnection;

  /** `address` is `tcp://HOST:PORT`, and by default `$SCALER_ADDRESS`. */
  static async connect(address = process.env.SCALER_ADDRESS, options: ConnectOptions = {}): Promise<Client> {
    if (!address) throw new TypeError("give the scheduler's address, or set $SCALER_ADDRESS");
    const { token = await loadToken(), connectSeconds = 10, reconnectSeconds = 60, onWarning = emitWarning } = options;
    if (!(reconnectSeconds >= 0)) throw new RangeError(`reconnectSeconds must be 0 or more, not ${reconnectSeconds}`);
    return new Client(
      await SchedulerConnection.open(parseEndpoint(address, token), { connectSeconds, reconnectSeconds, onWarning }),
    );
  }

  private constructor(connection: SchedulerConnection) {
    super(connection, {});
    this.#connection = connection;
  }

  /** Cancels the unfinished tasks. Finished futures keep their results. */
  close(): Promise<void> {
    return this.#connection.close();
  }
}

function emitWarning(message: string): void {
  process.emitWarning(message, "ScalerWarning");
}
