// Usage: node trace_processor.js FOLDER
//
// Runs the WebAssembly build of Perfetto's trace processor, from the FOLDER of a Perfetto UI. It
// reads a TraceProcessorRpcStream from standard input, and writes the answers to standard output.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], name));

// What the bundle expects of a web worker.
class XMLHttpRequest {
  open(method, url) {
    this.response = read(url);
  }
  send() {}
}
const worker = { XMLHttpRequest, WorkerGlobalScope: class {}, location: { href: "" } };
Object.assign(worker, { Uint8Array, TextDecoder, crypto, performance, setTimeout, self: worker });
worker.console = { log: console.error, warn: console.error, error: console.error };
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (bytes) => process.stdout.write(bytes) };
worker.onmessage({ data: port });
setTimeout(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
