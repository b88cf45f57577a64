// Usage: node node_client.mjs URL SCENARIO SQL [VALUE...]. Prints all that the driver returned, as JSON.
import pg from "pg";
import Cursor from "pg-cursor";

const [url, scenario, text, ...values] = process.argv.slice(2);
const client = new pg.Client(url);
const shown = ({ command, rowCount, fields, rows }) => ({ command, rowCount, fields, rows });

async function readCursor(batches) {
  const cursor = client.query(new Cursor(text, values));
  const read = [];
  while (read.length < batches && read.at(-1)?.length !== 0) read.push(await cursor.read(7));
  await cursor.close();
  return read;
}

const scenarios = {
  query: async () => [await client.query(text, values)].flat().map(shown),
  async named() {
    const run = async () => shown(await client.query({ name: "report", text, values }));
    return [await run(), await run()];
  },
  async transaction() {
    await client.query("BEGIN");
    const result = await scenarios.query();
    return [result, shown(await client.query("COMMIT"))];
  },
  cursor: () => readCursor(Infinity),
  abandonedCursor: async () => [await readCursor(1), await scenarios.query()],
  async route() {
    await scenarios.query();
    return (await client.query("SHOW pgwide.last_route")).rows;
  },
};

await client.connect();
try {
  console.log(JSON.stringify(await scenarios[scenario]()));
} finally {
  await client.end();
}
