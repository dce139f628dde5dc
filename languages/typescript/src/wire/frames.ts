import { pack, unpack } from "./payloads.js";

const LENGTH_BYTES = 4;
const MAX_FRAME_BYTES = 256 << 20;

export function encodeFrames(messages: readonly unknown[]): Buffer {
  return Buffer.concat(
    messages.flatMap((message) => {
      const body = pack(message);
      const length = Buffer.allocUnsafe(LENGTH_BYTES);
      length.writeUInt32BE(body.length);
      return [length, body];
    }),
  );
}

/** Splits a byte stream into messages. Their fields are not validated, because the peer is authenticated. */
export class FrameReader<Message> {
  #chunks: Buffer[] = [];
  #bufferedBytes = 0;
  #requiredBytes = LENGTH_BYTES;

  feed(chunk: Buffer): Message[] {
    this.#chunks.push(chunk);
    this.#bufferedBytes += chunk.length;
    // Chunks are concatenated once per frame, because concatenating on arrival takes quadratic time.
    if (this.#bufferedBytes < this.#requiredBytes) return [];
    let unread = this.#chunks.length === 1 ? chunk : Buffer.concat(this.#chunks);
    const messages: Message[] = [];
    for (;;) {
      const length = unread.length < LENGTH_BYTES ? 0 : unread.readUInt32BE();
      if (length > MAX_FRAME_BYTES) throw new RangeError(`a frame of ${length} bytes is over the protocol's limit`);
      this.#requiredBytes = LENGTH_BYTES + length;
      if (unread.length < this.#requiredBytes) break;
      const message = unpack(unread.subarray(LENGTH_BYTES, this.#requiredBytes));
      if (!Array.isArray(message) || typeof message[0] !== "string")
        throw new TypeError("a frame does not contain a message");
      messages.push(message as Message);
      unread = unread.subarray(this.#requiredBytes);
    }
    this.#chunks = unread.length > 0 ? [unread] : [];
    this.#bufferedBytes = unread.length;
    return messages;
  }
}
