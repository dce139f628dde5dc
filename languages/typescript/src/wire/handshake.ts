/** The connecting side of the handshake, with no I/O. */

import { createHash, createHmac, timingSafeEqual } from "node:crypto";
import { AuthenticationError, RefusedError, VersionError } from "../errors.js";
import { PROTOCOL_VERSION } from "./messages.js";

export const Service = { scheduler: 1, store: 2 } as const;
export type Service = (typeof Service)[keyof typeof Service];

export const NONCE_BYTES = 32;
/** The reply's name and version, which are all that a listener of another version sends. */
export const PREAMBLE_BYTES = 8;
export const REPLY_BYTES = PREAMBLE_BYTES + 1 + NONCE_BYTES;
export const AUTHENTICATION_RESULT_BYTES = 33;

const MAGIC = Buffer.from("SCALER");
/** A zero path requests TLS, and a zero ticket stub selects authentication by token. */
const PATH_AND_TICKET_STUB = Buffer.alloc(32 + 24);
const [ACCEPTED, WRONG_TOKEN] = [0, 1];

export function makeGreeting(service: Service, nonce: Buffer): Buffer {
  return Buffer.concat([MAGIC, Buffer.of(0, PROTOCOL_VERSION, service), nonce, PATH_AND_TICKET_STUB]);
}

export function checkPreamble(preamble: Buffer, peer: string): void {
  if (!preamble.subarray(0, MAGIC.length).equals(MAGIC))
    throw new RefusedError(`${peer} does not speak Scaler's protocol`);
  const version = preamble.readUInt16BE(MAGIC.length);
  if (version !== PROTOCOL_VERSION) {
    throw new VersionError(`${peer} speaks protocol version ${version}, and this client version ${PROTOCOL_VERSION}`);
  }
}

export function checkReply(reply: Buffer, peer: string): void {
  if (reply[PREAMBLE_BYTES] !== 1) throw new RefusedError(`${peer} declined to use TLS`);
}

export type Proofs = { dialer: Buffer; listener: Buffer };

export function makeProofs(token: string, greeting: Buffer, reply: Buffer, certificate: Buffer): Proofs {
  const key = createHmac("sha256", token).update("scaler handshake").digest();
  const transcript = Buffer.concat([greeting, reply, createHash("sha256").update(certificate).digest()]);
  const computeProof = (role: string) => createHmac("sha256", key).update(role).update(transcript).digest();
  return { dialer: computeProof("dialer"), listener: computeProof("listener") };
}

export function checkAuthenticationResult(response: Buffer, proofs: Proofs, peer: string): void {
  if (response[0] === WRONG_TOKEN) {
    throw new AuthenticationError(`${peer} refused the token: set $SCALER_TOKEN to the cluster's`);
  }
  if (response[0] !== ACCEPTED) throw new RefusedError(`${peer} does not offer this service (status ${response[0]})`);
  if (!timingSafeEqual(response.subarray(1), proofs.listener)) {
    throw new AuthenticationError(`${peer} did not prove that it knows the token`);
  }
}
