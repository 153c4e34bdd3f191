// E2B's JavaScript SDK with only a key and a domain, against the node that test_proxy.py provides.

import assert from "node:assert/strict";
import dns from "node:dns";
import { once } from "node:events";
import { test } from "node:test";

import { Sandbox } from "e2b";

// Without it the SDK would talk to E2B's hosted service.
assert.match(process.env.E2B_DOMAIN ?? "", /\.test:\d+$/, "no node: run scripts/test");

// Stands in for a wildcard record.
const lookup = dns.lookup;
dns.lookup = (_, ...rest) => lookup("127.0.0.1", ...rest);

test("the API, the agent and the guest's servers answer at their own names", async (t) => {
  const sandbox = await Sandbox.create("servers", { lifecycle: { onTimeout: "pause", autoResume: true } });
  t.after(() => sandbox.kill());
  assert.equal((await sandbox.commands.run("printf hello | tee greeting")).stdout, "hello");
  assert.equal(await (await fetch(await sandbox.downloadUrl("greeting"))).text(), "hello");

  await sandbox.pause();
  for (const port of [8000, 8001]) {
    const socket = new WebSocket(`wss://${sandbox.getHost(port)}/`, "echo");
    socket.onerror = () => assert.fail("the WebSocket failed");
    await once(socket, "open");
    socket.send("ping");
    const [message] = await once(socket, "message");
    assert.deepEqual([socket.protocol, message.data], ["echo", "ping"]);
    socket.onerror = null;
    socket.close();
  }
  assert.equal((await sandbox.getInfo()).state, "running");
});
