// A trainer in E2B's JavaScript SDK, with no retry of its own. It works until its input ends.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";

import { Sandbox } from "e2b";

// Without these the SDK would talk to E2B's hosted service.
assert.ok(process.env.E2B_API_URL && process.env.E2B_SANDBOX_URL, "no node: run scripts/test");

const options = { timeoutMs: 7_200_000 };
let over = false;
process.stdin.on("end", () => (over = true)).resume();

/** Adds a line to the guest's ledger, which must then hold each earlier one once. */
async function turn(sandbox, earlier) {
  const ledger = [...earlier, randomUUID()];
  await sandbox.files.write("note", ledger.at(-1));
  const script = 'echo "$(cat note)" >>ledger; cat ledger';
  const { stdout } = await sandbox.commands.run(script, { timeoutMs: 0 });
  assert.deepEqual(stdout.trim().split("\n"), ledger);
  assert.equal(await sandbox.files.read("note"), ledger.at(-1));
  return ledger;
}

let rollouts = 0;
do {
  const sandbox = await Sandbox.create(options);
  let ledger = await turn(sandbox, []);
  const [child] = await sandbox.fork({ count: 1, ...options });
  await turn(child, ledger);
  const { snapshotId } = await sandbox.createSnapshot();
  const copy = await Sandbox.create(snapshotId, options);
  await turn(copy, ledger);
  ledger = await turn(sandbox, ledger);
  assert.equal(await sandbox.pause(), true);
  await turn(await sandbox.connect(options), ledger);
  for (const { sandboxId } of [child, copy, sandbox]) {
    assert.equal(await Sandbox.kill(sandboxId), true);
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  rollouts += 1;
} while (!over);
console.log(`${rollouts} rollouts in JavaScript: no error`);
