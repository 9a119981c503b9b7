// Runs under Node and in a page alike.

const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());

/** Loads an export with its own laya.js, and puts each request, a line of JSON, to it. */
export async function ask(folder, options, lines, onlyRows) {
  const laya = await import(`${folder}laya.js`);
  const warnings = [];
  const agent = await laya.load(folder, { ...options, onWarning: (it) => warnings.push(it) });
  const [loadWarnings, outcomes] = [warnings.splice(0), []];
  for (const line of lines) {
    const { state, questions, kwargs = [] } = Object.fromEntries(laya.parseJSON(line));
    const settings = Object.fromEntries([...kwargs].map(([key, it]) => [camelCase(key), it]));
    try {
      const result = onlyRows ? null : await agent.predict(state, questions, settings);
      outcomes.push({ result, warnings: [...warnings], rows: agent.rows(state, questions, settings) });
    } catch (error) {
      if (!(error instanceof laya.LayaError)) throw error;
      outcomes.push({ refusal: error.message });
    }
    warnings.length = 0;
  }
  await agent.release();
  const { backend, backendReason: reason } = agent;
  return JSON.stringify({ backend, reason, warnings: loadWarnings, outcomes });
}
