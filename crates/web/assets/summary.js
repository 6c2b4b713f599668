// The whole fleet in a few figures. The filter does not apply to its memory, hosts and cards.

import { h } from "./dom.js";
import { duration, percent, size, sum, whole } from "./format.js";
import { figure, memoryBar, memoryOf } from "./parts.js";

function stat(id, label, value, note, troubled = false) {
  return h("div.panel.stat", { id }, h("span.label", label), h("b.value", value), h(troubled ? "span.alarm" : "span.note", note));
}

/** "2 down, 1 drained": how many of `states` are other than `good`. */
function exceptions(states, good) {
  const counts = new Map();
  for (const state of states) if (state !== good) counts.set(state, (counts.get(state) ?? 0) + 1);
  return [...counts].map(([state, number]) => `${whole(number)}\u00a0${state}`).join(", ");
}

function census(id, label, states, good) {
  const others = exceptions(states, good);
  return stat(id, label, whole(states.length), others || (states.length ? `all ${good}` : "none yet"), Boolean(others));
}

export function summary(overview, filter) {
  const { nodes, queue } = overview;
  const memory = memoryOf(nodes);
  const hostStates = nodes.map((node) => (node.driver_fault && node.state === "up" ? "faulty" : node.state));
  const cardStates = nodes.flatMap((node, at) =>
    node.cards.map((card) => (hostStates[at] === "up" && card.state === "ready" ? "ready" : "not ready")),
  );
  const leased = sum(nodes.flatMap((node) => node.cards), "leased_mib");
  const longest = Math.max(0, ...queue.map((waiter) => waiter.waited_seconds));
  const waits = queue.length ? `longest ${duration(longest)}${overview.waiting_count > queue.length ? "+" : ""}` : "nobody waits";
  const matching = filter && "match the filter";
  return [
    h("div.panel.stat", { id: "fleet-memory" },
      h("span.label", "GPU memory"),
      h("span", h("b.value", size(memory.available)), h("span.note", ` available of ${size(memory.capacity)}`)),
      memoryBar(memory),
      h("div.figures",
        figure("used", "used", memory.used),
        figure("unused", "leased but unused", memory.unused),
        figure("outside", "outside any lease", memory.outside),
        memory.withheld > 0 && figure("withheld", "out of service", memory.withheld))),
    census("host-count", "Hosts", hostStates, "up"),
    census("card-count", "Cards", cardStates, "ready"),
    stat("lease-count", "Leases", whole(overview.lease_count), matching || `${whole(percent(leased, memory.capacity))}% of memory`),
    stat("waiting-count", "Waiting", whole(overview.waiting_count), matching || waits),
  ];
}
