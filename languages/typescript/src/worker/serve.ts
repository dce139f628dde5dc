import { fstatSync } from "node:fs";
import { Socket } from "node:net";
import { ScalerError } from "../errors.js";
import { encodeFrames, FrameReader } from "../wire/frames.js";
import { type Calls, PROGRAM_PROTOCOL_VERSION } from "../wire/messages.js";
import { CONTROL_BLOCK_BYTES, ControlBlock } from "./control-block.js";
import { runCalls, type Send, type TaskFunction } from "./executor.js";

const SOCKET_DESCRIPTOR = 3;
const CONTROL_BLOCK_DESCRIPTOR = 4;
const PROT_READ_WRITE = 0x3;
const MAP_SHARED = 0x1;

/** Offers `functions` by name to the agent that started this process, and runs calls until it closes the socket. */
export async function serve(functions: Record<string, TaskFunction>): Promise<never> {
  if (!fstatSync(SOCKET_DESCRIPTOR).isSocket()) {
    console.error("This is a worker program. Start it with: scaler worker ADDRESS --command 'node PROGRAM'");
    process.exit(2);
  }
  const controlBlock = new ControlBlock(await mapControlBlock());
  const socket = new Socket({ fd: SOCKET_DESCRIPTOR });
  // Exit even during an async call, because its result can no longer be delivered.
  socket.on("error", () => process.exit(0)).on("end", () => process.exit(0));
  const send: Send = (messages) => new Promise((resolve) => socket.write(encodeFrames(messages), () => resolve()));
  await send([["Offer", PROGRAM_PROTOCOL_VERSION, Object.keys(functions)]]);

  const reader = new FrameReader<Calls>();
  for await (const chunk of socket) {
    for (const calls of reader.feed(chunk)) {
      if (calls[0] !== "Calls") continue; // A message from a later release.
      const taskFunction = functions[calls[2]];
      if (!taskFunction) throw new ScalerError(`the agent sent calls of the unknown function ${calls[2]}`);
      await runCalls(taskFunction, calls, controlBlock, send);
    }
  }
  process.exit(0);
}

/** Maps the control block through Koffi. Node has no mmap, and file I/O would take four system calls per task. */
async function mapControlBlock(): Promise<ArrayBuffer> {
  const { default: koffi } = await import("koffi");
  const mmap = koffi.load(null).func("intptr_t mmap(void *, size_t, int, int, int, long)");
  const address = BigInt(mmap(null, CONTROL_BLOCK_BYTES, PROT_READ_WRITE, MAP_SHARED, CONTROL_BLOCK_DESCRIPTOR, 0));
  if (address === -1n) throw new ScalerError(`cannot map the control block: errno ${koffi.errno()}`);
  return koffi.view(address, CONTROL_BLOCK_BYTES);
}
