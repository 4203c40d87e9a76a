// Calls kernelserve from Node.js: stores a weight once, then multiplies by it twice.
//
//   npm install && node client.mjs [URL]
//
// KERNELSERVE_URL and KERNELSERVE_API_KEY are read as in the Python SDK.
import { decode, encode } from "@msgpack/msgpack";

const url = process.argv[2] ?? process.env.KERNELSERVE_URL ?? "http://127.0.0.1:8000";
const key = process.env.KERNELSERVE_API_KEY;

async function post(path, body) {
  const response = await fetch(url + path, {
    method: "POST",
    headers: {
      "Content-Type": "application/msgpack",
      ...(key && { Authorization: `Bearer ${key}` }),
    },
    body: encode(body),
  });
  const reply = decode(await response.arrayBuffer());
  if (!response.ok) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}

// A typed array is encoded as binary data.
const tensor = (shape, numbers) => ({ dtype: "float32", shape, data: Float32Array.from(numbers) });

// `data` is a view at any offset of the reply. A Float32Array needs alignment, hence the copy.
const numbers = ({ data }) => Array.from(new Float32Array(Uint8Array.from(data).buffer));

const { ref } = await post("/v1/tensors", tensor([3, 2], [1, -1, 2, -2, 3, 3]));

for (const row of [[1, 2, 3], [3, 2, 1]]) {
  const { outputs, timing, kernels } = await post("/v1/ops/matmul", {
    inputs: { x: tensor([1, 3], row), y: { ref } },
    attrs: { activation: "relu" },
  });
  const time = `${timing.total_us.toFixed(0)} µs, cache ${kernels[0].cache}`;
  console.log(`relu([${row}] · w) = [${numbers(outputs.out)}] in ${time}`);
}
