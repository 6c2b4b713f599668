//! `status --json`. Fields may be added here, and none changed.

use gpulease_core::{DeviceStatus, Lease, Memory, NodeStatus, WallTime};
use serde_json::{Value, json};

use super::Status;

pub(super) fn status(status: &Status) -> Value {
    let server = json!({
        "node": status.host.node,
        "user": status.host.user,
        "pid": status.server_pid,
        "version": status.host.version,
        "shared": status.shared,
    });
    let nodes: Vec<Value> = status.nodes.iter().map(node).collect();
    let leases: Vec<Value> = status.leases.iter().map(lease).collect();
    json!({ "server": server, "nodes": nodes, "leases": leases })
}

fn node(node: &NodeStatus) -> Value {
    json!({
        "name": node.name,
        "state": if node.up { "up" } else { "down" },
        "simulated": node.simulated,
        "driver_fault": node.driver_fault,
        "devices": node.devices.iter().map(device).collect::<Value>(),
    })
}

fn device(card: &DeviceStatus) -> Value {
    let holders =
        card.holders.iter().map(|it| json!({ "lease": it.lease, "budget_mib": it.budget, "charged_mib": it.charged }));
    let outsiders = (card.outsiders.iter()).map(
        |it| json!({ "pid": it.pid, "user": it.user, "name": it.name, "used_mib": it.used, "compute": it.compute }),
    );
    json!({
        "uuid": card.device.uuid,
        "index": card.device.index,
        "model": card.device.model,
        "state": card.state.as_str(),
        "reason": card.state.reason(),
        "total_mib": card.device.total,
        "capacity_mib": card.capacity,
        "leased_mib": card.leased,
        "outside_mib": card.outside,
        "available_mib": card.available,
        "attributable": card.attributable,
        "single_process": card.single_process,
        "holders": holders.collect::<Value>(),
        "outsiders": outsiders.collect::<Value>(),
    })
}

fn lease(lease: &Lease) -> Value {
    let request = &lease.ticket.request;
    let (mem, asked) = match request.memory {
        Memory::Mib(size) => (format!("{}M", size.0), Some(size)),
        Memory::Share(share) => (format!("{}%", f64::from(share) / 100.0), None),
        Memory::All => ("all".to_owned(), None),
    };
    let devices = lease.seats.iter().map(|seat| {
        json!({
            "node": seat.node,
            "uuid": seat.uuid,
            "index": seat.index,
            "budget_mib": seat.budget,
            "used_mib": seat.used,
            "peak_mib": seat.peak,
        })
    });
    json!({
        "id": lease.id(),
        "state": lease.state.as_str(),
        "user": lease.ticket.owner.name,
        "name": request.name,
        "mem": mem,
        "mem_mib": lease.seats.iter().map(|seat| seat.budget).min().or(asked),
        "gpus": request.gpus,
        "devices": devices.collect::<Value>(),
        "created_at": timestamp(lease.ticket.created_at),
        "started_at": lease.started_at.and_then(timestamp),
        "ends_by": lease.ends_by().and_then(timestamp),
    })
}

/// RFC 3339, in UTC.
fn timestamp(time: WallTime) -> Option<String> {
    Some(jiff::Timestamp::from_second((time.0 / 1000) as i64).ok()?.to_string())
}
