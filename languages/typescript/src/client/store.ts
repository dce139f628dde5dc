import { randomBytes } from "node:crypto";
import { MissingValueError, StorageError } from "../errors.js";
import { Connection, type Endpoint, parseEndpoint, retryUntilTimeout } from "../wire/connection.js";
import { Service } from "../wire/handshake.js";
import { type FromStore, INLINE_LIMIT_BYTES, type Stored, type ToStore, type Welcome } from "../wire/messages.js";

const CHUNK_BYTES = 262_144;
const KEY_RANDOM_BYTES = 12;
/** Keeps a large transfer from blocking small ones, and overlaps round trips on a slow link. */
const POOL_SIZE = 4;

type StoreConnection = Connection<ToStore, FromStore>;
/** A connection and the queue of its requests, which run one at a time. */
type PooledConnection = { connection?: StoreConnection; lastRequest: Promise<unknown>; pendingCount: number };

/** The built-in store. Connections are opened on first use, and a request is retried when its connection breaks. */
export class Store {
  readonly #scheduler: Endpoint;
  readonly #url: string;
  readonly #keyPrefix: string;
  readonly #timeoutSeconds: number;
  readonly #pool: PooledConnection[] = Array.from({ length: POOL_SIZE }, () => ({
    lastRequest: Promise.resolve(),
    pendingCount: 0,
  }));
  readonly #closing = new AbortController();

  constructor(scheduler: Endpoint, [, clusterId, session, [url]]: Welcome, timeoutSeconds: number) {
    this.#scheduler = scheduler;
    this.#url = url;
    this.#keyPrefix = `scaler.${clusterId}.${session}.`;
    this.#timeoutSeconds = timeoutSeconds;
  }

  /** An error message if the cluster's store is not supported. */
  get unsupportedReason(): string | undefined {
    if (!this.#url || this.#url.startsWith("tcp://")) return undefined;
    // Only the scheme is shown, since the rest may hold a password.
    const [scheme] = this.#url.split(":");
    return (
      `the TypeScript client supports only the built-in store, and this cluster has a ${scheme}:// store, ` +
      `so calls with large arguments or results fail (over ${INLINE_LIMIT_BYTES} bytes, or less under load)`
    );
  }

  async put(payload: Uint8Array): Promise<Stored> {
    const key = this.#keyPrefix + randomBytes(KEY_RANDOM_BYTES).toString("hex");
    await this.#request(async (connection) => {
      await connection.send([["Put"], ["Header", key, payload.length]]);
      for (let offset = 0; offset < payload.length; offset += CHUNK_BYTES) {
        await connection.send([["Chunk", payload.subarray(offset, offset + CHUNK_BYTES)]]);
      }
      await connection.send([["Finished"]]);
      checkFinished(await connection.receive());
    });
    return [key, payload.length];
  }

  get([key, size]: Stored): Promise<Uint8Array> {
    return this.#request(async (connection) => {
      await connection.send([["Get", [key]]]);
      const payload = Buffer.allocUnsafe(Number(size));
      let receivedBytes = 0;
      let message = await connection.receive();
      for (; message[0] !== "Finished"; message = await connection.receive()) {
        if (message[0] === "Echo") await connection.send([message]);
        if (message[0] !== "Chunk") continue;
        payload.set(message[1], receivedBytes);
        receivedBytes += message[1].length;
      }
      checkFinished(message);
      await connection.send([["Finished"]]);
      if (receivedBytes < payload.length) throw new MissingValueError(`the store no longer has ${key}`);
      return payload;
    });
  }

  delete([key]: Stored): Promise<void> {
    return this.#request(async (connection) => {
      await connection.send([["Delete", [key]]]);
      checkFinished(await connection.receive());
    });
  }

  /** Waits for pending requests without retrying them, and closes the connections. */
  async close(): Promise<void> {
    this.#closing.abort();
    for (const pooled of this.#pool) {
      while (pooled.pendingCount > 0) await pooled.lastRequest;
      pooled.connection?.close();
    }
  }

  async #request<Response>(exchange: (connection: StoreConnection) => Promise<Response>): Promise<Response> {
    const endpoint = this.#getEndpoint();
    const pooled = this.#pool.reduce((shortest, next) => (next.pendingCount < shortest.pendingCount ? next : shortest));
    const attempt = async () => {
      // A pooled connection may have timed out while idle, which is no failure of the store.
      if (!pooled.connection?.isOpen) pooled.connection = await connectToStore(endpoint);
      try {
        return await exchange(pooled.connection);
      } catch (error) {
        pooled.connection.close();
        throw error;
      }
    };
    pooled.pendingCount += 1;
    const response = pooled.lastRequest.then(() =>
      retryUntilTimeout(endpoint.address, this.#timeoutSeconds, this.#closing.signal, attempt),
    );
    pooled.lastRequest = response.catch(() => {}).then(() => pooled.pendingCount--);
    return response;
  }

  #getEndpoint(): Endpoint {
    const { unsupportedReason } = this;
    if (unsupportedReason) throw new StorageError(unsupportedReason);
    return this.#url ? parseEndpoint(this.#url, this.#scheduler.token) : this.#scheduler;
  }
}

async function connectToStore(endpoint: Endpoint): Promise<StoreConnection> {
  const connection: StoreConnection = await Connection.dial(endpoint, Service.store);
  connection.closeWhenIdle();
  await connection.receive(); // StoreWelcome
  return connection;
}

function checkFinished([name, error]: FromStore): void {
  if (name !== "Finished") throw new StorageError(`the store sent ${name} where Finished was expected`);
  if (error) throw new StorageError(error);
}
