// The hosts: every card of a few, or a tile for each of many and the cards of the one that is picked.

import { chart, timeSpan } from "./chart.js";
import { h } from "./dom.js";
import { count, size, whole } from "./format.js";
import { empty, figure, heading, memoryBar, memoryOf, tag } from "./parts.js";

// Past these, hosts are tiles, as in `gpulease status` they are lines.
const FEW_HOSTS = 4;
const FEW_CARDS = 24;

const HOST_NOTES = {
  down: "Its agent does not answer. Its leases stay charged, and these figures are the last that it gave.",
  drained: "It takes no new lease. Its jobs run on.",
};
const byName = new Intl.Collator("en", { numeric: true }).compare;
const tone = (state) => (state === "drained" || state === "stale" ? "warn" : "bad");

/** The worst that is wrong with a host, as a tone and a word or two; or null. */
function trouble(node) {
  if (node.state === "down") return { tone: "bad", text: "down" };
  if (node.driver_fault) return { tone: "bad", text: "driver fault" };
  if (node.state !== "up") return { tone: tone(node.state), text: node.state };
  const out = node.cards.filter((card) => card.state !== "ready");
  if (!out.length) return null;
  return { tone: out.some((card) => tone(card.state) === "bad") ? "bad" : "warn", text: `${count(out.length, "card")} out` };
}

/** Which hosts are listed, whether as tiles, and which of them show their cards. */
export function chooseHosts(overview, view) {
  const text = view.filter.toLowerCase();
  // A lease's cards read "a:0,1 b:2". The server has already filtered the leases.
  const leasing = new Set(overview.leases.flatMap((lease) => lease.cards.split(/[\s,;]+/).map((word) => word.split(":")[0])));
  const words = (node) => [node.name, trouble(node)?.text ?? "", ...node.cards.map((card) => card.model)];
  const named = text ? overview.nodes.filter((node) => words(node).some((word) => word.toLowerCase().includes(text))) : overview.nodes;
  const matching = named.length ? named : overview.nodes.filter((node) => leasing.has(node.name));
  const listed = matching.filter((node) => !view.onlyTroubled || trouble(node)).sort((a, b) => byName(a.name, b.name));
  const tiled = listed.length > FEW_HOSTS || (listed.length > 1 && listed.flatMap((node) => node.cards).length > FEW_CARDS);
  const troubled = matching.filter(trouble).length;
  return { listed, tiled, troubled, open: tiled ? listed.filter((node) => node.name === view.picked) : listed };
}

// Tiles are radio buttons, so that a thousand of them are one stop for Tab, and the arrow keys move among them.
function tile(node, view, change) {
  const memory = memoryOf([node]);
  const wrong = trouble(node);
  const title = `${node.name}: ${count(node.cards.length, node.simulated ? "simulated card" : "card")}, ${size(memory.available)} available`;
  return h("label.tile", { key: node.name, title, "data-host": node.name, "data-tone": wrong?.tone },
    h("input", { type: "radio", name: "host", checked: node.name === view.picked, onchange: () => change({ picked: node.name }) }),
    h("b", node.name),
    memoryBar(memory),
    h("span.line", h("span", wrong?.text ?? size(memory.available)), node.simulated && h("i", "sim")));
}

function cardPanel(node, card, history, span) {
  const memory = memoryOf([{ ...node, cards: [card] }]);
  const ready = card.state === "ready";
  // A host that is down or drained says so once, for all its cards.
  const reason = node.state === "up" || card.state === "unavailable" ? card.reason : null;
  return h("div.card", { key: card.gpu, "data-gpu": card.gpu },
    h("div.line",
      h("span.clipped", { title: card.model }, h("b", `GPU ${card.gpu}`), " ", h("span.note", card.model)),
      ready ? h("span.note", card.leases ? count(card.leases, "lease") : "no lease") : tag(tone(card.state), card.state)),
    h("div", h("b.value", size(memory.available)), h("span.note", ` available of ${size(memory.capacity)}`)),
    memoryBar(memory),
    chart(history, card, span),
    h("div.figures", figure("used", "used", memory.used), figure("unused", "leased, unused", memory.unused)),
    (memory.outside > 0 || Boolean(card.outsiders)) &&
      h("div.figures", figure("outside", card.outsiders ? `outside: ${card.outsiders}` : "outside", memory.outside)),
    reason ? h(`p.reason.${ready ? "warn" : tone(card.state)}`, reason) : null);
}

function hostPanel(node, history, span, close) {
  const style = `--cards:${Math.max(1, node.cards.length)}`;
  return h("article.panel.host", { key: node.name, "data-host": node.name, "data-state": node.state, style },
    h("header",
      h("h3", node.name),
      node.simulated && tag("simulated", "simulated"),
      node.state !== "up" && tag(tone(node.state), node.state),
      h("span.note", count(node.cards.length, "card")),
      close && h("button", { onclick: close }, "Close")),
    node.state in HOST_NOTES && h(`p.reason.${tone(node.state)}`, HOST_NOTES[node.state]),
    node.driver_fault ? h("p.reason.bad", h("b", "Driver fault: "), node.driver_fault) : null,
    h("div.cards", node.cards.map((card) => cardPanel(node, card, history, span))));
}

export function hosts(overview, histories, view, change) {
  const all = overview.nodes.length;
  if (!all) {
    return [heading("Hosts", ""), empty("No host has joined yet. Make a token with ", h("code", "gpulease token create --role agent"),
      ", and give it to ", h("code", "gpulease agent"), " on each GPU host.")];
  }
  const { listed, tiled, troubled, open } = chooseHosts(overview, view);
  const span = timeSpan(open.map((node) => histories.get(node.name)));
  const shown = listed.length < all ? `${whole(listed.length)} of ${whole(all)}` : whole(all);
  const onchange = (event) => change({ onlyTroubled: event.target.checked });
  return [
    heading("Hosts", tiled ? `${shown}, each with its available memory. Pick one for its cards.` : shown,
      (view.onlyTroubled || (tiled && troubled > 0)) &&
        h("label", h("input", { id: "only-troubled", type: "checkbox", checked: view.onlyTroubled, onchange }),
          ` Only the ${whole(troubled)} with trouble`)),
    !listed.length && empty("No host matches."),
    tiled && h("div.tiles", { key: "tiles", role: "radiogroup", "aria-label": "Hosts" }, listed.map((node) => tile(node, view, change))),
    h("div.open", { key: "open" },
      open.map((node) => hostPanel(node, histories.get(node.name), span, tiled && (() => change({ picked: null }))))),
  ];
}
