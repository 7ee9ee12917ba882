// Two turns of Vercel's AI SDK with its default OpenAI provider. drills/libraries.py runs this.
import { createRequire } from "node:module";

const [folder, baseURL, apiKey, modelName, question, followUp] = process.argv.slice(2);
const require = createRequire(`${folder}/`);
const { generateText, streamText } = require("ai");
const { createOpenAI } = require("@ai-sdk/openai");

let references = 0;
const counting = (url, options) => {
  references += JSON.parse(options.body).input.filter(({ type }) => type === "item_reference").length;
  return fetch(url, options);
};
const model = createOpenAI({ baseURL, apiKey, fetch: counting })(modelName);

const answers = [];
for (const ask of [generateText, streamText]) {
  const messages = [{ role: "user", content: question }];
  const first = await ask({ model, messages });
  messages.push(...(await first.response).messages, { role: "user", content: followUp });
  answers.push(await (await ask({ model, messages })).text);
}
console.log(JSON.stringify({ answers, references }));
