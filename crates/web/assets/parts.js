// The small pieces that several sections share.

import { h } from "./dom.js";
import { percent, size, sum } from "./format.js";

/** A word in a box. Its tone is `plain`, `simulated`, `warn` or `bad`. */
export const tag = (tone, text, title) => h(`span.tag.${tone}`, { title }, text);
export const heading = (title, note, ...more) => h("div.heading", h("h2", title), h("span.note", note), more);
export const empty = (...content) => h("p.empty", ...content);

/** A bar of `all`, filled from the left by `[kind, amount]` pairs. Its figures are always in text nearby. */
export function bar(all, parts, ...marks) {
  const fill = ([kind, amount]) => amount > 0 && h(`span.${kind}`, { style: `width:${percent(amount, all).toFixed(1)}%` });
  return h("span.bar", { "aria-hidden": "true" }, parts.map(fill), marks);
}

/** Where the memory of some cards is. What is free on a card that takes no lease is `withheld`, not available. */
export function memoryOf(nodes) {
  const cards = nodes.flatMap((node) =>
    node.cards.map((card) => {
      const unused = Math.max(0, card.leased_mib - card.used_mib);
      const free = Math.max(0, card.capacity_mib - card.used_mib - unused - card.outside_mib);
      const open = node.state === "up" && !node.driver_fault && card.state === "ready";
      return { ...card, unused, available: open ? card.available_mib : 0, withheld: open ? 0 : free };
    }),
  );
  const fields = ["capacity_mib", "used_mib", "unused", "outside_mib", "available", "withheld"];
  const [capacity, used, unused, outside, available, withheld] = fields.map((field) => sum(cards, field));
  return { capacity, used, unused, outside, available, withheld };
}

export function memoryBar(memory) {
  return bar(memory.capacity, ["used", "unused", "outside", "withheld"].map((kind) => [kind, memory[kind]]));
}

/** A legend's entry, with its figure. */
export function figure(kind, label, mib) {
  return h("span.figure", { key: kind }, h(`span.swatch.${kind}`), h("b", size(mib)), ` ${label}`);
}
