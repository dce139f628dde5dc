import assert from "node:assert/strict";
import { getEventListeners } from "node:events";
import { test } from "node:test";
import { createCallTemplate } from "../src/client/options.js";
import { CALLS_PER_MESSAGE, Session, type Task, type Upload } from "../src/client/session.js";
import { SignalWatcher } from "../src/client/signals.js";
import type { Stored, Submit, Value } from "../src/wire/messages.js";

const TEMPLATE = createCallTemplate("add", {});
const [SMALL, LARGE] = [Buffer.of(0x90), Buffer.alloc(5000)];
const STORED: Stored = ["key", 5000];

/** Uses the highest session number, whose ids a double cannot represent. */
function createSession() {
  const effects = { uploads: [] as Upload[], downloads: [] as Task[], discards: [] as Stored[], settled: [] as Task[] };
  const session = new Session(2n ** 27n - 1n, {
    scheduleFlush() {},
    upload: (upload) => effects.uploads.push(upload),
    download: (task) => effects.downloads.push(task),
    discard: (stored) => effects.discards.push(stored),
  });
  const listener = { onSettled: (task: Task) => effects.settled.push(task) };
  return {
    ...effects,
    session,
    listener,
    submitTask: (dependencies: Task[] = [], payload = SMALL) =>
      session.submit(TEMPLATE, payload, dependencies, listener),
    finishTask(task: Task, value: Value) {
      session.takeMessages();
      session.onTaskResults(new Map([[task.id, value]]));
    },
  };
}

test("calls with one template are batched", () => {
  const { session, submitTask } = createSession();
  for (let count = 0; count <= CALLS_PER_MESSAGE; count++) submitTask();
  assert.deepEqual(
    (session.takeMessages() as Submit[]).map((message) => message[3].length),
    [CALLS_PER_MESSAGE, 1],
  );
});

test("a small result is dropped at once, and is inlined for a later dependent", () => {
  const { session, submitTask, finishTask } = createSession();
  const first = submitTask();
  finishTask(first, [SMALL]);
  assert.deepEqual(session.takeMessages(), [["ReleaseObjects", [first.id]]]);
  submitTask([first]);
  assert.deepEqual((session.takeMessages()[0] as Submit)[4].get(first.id), [SMALL]);
});

test("a stored result is held until it is read and no running task needs it", () => {
  const { session, submitTask, finishTask, downloads } = createSession();
  const first = submitTask();
  const second = submitTask([first]);
  finishTask(first, [STORED]);
  finishTask(first, [STORED]);
  assert.deepEqual(downloads, [first]);
  session.onDownloaded(first, LARGE);
  assert.deepEqual([session.takeMessages(), first.reference], [[], first.id]);
  finishTask(second, [SMALL]);
  assert.deepEqual([session.takeMessages(), first.reference], [[["ReleaseObjects", [first.id, second.id]]], LARGE]);
});

test("a cancelled task settles once, and its late outcome is dropped", () => {
  const { session, submitTask, finishTask, settled } = createSession();
  const [first, second] = [submitTask(), submitTask()];
  session.takeMessages();
  assert.deepEqual([session.cancel(first), session.cancel(second), session.cancel(first)], [true, true, false]);
  assert.deepEqual(session.takeMessages(), [
    ["CancelTasks", [first.id, second.id]],
    ["ReleaseObjects", [first.id, second.id]],
  ]);
  finishTask(first, [STORED]);
  assert.deepEqual([settled, session.takeMessages()], [[first, second], [["ReleaseObjects", [first.id]]]]);
});

test("large arguments are declared, uploaded, and dropped with their task", () => {
  const { session, submitTask, finishTask, uploads } = createSession();
  const task = submitTask([], LARGE);
  const upload = uploads[0] as Upload;
  assert.deepEqual(session.takeMessages()[0], ["RetainObjects", new Map([[upload.id, null]])]);
  session.onUploaded(upload, STORED, null);
  assert.deepEqual(session.takeMessages(), [["RetainObjects", new Map([[upload.id, [STORED, null, []]]])]]);
  finishTask(task, [SMALL]);
  assert.deepEqual(session.takeMessages(), [["ReleaseObjects", [upload.id, task.id]]]);
});

test("an upload that finishes after its task is deleted", () => {
  const { session, submitTask, uploads, discards } = createSession();
  session.cancel(submitTask([], LARGE));
  session.takeMessages();
  session.onUploaded(uploads[0] as Upload, STORED, null);
  assert.deepEqual([discards, session.takeMessages()], [[STORED], []]);
});

test("a scheduler that is short of memory gets arguments through the store", () => {
  const { session, submitTask, uploads } = createSession();
  session.inlineLimitBytes = 0;
  submitTask();
  assert.equal(uploads.length, 1);
});

test("only held results and unfinished tasks are resent on reconnection", () => {
  const { session, submitTask, finishTask } = createSession();
  const [small, stored, cancelled] = [submitTask(), submitTask(), submitTask()];
  const last = submitTask([small, stored]);
  finishTask(small, [SMALL]);
  finishTask(stored, [STORED]);
  session.cancel(cancelled);
  session.onReconnected();
  const [resume, hold, ...submits] = session.takeMessages();
  assert.deepEqual(resume, ["Resume", [stored.id, last.id]]);
  assert.deepEqual(hold, ["RetainObjects", new Map([[stored.id, [STORED]]])]);
  const summary = (submits as Submit[]).map(([, , , calls, inputs]) => [calls.map(([id]) => id), inputs.has(small.id)]);
  assert.deepEqual(summary, [[[last.id], true]]);
});

test("an abort signal cancels unfinished tasks, and its listener is removed", () => {
  const { session, listener, finishTask } = createSession();
  const controller = new AbortController();
  const watcher = new SignalWatcher(controller.signal, session);
  const submitTask = () =>
    watcher.watch(listener, (wrappedListener) => session.submit(TEMPLATE, SMALL, [], wrappedListener));
  const [finished, running] = [submitTask(), submitTask()];
  finishTask(finished, [SMALL]);
  controller.abort();
  assert.deepEqual([finished.outcome, running.outcome?.[0]], [SMALL, "cancelled"]);
  assert.deepEqual(getEventListeners(controller.signal, "abort"), []);
});
