//! Programs from PyPI, which `tests/run` installs, on the stand-ins.

use serde_json::{Value, json};

use crate::harness::Host;

fn python() -> String {
    std::env::var("GPULEASE_TEST_PYTHON").expect("start this test with tests/run")
}

#[test]
#[ignore = "needs the Python packages that tests/run installs"]
fn the_real_gpustat_shows_the_simulated_cards_and_their_processes() {
    let host = Host::new(&[]);
    let _job = host.hold("--simulate 2x24G --mem 8G --gpu-ids 1", "mark pid alloc 0 4096");
    let shown = host.run(&format!("acquire --simulate 2x24G --mem 1G -- {} -m gpustat --json", python())).ok().stdout;
    let gpus = &serde_json::from_str::<Value>(&shown).unwrap()["gpus"];
    let ours: Value = serde_json::from_str(&host.run("status --simulate 2x24G --json").ok().stdout).unwrap();
    for (card, used) in [(0, 0), (1, 4096 + 300)] {
        let expected =
            [&ours["nodes"][0]["devices"][card]["uuid"], &json!("Simulated 24GB"), &json!(24576), &json!(used)];
        assert_eq!(["uuid", "name", "memory.total", "memory.used"].map(|field| &gpus[card][field]), expected);
    }
    let process = &gpus[1]["processes"][0];
    assert_eq!(
        [&process["pid"], &process["command"], &process["gpu_memory_usage"]],
        [&json!(host.marked("pid")), &json!("job"), &json!(4396)]
    );
    assert_eq!(gpus[0]["processes"], json!([]));
}
