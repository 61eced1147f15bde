// Reads /metrics, and turns two readings into rates and quantiles over the time between them.

const SAMPLE = /^(\w+)(?:\{(.*)\})? (\S+)/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** Totals over all labels, by name. A histogram's `buckets` go from upper bound to count. */
export function readMetrics(text, at) {
  const totals = new Map();
  const buckets = new Map();
  const add = (map, key, value) => map.set(key, (map.get(key) ?? 0) + Number(value));
  for (const line of text.split("\n")) {
    const [, name, labels = "", value] = SAMPLE.exec(line) ?? [];
    if (name?.endsWith("_bucket")) {
      const [, , bound] = [...labels.matchAll(LABEL)].find(([, label]) => label === "le");
      if (!buckets.has(name)) buckets.set(name, new Map());
      add(buckets.get(name), bound === "+Inf" ? Infinity : Number(bound), value);
    } else if (name) add(totals, name, value);
  }
  return { at, totals, buckets };
}

export const rateOf = (name) => (before, now) => {
  const growth = (now.totals.get(name) ?? 0) - (before.totals.get(name) ?? 0);
  return growth < 0 ? null : growth / (now.at - before.at); // Below zero, the server restarted.
};

export const levelOf = (name) => (_, now) => now.totals.get(name) ?? 0;

/** As Prometheus estimates it: in a straight line through the bucket that holds the rank. */
export const quantileOf = (name, share) => (before, now) => {
  const earlier = before.buckets.get(`${name}_bucket`);
  const counts = [...(now.buckets.get(`${name}_bucket`) ?? [])]
    .map(([bound, count]) => [bound, count - (earlier?.get(bound) ?? 0)])
    .sort(([a], [b]) => a - b);
  const rank = share * counts.at(-1)?.[1];
  if (!(rank > 0)) return null;
  const place = counts.findIndex(([, count]) => count >= rank);
  const [[low, below], [high, within]] = [counts[place - 1] ?? [0, 0], counts[place]];
  return high === Infinity ? low : low + ((high - low) * (rank - below)) / (within - below);
};
