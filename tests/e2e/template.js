// Builds a template with E2B's JavaScript SDK, on the node that test_templates.py provides.

import assert from "node:assert/strict";

import { BuildError, Sandbox, Template } from "e2b";

// Without these the SDK would talk to E2B's hosted service.
assert.ok(process.env.E2B_API_URL && process.env.E2B_SANDBOX_URL, "no node: run scripts/test");

const [image, username, password, fileContextPath] = process.argv.slice(2);
const template = (login) =>
  Template({ fileContextPath }).fromImage(image, login).copy("files/*", "copied").setEnvs({ A: "b" });

await assert.rejects(Template.build(template({ username, password: "wrong" }), "from-js"), BuildError);

const lines = [];
const built = await Template.build(template({ username, password }), "from-js", {
  memoryMB: 256,
  onBuildLogs: (entry) => lines.push(entry.message),
});
assert.ok(lines.includes("[1/2] COPY files/* copied"), lines.join("\n"));

const sandbox = await Sandbox.create(built.templateId);
const { stdout } = await sandbox.commands.run('echo "[$A] $(cat copied/a.txt)"', { timeoutMs: 0 });
assert.equal(stdout, "[] from js\n");
await sandbox.kill();
