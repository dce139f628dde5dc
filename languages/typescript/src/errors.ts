import type { Failure, FailureKind } from "./wire/messages.js";

/** The base of every error that the cluster can cause. Bad arguments give a TypeError or a RangeError. */
export class ScalerError extends Error {
  override name = this.constructor.name;
}

/** The function threw. The message is its worker's description of the error. */
export class TaskError extends ScalerError {}
export class CancelledError extends ScalerError {}
export class TimeoutError extends ScalerError {}
/** The task killed its process three times. */
export class ProcessDiedError extends ScalerError {}
/** The task lost its worker group three times. */
export class WorkerDiedError extends ScalerError {}
/** No worker can ever run the task. */
export class NoWorkerError extends ScalerError {}
/** The cluster no longer has a value. */
export class MissingValueError extends ScalerError {}
export class StorageError extends ScalerError {}
/** The scheduler cannot be reached, or the client is closed. */
export class DisconnectedError extends ScalerError {}

/** The peer rejected the connection, and retrying will not help. */
export class RefusedError extends ScalerError {}
export class AuthenticationError extends RefusedError {}
export class VersionError extends RefusedError {}

const ERROR_CLASSES: Record<FailureKind, typeof ScalerError> = {
  exception: TaskError,
  cancelled: CancelledError,
  timeout: TimeoutError,
  process_died: ProcessDiedError,
  worker_died: WorkerDiedError,
  no_worker: NoWorkerError,
  missing: MissingValueError,
  storage: StorageError,
  disconnected: DisconnectedError,
};

export function createError([kind, message]: Failure): ScalerError {
  const errorClass = ERROR_CLASSES[kind] ?? TaskError; // The kind may be from a later release.
  return new errorClass(message || `the task ended as "${kind}"`);
}

export function getErrorMessage(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
