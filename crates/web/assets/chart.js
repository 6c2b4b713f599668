// A card's memory over time, stacked as in its bar. Each layer is a box with the bar's own fill, clipped to its shape.

import { h } from "./dom.js";
import { duration, percent, size } from "./format.js";

const SPANS = [2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 40, 50, 60].map((minutes) => minutes * 60);

/** The seconds that every chart spans, so that they can be compared. */
export function timeSpan(histories) {
  const oldest = Math.max(0, ...histories.map((history) => history?.ages_seconds[0] ?? 0));
  return SPANS.find((span) => span >= oldest) ?? SPANS.at(-1);
}

/** Runs of `[x, y]` in percent, from the top left. A missing reading ends a run, and a level stretch keeps only its ends. */
function runs(samples, span, capacity, height) {
  const all = [[]];
  for (const [at, sample] of samples.entries()) {
    const run = all.at(-1);
    if (sample.missing) {
      if (run.length) all.push([]);
      continue;
    }
    const y = (100 - percent(height(sample), capacity)).toFixed(1);
    // A reading stands until the next one.
    for (const age of [sample.age, samples[at + 1]?.age ?? 0]) {
      if (run.at(-1)?.[1] === y && run.at(-2)?.[1] === y) run.pop();
      run.push([(100 - percent(age, span)).toFixed(2), y]);
    }
  }
  return all.filter((run) => run.length);
}

function layer(kind, lines) {
  const corners = lines.flatMap((run) => [[run[0][0], 100], ...run, [run.at(-1)[0], 100]]);
  return h(`div.layer.${kind}`, { style: `clip-path:polygon(${corners.map(([x, y]) => `${x}% ${y}%`).join()})` });
}

/** Shows the reading under the pointer. */
function point(event, samples, span) {
  const plot = event.currentTarget;
  const box = plot.getBoundingClientRect();
  const x = percent(event.clientX - box.left, box.width);
  const age = span * (1 - x / 100);
  const sample = samples.findLast((each) => each.age >= age);
  const known = sample && !sample.missing;
  const text = known ? `${size(sample.used)} used of ${size(sample.leased)}` : "no reading";
  plot.style.setProperty("--pointer", `${x}%`);
  plot.dataset.reading = `${duration(age)} ago: ${text}${known && sample.outside ? `\n${size(sample.outside)} outside` : ""}`;
}

export function chart(history, card, span) {
  const series = history?.cards[card.gpu];
  const samples = (series ? history.ages_seconds : []).map((age, at) => {
    const [leased, used, outside] = [series.leased_mib[at], series.used_mib[at], series.outside_mib[at]];
    return { age, leased, used, outside, missing: [leased, used, outside].includes(null) };
  });
  const known = samples.filter((sample) => !sample.missing);
  const axis = h("div.axis", h("span", `${duration(span)} ago`), h("span", "now"));
  if (!known.length) return h("div.chart", h("div.plot.blank", { key: "blank" }, "No readings"), axis);

  const shape = (height) => runs(samples, span, card.capacity_mib, height);
  const leased = shape((sample) => sample.leased);
  const peak = Math.max(...known.map((sample) => sample.used));
  const label = `Memory of GPU ${card.gpu} over the last ${duration(span)}. Leases used at most ${size(peak)}.`;
  const onpointer = (event) => point(event, samples, span);
  return h("div.chart",
    h("div.plot", { role: "img", "aria-label": label, onpointermove: onpointer, onpointerdown: onpointer },
      known.some((sample) => sample.outside) &&
        layer("outside", shape((sample) => sample.outside && Math.max(sample.leased, sample.used) + sample.outside)),
      layer("unused", leased),
      layer("used", shape((sample) => sample.used)),
      h("svg.layer", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        h("path", { d: leased.map((run) => `M${run.join(" ")}`).join("") }))),
    axis);
}
