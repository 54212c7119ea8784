// Calls the real adapter's `execute` once for each line of stdin, and prints what it gives.
// The context stays empty: with a task in it, the adapter would call a Paperclip server.
import { createInterface } from "node:readline";
import { execute } from "@agentic-engineering-agency/paperclip-adapter-omp/server";

const print = (value) => console.log(JSON.stringify(value));

for await (const line of createInterface({ input: process.stdin })) {
  const { config, sessionParams } = JSON.parse(line);
  const logs = { stdout: "", stderr: "" };
  const result = await execute({
    runId: "run-1",
    agent: { id: "agent-1", companyId: "company-1", name: "Ada" },
    runtime: { sessionId: null, sessionParams },
    context: {},
    config,
    onLog: async (stream, text) => void (logs[stream] += text),
    onSpawn: async ({ pid }) => print({ pid }),
  });
  print({ ...result, ...logs });
}
