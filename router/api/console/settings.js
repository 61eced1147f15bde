// The choice of model and the Settings tab, read as fields of a chat request.

import { byId, fill } from "./dom.js";

export const settings = byId("settings").elements;

const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "The current weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

export const listsModel = (name) => [...byId("model").options].some(({ value }) => value === name);

export function showModels(names) {
  const [select, chosen] = [byId("model"), byId("model").value];
  if (names.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  // A model that has gone stays chosen, so that a chat never moves to another unnoticed.
  if (chosen && !names.includes(chosen)) return showModels([...names, chosen]);
  fill(select, names.map((name) => new Option(name, name, false, name === chosen)));
}

export function chatRequest(messages) {
  const [system, thinking, tools] = [settings.system.value, settings.thinking.value, givenTools()];
  return {
    model: byId("model").value,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: givenNumber(settings.temperature),
    max_tokens: givenNumber(settings.max_tokens),
    seed: givenNumber(settings.seed),
    tools: tools.length ? tools : undefined,
    tool_choice: tools.length ? givenChoice(messages) : undefined,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
  };
}

function givenNumber(input) {
  const name = input.labels[0].textContent.trim();
  if (!input.validity.valid) throw new Error(`${name}: ${input.validationMessage}`);
  if (Math.abs(input.valueAsNumber) > Number.MAX_SAFE_INTEGER) {
    throw new Error(`${name}: a browser would round this number. Give a smaller one.`);
  }
  return input.value === "" ? undefined : input.valueAsNumber;
}

/** After a result the model is free, as with a forced call it could never answer. */
function givenChoice(messages) {
  const choice = JSON.parse(settings.tool_choice.value);
  return messages.at(-1)?.role === "tool" && choice !== "none" ? "auto" : choice;
}

function showChoices(tools) {
  const names = tools.map((tool) => (tool.function ?? tool.custom)?.name).filter(Boolean);
  const choices = [
    ["Auto", "auto"],
    ["Required", "required"],
    ["None", "none"],
    ...names.map((name) => [`Call ${name}`, { type: "function", function: { name } }]),
  ];
  const chosen = settings.tool_choice.value;
  const option = (text, value) => new Option(text, value, false, value === chosen);
  fill(settings.tool_choice, choices.map(([text, choice]) => option(text, JSON.stringify(choice))));
}

/** A list of tools or a single one, each with or without its `{type, function}` wrapper. */
function givenTools() {
  try {
    const tools = [JSON.parse(settings.tools.value.trim() || "[]")].flat();
    const wrapped = (tool) => tool?.function || tool?.custom;
    return tools.map((tool) => (wrapped(tool) ? tool : { type: "function", function: tool }));
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

export function givenLayers() {
  const given = settings.layers.value.split(/[\s,]+/).filter(Boolean);
  if (given.some((layer) => !/^\d+$/.test(layer))) {
    throw new Error("Layers to inspect: give numbers from 0, such as 0, 8, 16.");
  }
  return given.length ? given.map(Number) : undefined;
}

byId("example-tool").addEventListener("click", () => {
  try {
    const others = givenTools().filter((tool) => tool.function?.name !== EXAMPLE_TOOL.function.name);
    settings.tools.value = JSON.stringify([...others, EXAMPLE_TOOL], null, 2);
    showChoices(givenTools());
  } catch (error) {
    fill(byId("composer-problem"), error.message);
  }
});

settings.tools.addEventListener("input", () => {
  try {
    showChoices(givenTools());
  } catch {
    // The choices stay as they are while the JSON is half typed.
  }
});
showChoices([]);
