// Takes runs with AG-UI's official client, which checks each event, and prints what it then holds.
import { HttpAgent } from "@ag-ui/client";

const [url, user, steps] = process.argv.slice(2);
const agent = new HttpAgent({ url, threadId: "t1", headers: { "x-user": user } });
const seen = [];
for (const step of JSON.parse(steps)) {
  const events = [];
  let error = null;
  if (step.state) agent.setState({ ...agent.state, ...step.state });
  for (const message of step.messages ?? []) agent.addMessage({ id: crypto.randomUUID(), ...message });
  const answer = ({ id }) => ({ interruptId: id, status: "resolved", payload: step.answer });
  const resume = step.answer && agent.pendingInterrupts.map(answer);
  await agent
    .runAgent({ resume, context: step.context }, { onEvent: ({ event }) => void events.push(event) })
    .catch((failure) => (error = failure.message));
  const { state, messages, pendingInterrupts } = agent;
  seen.push(structuredClone({ state, messages, interrupts: pendingInterrupts, events, error }));
}
console.log(JSON.stringify(seen));
