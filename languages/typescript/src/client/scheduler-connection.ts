import { hostname } from "node:os";
import { DisconnectedError, getErrorMessage, MissingValueError, RefusedError } from "../errors.js";
import { Connection, type Endpoint, retryUntilTimeout } from "../wire/connection.js";
import { Service } from "../wire/handshake.js";
import type { Failure, FromScheduler, ToScheduler, Welcome } from "../wire/messages.js";
import { Session } from "./session.js";
import { Store } from "./store.js";

type MessageConnection = Connection<ToScheduler, FromScheduler>;
export type ConnectionSettings = {
  connectSeconds: number;
  reconnectSeconds: number;
  onWarning: (message: string) => void;
};

/** Performs a session's I/O: it sends the messages, runs the transfers and reconnects to the scheduler. */
export class SchedulerConnection {
  readonly session: Session;
  readonly #endpoint: Endpoint;
  readonly #welcome: Welcome;
  readonly #settings: ConnectionSettings;
  readonly #store: Store;
  readonly #closing = new AbortController();
  readonly #reading: Promise<void>;
  #connection: MessageConnection | undefined;
  #closed: Promise<void> | undefined;

  static async open(endpoint: Endpoint, settings: ConnectionSettings): Promise<SchedulerConnection> {
    const opened = await retryUntilTimeout(endpoint.address, settings.connectSeconds, undefined, () =>
      openSession(endpoint, 0n, settings.reconnectSeconds),
    );
    return new SchedulerConnection(endpoint, settings, ...opened);
  }

  private constructor(
    endpoint: Endpoint,
    settings: ConnectionSettings,
    connection: MessageConnection,
    welcome: Welcome,
  ) {
    this.#endpoint = endpoint;
    this.#settings = settings;
    this.#welcome = welcome;
    const store = new Store(endpoint, welcome, settings.reconnectSeconds);
    const session: Session = new Session(BigInt(welcome[2]), {
      // Calls that are submitted synchronously are sent as one batch.
      scheduleFlush: () => queueMicrotask(() => this.flush()),
      upload: (upload, payload) =>
        store.put(payload).then(
          (stored) => session.onUploaded(upload, stored, null),
          (error) => session.onUploaded(upload, undefined, convertStoreError(error)),
        ),
      download: (task, stored) =>
        store.get(stored).then(
          (payload) => session.onDownloaded(task, payload),
          (error) => session.onDownloaded(task, convertStoreError(error)),
        ),
      // An object that is not deleted here is garbage-collected after the session ends.
      discard: (stored) => {
        if (!this.#closing.signal.aborted) store.delete(stored).catch(() => {});
      },
    });
    this.#store = store;
    this.session = session;
    this.#reading = this.#readMessages(connection);
    if (store.unsupportedReason) this.#emitWarning(store.unsupportedReason);
  }

  throwIfClosed(): void {
    if (this.#closing.signal.aborted) throw new DisconnectedError(this.#closing.signal.reason);
  }

  flush(): void {
    // Messages are discarded while disconnected, because the session resends its state on reconnection.
    const messages = this.session.takeMessages();
    if (messages.length > 0) void this.#connection?.send(messages);
  }

  async close(): Promise<void> {
    await this.#shutDown(["cancelled", "the client was closed"]);
    await this.#reading;
  }

  #shutDown(failure: Required<Failure>): Promise<void> {
    this.#closing.abort(failure[1]);
    this.session.cancelAll(failure);
    // Downloads in progress finish first, because CloseSession deletes their objects.
    this.#closed ??= this.#store.close().then(() => {
      this.flush();
      void this.#connection?.send([["CloseSession"]]);
    });
    return this.#closed;
  }

  async #readMessages(firstConnection: MessageConnection): Promise<void> {
    for (
      let connection: MessageConnection | undefined = firstConnection;
      connection;
      connection = await this.#reconnect()
    ) {
      this.#connection = connection;
      for (;;) {
        const message = await connection.receive().catch(() => undefined);
        if (!message) break;
        this.#onMessage(message);
      }
      connection.close();
      this.#connection = undefined;
    }
  }

  #onMessage(message: FromScheduler): void {
    switch (message[0]) {
      case "TaskResults":
        this.session.onTaskResults(message[1]);
        break;
      case "InlineLimit":
        this.session.inlineLimitBytes = Number(message[1]);
        break;
      case "Unschedulable":
        this.#emitWarning(message[1]);
        break;
      case "Refused":
        void this.#shutDown(["disconnected", `the scheduler refused this client: ${message[1]}`]);
        break;
      case "ShuttingDown":
        void this.#shutDown(["disconnected", "the scheduler has shut down"]);
        break;
    }
  }

  async #reconnect(): Promise<MessageConnection | undefined> {
    const { signal } = this.#closing;
    if (signal.aborted) return undefined;
    const { address } = this.#endpoint;
    const [, clusterId, session] = this.#welcome;
    this.#emitWarning(
      `lost the scheduler at ${address}; reconnecting for up to ${this.#settings.reconnectSeconds} seconds`,
    );
    try {
      const attempt = () => openSession(this.#endpoint, BigInt(session), this.#settings.reconnectSeconds);
      const [connection, welcome] = await retryUntilTimeout(address, this.#settings.reconnectSeconds, signal, attempt);
      if (welcome[1] !== clusterId || signal.aborted) {
        // No CloseSession is sent: in another cluster, this session number may belong to another client.
        connection.close();
        throw new DisconnectedError(`another cluster now answers at ${address}`);
      }
      this.#connection = connection;
      this.session.onReconnected();
      return connection;
    } catch (error) {
      void this.#shutDown(["disconnected", getErrorMessage(error)]);
      return undefined;
    }
  }

  /** Calls `onWarning` with `message` in a microtask, so that an exception in it cannot stop the read loop. */
  #emitWarning(message: string): void {
    queueMicrotask(() => this.#settings.onWarning(message));
  }
}

/** Opens a new session (`session` is 0) or resumes one. The scheduler keeps it for `timeoutSeconds` once lost. */
async function openSession(
  endpoint: Endpoint,
  session: bigint,
  timeoutSeconds: number,
): Promise<[MessageConnection, Welcome]> {
  const connection: MessageConnection = await Connection.dial(endpoint, Service.scheduler);
  await connection.send([["ClientHello", [hostname(), "", process.pid], false, session, timeoutSeconds]]);
  const response = await connection.receive();
  if (response[0] === "Welcome") return [connection, response];
  connection.close();
  throw new RefusedError(`${endpoint.address} refused this client: ${response[1]}`);
}

function convertStoreError(error: unknown): Failure {
  return [error instanceof MissingValueError ? "missing" : "storage", getErrorMessage(error)];
}
