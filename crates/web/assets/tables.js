// The queue, the leases and the users.

import { h } from "./dom.js";
import { duration, ordinal, percent, size, whole } from "./format.js";
import { bar, empty, heading, tag } from "./parts.js";

// A pause between kernels is not worth a reader's eye; ten minutes is.
const LONG_IDLE_SECONDS = 600;

/** A column is `[title, class, cell]`. On a phone each row becomes a block, and each cell shows its `data-title`. */
function table(rows, key, columns) {
  const cells = (row) => columns.map(([title, kind, cell]) => h(`td.${kind}`, { "data-title": title }, cell(row)));
  return h("div.panel.rows",
    h("table",
      h("thead", h("tr", columns.map(([title, kind]) => h(`th.${kind}`, { scope: "col" }, title)))),
      h("tbody", rows.map((row) => h("tr", { key: row[key], "data-key": row[key] }, cells(row))))));
}

const owner = (row) => [row.user, row.project ? h("span.note", ` ${row.project}`) : null];
const job = (row, ...tags) => [h("b", { title: row.name }, row.name || "unnamed"), tags.map((each) => each && [" ", each])];
const id = (row) => h("code", row.id);

function meter(picture, used, all) {
  return h("span.meter", picture, h("span", h("b", used), h("span.note", ` of ${all}`)));
}

export function queue({ queue: rows, waiting_count: all }, filter) {
  if (!rows.length) return [heading("Queue", ""), empty(filter ? "No waiter matches." : "Nobody is waiting.")];
  return [
    heading("Queue", all > rows.length ? `the first ${rows.length} of ${whole(all)}` : whole(all)),
    table(rows, "id", [
      ["Job", "lead", (row) => job(row, row.priority !== "normal" && tag("plain", `${row.priority} priority`))],
      ["Lease", "short", id],
      ["User", "text", owner],
      ["Place", "short", (row) => (row.place ? ordinal(row.place) : "–")],
      ["Wants", "text", (row) => row.wants],
      ["Waited", "number", (row) => duration(row.waited_seconds)],
      ["Why it waits", "wide", (row) => row.reason ?? "–"],
    ]),
  ];
}

function leaseTags(lease) {
  return [
    lease.state !== "running" && tag("plain", lease.state),
    lease.used_mib > lease.budget_mib && tag("bad", "over budget"),
    lease.state === "running" && !lease.guarded && tag("plain", "unguarded", "Its budget is watched, not enforced"),
  ];
}

function leaseUse({ used_mib: used, budget_mib: budget, peak_mib: peak }) {
  const mark = peak > 0 && h("span.peak", { style: `left:${percent(peak, budget).toFixed(1)}%` });
  return meter(bar(budget, [["used", used], ["unused", budget - used]], mark), size(used), size(budget));
}

function idle({ idle_seconds: seconds }) {
  if (!seconds) return "–";
  return seconds >= LONG_IDLE_SECONDS ? tag("warn", duration(seconds)) : duration(seconds);
}

export function leases({ leases: rows, lease_count: all }, filter) {
  if (!rows.length) {
    const hint = ["No lease is held. Take one with ", h("code", "gpulease acquire --mem 8G -- python train.py")];
    return [heading("Leases", ""), empty(filter ? "No lease matches." : hint)];
  }
  return [
    heading("Leases", all > rows.length ? `the largest ${rows.length} of ${whole(all)}. Filter to find the others.` : whole(all)),
    table(rows, "id", [
      ["Job", "lead", (row) => job(row, ...leaseTags(row))],
      ["Lease", "short", id],
      ["User", "text", owner],
      ["Cards", "text", (row) => row.cards],
      ["Used of budget", "wide", leaseUse],
      ["Peak", "number", (row) => size(row.peak_mib)],
      ["Time", "number", (row) => [duration(row.age_seconds), row.limit_seconds ? h("span.note", ` of ${duration(row.limit_seconds)}`) : null]],
      ["Idle", "number", idle],
    ]),
  ];
}

export function users({ users: rows }, filter) {
  if (!rows.length) return [heading("Users", ""), empty(filter ? "No user matches." : "Nobody has held a lease in the last 7 days.")];
  // Every bar of a column is on one scale, so that users can be compared.
  const share = (used, leased, text) => {
    const most = Math.max(...rows.map((row) => row[leased]));
    return (row) => meter(bar(most, [["used", row[used]], ["unused", row[leased] - row[used]]]), text(row[used]), text(row[leased]));
  };
  return [
    heading("Users", ""),
    table(rows, "user", [
      ["User", "lead", (row) => h("b", row.user)],
      ["Leases", "number", (row) => whole(row.leases)],
      ["GPUs", "number", (row) => whole(row.gpus)],
      ["Waiting", "number", (row) => whole(row.waiting)],
      ["Used of leased, now", "wide", share("used_mib", "leased_mib", size)],
      ["GiB-hours used of leased, last 7 days", "wide", share("used_gib_hours", "leased_gib_hours", (hours) => (hours < 100 ? hours.toFixed(1) : whole(hours)))],
    ]),
  ];
}
