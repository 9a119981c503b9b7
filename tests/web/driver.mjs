// Does for the tests what needs JavaScript. Each line of input is a call, `[name, ...arguments]`,
// and each line of output is `{ value }` or `{ error }`.

import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const FLAGS = [
  "--disable-quic",
  "--disable-background-networking",
  "--disable-component-update",
  // A WebGPU that is emulated on the CPU.
  "--enable-unsafe-webgpu",
  "--use-webgpu-adapter=swiftshader",
  "--enable-unsafe-swiftshader",
];
let browser, page, requests;

const calls = {
  node: (expression) => (0, eval)(expression),

  /** Opens a page in place of the last, after running `script` in it. */
  async open(executablePath, url, script, settings) {
    browser ??= await chromium.launch({ executablePath, args: FLAGS });
    await page?.context().close();
    const context = await browser.newContext(settings);
    context.setDefaultTimeout(180_000); // Shaders compile slowly on a busy CPU.
    requests = [];
    context.on("request", (request) => requests.push(request.url()));
    page = await context.newPage();
    await page.addInitScript(script);
    await page.goto(url);
  },

  async page(method, ...parameters) {
    const value = await page[method](...parameters);
    return method.startsWith("wait") ? null : value;
  },

  requests: () => requests,
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...parameters] = JSON.parse(line);
  try {
    console.log(JSON.stringify({ value: (await calls[name](...parameters)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ error: `${error.name}: ${error.message}` }));
  }
}
await browser?.close();
process.exit();
