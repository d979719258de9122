// Drives one thread with AG-UI's official client, which checks each stream against the protocol.
// Arguments: the folder with node_modules, and JSON of {url, token, steps}.
import { createRequire } from "node:module";

const { HttpAgent } = createRequire(`${process.argv[2]}/`)("@ag-ui/client");
const { url, token, steps } = JSON.parse(process.argv[3]);

async function take(agent, step) {
  const seen = { events: [] };
  if (step.say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: step.say });
  const resume = step.resume && agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...step.resume }));
  const onEvent = ({ event }) => {
    seen.events.push(event);
    if (step.abort && event.name === "treadle.progress") agent.abortRun();
  };
  try {
    await agent.runAgent(resume ? { resume } : {}, { onEvent });
  } catch (error) {
    seen.error = error.message;
  }
  return { ...seen, messages: structuredClone(agent.messages) };
}

const agent = new HttpAgent({ url, headers: { Authorization: `Bearer ${token}` } });
const results = [];
for (const step of steps) results.push(await take(agent, step));
console.log(JSON.stringify(results));
