/** The messages of docs/protocol.md that this package sends or reads, in the shape that they have on the wire. */

export const PROTOCOL_VERSION = 2;
/** Of the protocol between a worker program and its agent. */
export const PROGRAM_PROTOCOL_VERSION = 2;

/** The maximum size of a payload in a message to or from the scheduler. */
export const INLINE_LIMIT_BYTES = 4096;

export type Id = bigint;
/** An `int` is read as a bigint when its sender wrote it in 8 bytes. */
export type Integer = number | bigint;

export type FailureKind =
  | "exception"
  | "cancelled"
  | "timeout"
  | "process_died"
  | "worker_died"
  | "no_worker"
  | "missing"
  | "storage"
  | "disconnected";

export type Failure = [kind: FailureKind, message?: string];
export type Stored = [key: string, size: Integer];
export type Value = [data?: Uint8Array | Stored, failure?: Failure | null, references?: Id[], ...unused: unknown[]];
export type Call = [id: Id, functionId: Id, args: Uint8Array | Id, dependencies?: Id[], timeoutSeconds?: number];
export type WireTaskOptions = [
  runtime: string,
  tags: string[],
  preferredTags: string[],
  priority: number,
  retries: number,
];
export type Origin = [host: string, machine: string, processId: number];
export type StoreAccess = [url: string, directoryName: string, compression: string];

export type Submit = ["Submit", name: string, taskOptions: WireTaskOptions, calls: Call[], inputs: Map<Id, Value>];
export type Welcome = ["Welcome", clusterId: string, session: Integer, store: StoreAccess, ...unused: unknown[]];

export type ToScheduler =
  | ["ClientHello", origin: Origin, nested: boolean, session: bigint, timeoutSeconds: number]
  | Submit
  | ["RetainObjects", values: Map<Id, Value | null>]
  | ["ReleaseObjects" | "CancelTasks" | "Resume", ids: Id[]]
  | ["CloseSession"];

export type FromScheduler =
  | Welcome
  | ["Refused" | "Unschedulable", reason: string]
  | ["TaskResults", values: Map<Id, Value>]
  | ["InlineLimit", limitBytes: Integer]
  | ["ShuttingDown" | "Ping" | "Output" | "OwnershipTransfer" | "Sync" | "StatusReport", ...unused: unknown[]];

type Transfer =
  ["Header", key: string, size: Integer] | ["Chunk", data: Uint8Array] | ["Echo"] | ["Finished", error?: string];
export type ToStore = ["Put"] | ["Get" | "Delete", keys: string[]] | Transfer;
export type FromStore = ["StoreWelcome", directoryName: string] | Transfer;

export type Calls = ["Calls", first: Integer, name: string, args: (Uint8Array | null)[], timeoutsSeconds: number[]];
export type Result = Uint8Array | [error: string];
export type ToAgent =
  | ["Offer", version: number, names: string[]]
  | ["Results", first: bigint, results: Result[], seconds: number]
  | ["Skipped", first: bigint, count: number];
