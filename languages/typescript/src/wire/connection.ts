import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { connect as connectTls } from "node:tls";
import { DisconnectedError, getErrorMessage, ScalerError } from "../errors.js";
import { encodeFrames, FrameReader } from "./frames.js";
import * as handshake from "./handshake.js";

/** The protocol's timeouts for the handshake and for an idle connection. */
const HANDSHAKE_TIMEOUT_MILLISECONDS = 10_000;
const IDLE_TIMEOUT_MILLISECONDS = 20_000;
/** Short enough to reconnect within a restarted scheduler's recovery grace period. */
const RETRY_INTERVAL_MILLISECONDS = 200;

export type Endpoint = { address: string; host: string; port: number; token: string };

export function parseEndpoint(address: string, token: string): Endpoint {
  const [, host, port] = /^tcp:\/\/\[?([^/\]]+)\]?:(\d+)$/.exec(address) ?? [];
  if (!host || Number(port) > 65535) throw new TypeError(`"${address}" is not an address of the form tcp://HOST:PORT`);
  return { address, host, port: Number(port), token };
}

/** An encrypted stream of messages to a peer that has proved that it knows the token. */
export class Connection<Outgoing, Incoming> {
  readonly #socket: Socket;
  readonly #messages: AsyncIterator<Incoming>;

  private constructor(socket: Socket) {
    this.#socket = socket;
    this.#messages = readMessages(socket);
  }

  static async dial<Outgoing, Incoming>(
    { address, host, port, token }: Endpoint,
    service: handshake.Service,
  ): Promise<Connection<Outgoing, Incoming>> {
    // Errors surface in whichever read comes next.
    let socket = connect({ host, port, noDelay: true }).on("error", () => {});
    const timer = setTimeout(
      () => socket.destroy(new Error("the handshake timed out")),
      HANDSHAKE_TIMEOUT_MILLISECONDS,
    );
    try {
      const greeting = handshake.makeGreeting(service, randomBytes(handshake.NONCE_BYTES));
      socket.write(greeting);
      const preamble = await readExactly(socket, handshake.PREAMBLE_BYTES);
      handshake.checkPreamble(preamble, address);
      const reply = Buffer.concat([preamble, await readExactly(socket, handshake.REPLY_BYTES - preamble.length)]);
      handshake.checkReply(reply, address);

      // The certificate is self-signed. The proofs are bound to it, and they authenticate the peer.
      const tlsSocket = connectTls({ socket, rejectUnauthorized: false, minVersion: "TLSv1.3" }).on("error", () => {});
      socket = tlsSocket;
      await once(tlsSocket, "secureConnect");
      const proofs = handshake.makeProofs(token, greeting, reply, tlsSocket.getPeerCertificate().raw);
      tlsSocket.write(proofs.dialer);
      handshake.checkAuthenticationResult(
        await readExactly(tlsSocket, handshake.AUTHENTICATION_RESULT_BYTES),
        proofs,
        address,
      );
      return new Connection(tlsSocket);
    } catch (error) {
      socket.destroy();
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  get isOpen(): boolean {
    return this.#socket.writable;
  }

  /** Resolves when `messages` are written or the write fails. `receive` reports a broken connection. */
  send(messages: readonly Outgoing[]): Promise<void> {
    return new Promise((resolve) => this.#socket.write(encodeFrames(messages), () => resolve()));
  }

  async receive(): Promise<Incoming> {
    const timer = setTimeout(
      () => this.#socket.destroy(new Error("the connection timed out")),
      IDLE_TIMEOUT_MILLISECONDS,
    );
    const next = await this.#messages.next().finally(() => clearTimeout(timer));
    if (next.done) throw new Error("the connection was closed");
    return next.value;
  }

  /** Closes the connection after the idle timeout without traffic. For a peer that sends no pings. */
  closeWhenIdle(): void {
    this.#socket.setTimeout(IDLE_TIMEOUT_MILLISECONDS, () =>
      this.#socket.destroy(new Error("the connection timed out")),
    );
  }

  close(): void {
    this.#socket.destroy();
  }
}

/** Retries `attempt` at `address` for `timeoutSeconds`, or until `signal` aborts. A ScalerError is not retried. */
export async function retryUntilTimeout<Response>(
  address: string,
  timeoutSeconds: number,
  signal: AbortSignal | undefined,
  attempt: () => Promise<Response>,
): Promise<Response> {
  let deadline: number | undefined;
  for (;;) {
    try {
      return await attempt();
    } catch (cause) {
      if (cause instanceof ScalerError) throw cause;
      deadline ??= performance.now() + timeoutSeconds * 1000;
      if (signal?.aborted || performance.now() >= deadline) {
        throw new DisconnectedError(`cannot reach ${address}: ${getErrorMessage(cause)}`, { cause });
      }
    }
    await sleep(RETRY_INTERVAL_MILLISECONDS);
  }
}

async function* readMessages<Incoming>(socket: Socket): AsyncGenerator<Incoming> {
  const reader = new FrameReader<Incoming>();
  for await (const chunk of socket) yield* reader.feed(chunk);
}

function readExactly(socket: Socket, size: number): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const tryRead = () => {
      const bytes: Buffer | null = socket.read(size);
      if (!bytes && !socket.destroyed) return;
      socket.off("readable", tryRead).off("close", tryRead);
      if (bytes?.length === size) resolve(bytes);
      else reject(socket.errored ?? new Error("the connection was closed during the handshake"));
    };
    socket.on("readable", tryRead).on("close", tryRead);
    tryRead();
  });
}
