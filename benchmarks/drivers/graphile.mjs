// Drives Graphile Worker. The orders and their replies are those of base.py.

import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as pause } from "node:timers/promises";

const [home, connectionString, log] = process.argv.slice(2);
const require = createRequire(join(home, "index.js"));
const { Logger, makeWorkerUtils, run, runMigrations } = require("graphile-worker");

const BATCH = 1000;
const PAD = "x".repeat(78);
const logger = new Logger(() => (level, message) => {
  if (level === "error") console.error(message);
});

// The clock is the machine's, so that a producer's times compare with a worker's.
const now = () => Number(process.hrtime.bigint()) / 1e9;
const runs = [];
let utils, runner;
let watched = 0;

const payload = (n) => ({ n, pad: PAD });
const key = (jobs, n) => (jobs.lanes ? `${jobs.prefix}-${n % jobs.lanes}` : undefined);
const enqueue = (jobs, n) => utils.addJob("job", payload(n), { queueName: key(jobs, n) });

// It runs a key's jobs by runAt, which a batch would otherwise share.
const longAgo = Date.now() - 86_400_000;
const spec = (jobs, n) => ({
  identifier: "job",
  payload: payload(n),
  ...(jobs.lanes && { queueName: key(jobs, n), runAt: new Date(longAgo + n) }),
});

const orders = {
  async install() {
    await runMigrations({ connectionString, logger });
  },

  async connect() {
    utils = await makeWorkerUtils({ connectionString, logger });
  },

  async load({ jobs, limit }) {
    const began = now();
    let count = 0;
    while (count < jobs.count && now() - began < limit) {
      const length = Math.min(BATCH, jobs.count - count);
      await utils.addJobs(Array.from({ length }, (_, i) => spec(jobs, jobs.first + count + i)));
      count += length;
    }
    return { count, seconds: now() - began };
  },

  async call({ first, callers, seconds }) {
    const began = now();
    let count = 0;
    const caller = async () => {
      do await enqueue({}, first + count++);
      while (now() - began < seconds);
    };
    await Promise.all(Array.from({ length: callers }, caller));
    return { count, seconds: now() - began };
  },

  async pace({ jobs, interval }) {
    const began = now();
    const sent = [];
    for (let i = 0; i < jobs.count; i++) {
      await pause(Math.max(began + i * interval - now(), 0) * 1000);
      sent.push(now());
      await enqueue(jobs, jobs.first + i);
    }
    return sent;
  },

  async start({ sleep, keyed, watched_from, options }) {
    const oneSlot = options.concurrency === 1;
    const job = async ({ n }) => {
      const started = now();
      if (sleep) await pause(sleep * 1000);
      runs.push(n, started, now());
      if (n >= watched_from) watched++;
    };
    runner = await run({
      logger,
      noHandleSignals: true,
      taskList: { job },
      parsedCronItems: [],
      preset: {
        worker: {
          connectionString,
          concurrentJobs: oneSlot ? 1 : 24,
          maxPoolSize: 25,
          // With a local queue, jobs of one key overlap.
          localQueue: { size: keyed || oneSlot ? -1 : 500 },
          completeJobBatchDelay: 0,
          failJobBatchDelay: 0,
        },
      },
    });
  },

  async wait({ count, limit }) {
    const deadline = now() + limit;
    while (watched < count && now() < deadline) await pause(4);
    return { handled: runs.length / 3, watched };
  },

  async stop() {
    await runner.stop();
    writeFileSync(log, new Float64Array(runs));
    return { megabytes: process.resourceUsage().maxRSS / 1000 };
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [order, given] = JSON.parse(line);
  console.log(JSON.stringify((await orders[order](given)) ?? null));
}
process.exit(0);
