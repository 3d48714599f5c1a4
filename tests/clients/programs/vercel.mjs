// Two turns with Vercel's AI SDK and its default OpenAI provider. Prints what each turn showed.
import { createRequire } from "node:module";

const [installed, mode] = process.argv.slice(2);
const require = createRequire(`${installed}/`);
const { openai } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const weather = tool({
  description: "The weather in a city",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Sleet in ${city}.`,
});

const messages = [];
const turns = [];
for (const question of ["Oslo", "Bergen"]) {
  messages.push({ role: "user", content: question });
  const result = await (mode === "stream" ? streamText : generateText)({
    model: openai("finback"),
    messages,
    tools: { weather },
    stopWhen: stepCountIs(3),
    maxRetries: 0,
    experimental_telemetry: { isEnabled: false },
  });
  turns.push({ text: await result.text, reasoning: await result.reasoningText });
  messages.push(...(await result.response).messages);
}
console.log(JSON.stringify(turns));
