// E2B's JavaScript SDK against a node, which test_javascript.py provides.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import {
  AuthenticationError,
  CommandExitError,
  FileNotFoundError,
  Sandbox,
  SandboxNotFoundError,
} from "e2b";

// Without these the SDK would talk to E2B's hosted service.
assert.ok(process.env.E2B_API_URL && process.env.E2B_SANDBOX_URL, "no node: run scripts/test");

const timeoutMs = 900_000;

async function create(t, template = "base", options = {}) {
  const sandbox = await Sandbox.create(template, { timeoutMs, ...options });
  t.after(() => sandbox.kill());
  return sandbox;
}

async function output(sandbox, command) {
  return (await sandbox.commands.run(command)).stdout.trim();
}

async function until(condition) {
  while (!(await condition())) await sleep(50);
}

test("a process and its memory survive a pause and continue in each fork", async (t) => {
  const parent = await create(t);
  await output(parent, "mkfifo ask answer");
  const counter = "for ((n = 1; ; n++)); do cat ask; echo $n >answer; done";
  await (await parent.commands.run(counter, { background: true, timeoutMs: 0 })).disconnect();
  const count = (sandbox) => output(sandbox, ": >ask; head -n 1 answer");
  assert.equal(await count(parent), "1");

  assert.equal(await parent.pause(), true);
  assert.equal(await parent.pause(), false);
  assert.equal(await parent.isRunning(), false);
  await parent.connect({ timeoutMs });
  assert.equal(await count(parent), "2");

  const children = await parent.fork({ count: 2, timeoutMs });
  assert.equal(children.length, 2);
  for (const child of children) {
    assert.ok(child instanceof Sandbox, child);
    t.after(() => child.kill());
    assert.equal(await count(child), "3");
    assert.equal(await child.files.exists("mine"), false);
    await child.files.write("mine", child.sandboxId);
  }
  assert.equal(await count(parent), "3");
});

test("a named snapshot starts sandboxes until it is deleted", async (t) => {
  const source = await create(t);
  await source.files.write("prepared", "yes");
  const { snapshotId } = await source.createSnapshot({ name: "from-js" });
  const copy = await create(t, snapshotId);
  assert.equal(await copy.files.read("prepared"), "yes");
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), false);
});

test("an expired sandbox is paused, and found by its metadata", async (t) => {
  const metadata = { "k y": "a&b=c" };
  await create(t);
  const sandbox = await create(t, "base", { metadata, timeoutMs: 1000 });
  await until(async () => (await sandbox.getInfo()).state === "paused");
  const found = await Sandbox.list({ query: { metadata } }).nextItems();
  assert.deepEqual(
    found.map((info) => info.sandboxId),
    [sandbox.sandboxId],
  );
});

test("commands stream output, take input and report failure", async (t) => {
  const sandbox = await create(t);
  let streamed = "";
  const cat = await sandbox.commands.run("cat", {
    background: true,
    stdin: true,
    onStdout: (text) => (streamed += text),
  });
  await sandbox.commands.sendStdin(cat.pid, "héllo\n");
  await until(() => streamed === "héllo\n");
  await sandbox.commands.closeStdin(cat.pid);
  assert.equal((await cat.wait()).exitCode, 0);

  await assert.rejects(sandbox.commands.run("echo why >&2; exit 7"), (error) => {
    assert.ok(error instanceof CommandExitError);
    assert.deepEqual([error.exitCode, error.stderr], [7, "why\n"]);
    return true;
  });
});

test("a terminal has the size it was given", async (t) => {
  const sandbox = await create(t);
  let screen = "";
  const onData = (bytes) => (screen += Buffer.from(bytes).toString());
  const shell = await sandbox.pty.create({ cols: 100, rows: 30, onData });
  await sandbox.pty.sendInput(shell.pid, Buffer.from("stty size; exit\n"));
  await shell.wait();
  assert.match(screen, /30 100/);
});

test("binary files are written, listed, moved and removed", async (t) => {
  const { files } = await create(t);
  const bytes = Uint8Array.from({ length: 1 << 20 }, (_, index) => index % 251);
  await files.write("a dir/first", bytes.buffer);
  await files.rename("a dir/first", "a dir/second");
  assert.deepEqual(await files.read("a dir/second", { format: "bytes" }), bytes);
  assert.deepEqual(
    (await files.list("a dir")).map((entry) => [entry.name, entry.size]),
    [["second", bytes.length]],
  );
  await files.remove("a dir");
  await assert.rejects(files.read("a dir/second"), FileNotFoundError);
});

test("refusals arrive as the SDK's own errors", async () => {
  await assert.rejects(Sandbox.create("base", { apiKey: "e2b_wrong" }), AuthenticationError);
  await assert.rejects(Sandbox.connect("nonesuch"), SandboxNotFoundError);
  assert.equal(await Sandbox.kill("nonesuch"), false);
});
