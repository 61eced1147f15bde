// Small charts of the whole cluster, over the minutes since the page was opened.

import { byId, duration, el, figure, fill, svg } from "./dom.js";
import { levelOf, quantileOf, rateOf, readMetrics } from "./metrics.js";

const WINDOW_S = 10; // What each point sums up.
const SPAN_S = { least: 60, most: 300 };
const PLOT = { width: 300, height: 48, margin: 2 };

const latency = (name) => ({
  format: duration,
  lines: { median: quantileOf(name, 0.5), p95: quantileOf(name, 0.95) },
});

const CHARTS = {
  "Tokens a second": {
    format: figure,
    lines: {
      generated: rateOf("tokenyard_generated_tokens_total"),
      prompt: rateOf("tokenyard_prompt_tokens_total"),
    },
  },
  Sequences: {
    format: figure,
    lines: {
      running: levelOf("tokenyard_running_sequences"),
      waiting: levelOf("tokenyard_waiting_sequences"),
    },
  },
  "Time to first token": latency("tokenyard_time_to_first_token_seconds"),
  "Time between tokens": latency("tokenyard_inter_token_seconds"),
};

let readings = [];

export function chartMetrics(text) {
  const now = readMetrics(text, performance.now() / 1000);
  readings = [...readings.filter(({ at }) => now.at - at <= SPAN_S.most), now];
  // A reading with no other shortly before it, as after a time in the background, makes a gap.
  const windows = readings.map((end) => [readings.find(({ at }) => end.at - at <= WINDOW_S), end]);
  const span = Math.max(SPAN_S.least, now.at - readings[0].at);
  const across = ({ at }) => PLOT.width * (1 - (now.at - at) / span);
  const charts = Object.entries(CHARTS).map(([title, { format, lines }]) => {
    const series = Object.entries(lines).map(([name, measure]) => ({
      name,
      points: windows.map(([start, end]) => ({
        x: across(end),
        value: start === end ? null : measure(start, end),
      })),
    }));
    return chart(title, format, series, span);
  });
  fill(byId("charts"), charts);
}

function chart(title, format, series, span) {
  const peak = Math.max(...series.flatMap(({ points }) => points.map(({ value }) => value ?? 0)));
  const legend = series.map(({ name, points }, at) => {
    const { value } = points.at(-1);
    return el(`span.line${at}`, {}, el("b", {}, value === null ? "–" : format(value)), ` ${name}`);
  });
  const lines = series.map(({ points }, at) =>
    svg("path", { class: `line${at}`, d: trace(points, peak || 1) }),
  );
  const frame = { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, preserveAspectRatio: "none" };
  return el(
    "figure.card",
    { "aria-label": title },
    el("figcaption", {}, title, el("span.hint", {}, peak ? `peak ${format(peak)}` : "")),
    el("div.legend", {}, legend),
    svg("svg", { ...frame, "aria-hidden": true }, lines.reverse()),
    el("div.axis.hint", {}, el("span", {}, `${Math.round(span)} s ago`), el("span", {}, "now")),
  );
}

function trace(points, peak) {
  const { height, margin } = PLOT;
  const steps = points.map(({ x, value }, at) => {
    if (value === null) return "";
    const place = `${x},${height - margin - ((height - 2 * margin) * value) / peak}`;
    // The "h0" draws a point that stands alone.
    return (points[at - 1]?.value ?? null) === null ? `M${place}h0` : `L${place}`;
  });
  return steps.join("");
}
