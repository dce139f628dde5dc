/** Tests against a real scheduler and agent. The `scaler` command must be on the PATH. */

import assert from "node:assert/strict";
import { type ChildProcess, execFile, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { type AddressInfo, connect, createServer, type Server, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { Client, DisconnectedError } from "../../src/index.js";

/** Long enough for a heavily loaded machine to start a scheduler. */
const CONNECT_OPTIONS = { connectSeconds: 120, onWarning: () => {} };

const getBuildPath = (path: string) => fileURLToPath(new URL(`../../${path}`, import.meta.url));

async function listen(server: Server): Promise<number> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return (server.address() as AddressInfo).port;
}

async function stopProcess(child: ChildProcess, signal: NodeJS.Signals): Promise<void> {
  if (child.kill(signal)) await once(child, "exit");
}

async function startCluster(context: TestContext, ...schedulerOptions: string[]) {
  const directory = mkdtempSync(join(tmpdir(), "scaler-typescript-"));
  Object.assign(process.env, { SCALER_TOKEN: randomBytes(16).toString("hex"), XDG_CONFIG_HOME: directory });
  const portReservation = createServer();
  const port = await listen(portReservation);
  await once(portReservation.close(), "close");
  const address = `tcp://127.0.0.1:${port}`;

  const cleanups: (() => unknown)[] = [() => rmSync(directory, { recursive: true, force: true })];
  context.after(async () => {
    for (const cleanup of cleanups.reverse()) await cleanup();
  });
  const startCommand = (command: string, ...options: string[]) => {
    const child = spawn("scaler", [command, address, ...options], { cwd: directory, stdio: "ignore" });
    cleanups.push(() => stopProcess(child, "SIGINT"));
    return child;
  };
  return {
    address,
    port,
    scheduler: startCommand("scheduler", ...schedulerOptions),
    startScheduler: () => startCommand("scheduler"),
    startWorker: (program: string, tag: string) =>
      startCommand("worker", "--workers", "1", "--tags", tag, "--command", `node '${getBuildPath(program)}'`),
    async connect(options = {}, targetAddress = address) {
      const client = await Client.connect(targetAddress, { ...CONNECT_OPTIONS, ...options });
      cleanups.push(() => client.close());
      return client;
    },
  };
}

test("the examples run", async (context) => {
  const cluster = await startCluster(context);
  await cluster.connect();
  cluster.startWorker("examples/worker.js", "pricing");
  const { stdout } = await promisify(execFile)("node", [getBuildPath("examples/client.js"), cluster.address]);
  assert.equal(stdout, "the bond is worth 100.00\n10000 rates priced\ngave up on the slow quote\n");
});

test("a graph with large values survives a scheduler restart", async (context) => {
  const cluster = await startCluster(context);
  const client = await cluster.connect();
  cluster.startWorker("conformance/worker.js", "early");
  const large = randomBytes(1_000_000);
  const [small, stored] = [client.call("add", 1, 2), client.call("echo", large)];
  const late = client.options({ tags: ["late"] });
  const unfinished = late.call("add", small, 1);
  const last = late.call("echo", [large, small, stored, unfinished]);
  await Promise.all([small, stored]);

  await stopProcess(cluster.scheduler, "SIGKILL");
  const submittedDuringOutage = client.call("echo", [large, unfinished]);
  cluster.startScheduler();
  cluster.startWorker("conformance/worker.js", "late");
  assert.deepEqual(await last, [large, 3, large, 4]);
  assert.deepEqual(await submittedDuringOutage, [large, 4]);
});

test("calls and transfers survive disconnections", async (context) => {
  const cluster = await startCluster(context);
  await cluster.connect();
  cluster.startWorker("conformance/worker.js", "any");
  // Each connection is closed after `limitBytes`. The limit doubles each time, so that every transfer can finish.
  let limitBytes = 20_000;
  let disconnectCount = 0;
  const relay = createServer((clientSocket: Socket) => {
    const schedulerSocket = connect(cluster.port, "127.0.0.1");
    clientSocket.pipe(schedulerSocket).pipe(clientSocket);
    for (const socket of [clientSocket, schedulerSocket]) {
      socket.on("error", () => {}).on("close", () => [clientSocket, schedulerSocket].map((socket) => socket.destroy()));
      socket.on("data", () => {
        if (socket.bytesRead < limitBytes) return;
        limitBytes *= 2;
        disconnectCount += 1;
        socket.destroy();
      });
    }
  });
  context.after(() => relay.close());
  const client = await cluster.connect({}, `tcp://127.0.0.1:${await listen(relay)}`);

  const numbers = Array.from({ length: 5000 }, (_, number) => number);
  assert.deepEqual(await client.map("echo", numbers), numbers);
  const disconnectCountAfterCalls = disconnectCount;
  const large = randomBytes(limitBytes * 4);
  assert.ok(large.equals(await client.call<Buffer>("echo", large)));
  assert.ok(disconnectCountAfterCalls > 0 && disconnectCount > disconnectCountAfterCalls);
});

test("a waiting task causes a warning, and fails when the scheduler shuts down", async (context) => {
  const cluster = await startCluster(context);
  const warnings = new EventEmitter();
  const client = await cluster.connect({ onWarning: (text: string) => warnings.emit("warning", text) });
  const waiting = client.call("unknown_function");
  assert.match((await once(warnings, "warning"))[0], /no worker/);
  await stopProcess(cluster.scheduler, "SIGINT");
  await assert.rejects(waiting, { name: "DisconnectedError", message: /shut down/ });
  assert.throws(() => client.call("add"), DisconnectedError);
});

test("with an outside store small values work, and large ones fail with the reason", async (context) => {
  const directory = mkdtempSync(join(tmpdir(), "scaler-typescript-store-"));
  const cluster = await startCluster(context, "--storage", `file://${directory}`);
  context.after(() => rmSync(directory, { recursive: true, force: true }));
  const warnings: string[] = [];
  const client = await cluster.connect({ onWarning: (text: string) => warnings.push(text) });
  cluster.startWorker("conformance/worker.js", "any");
  assert.equal(await client.call("add", 1, 2), 3);
  const expectedError = {
    name: "StorageError",
    message: /only the built-in store, and this cluster has a file:\/\/ store/,
  };
  assert.match(warnings[0] ?? "", expectedError.message);
  await assert.rejects(client.call("echo", randomBytes(5000)), expectedError);
  const half = client.call("echo", randomBytes(3000));
  await assert.rejects(client.call("echo", [half, half]), expectedError);
});
