import OpenAI from "openai";

const client = new OpenAI();
const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const tool = { name: "weather", description: "Gives a city's weather.", parameters };
const weather = (text) => `Rain in ${JSON.parse(text).city}`;
const history = [{ role: "user", content: "Do the work." }];

if (process.argv[2] === "chat") {
  const tools = [{ type: "function", function: { ...tool, function: weather } }];
  console.log(await client.chat.completions.runTools({ model: "m", messages: history, tools, stream: true }).finalContent());
} else {
  const tools = [{ type: "function", ...tool }];
  for (let turn = 0; turn < 8; turn++) {
    const { output } = await client.responses.stream({ model: "m", input: history, tools }).finalResponse();
    const calls = output.filter((item) => item.type === "function_call");
    if (!calls.length) {
      console.log(output.at(-1).content[0].text);
      break;
    }
    history.push(...output);
    for (const call of calls) {
      history.push({ type: "function_call_output", call_id: call.call_id, output: weather(call.arguments) });
    }
  }
}
