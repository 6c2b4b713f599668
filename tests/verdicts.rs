//! Whose fault an out-of-memory was, as the wrapper and `why` say it.

use serde_json::{Value, json};

use crate::guard::allocators;
use crate::harness::{Host, Running};
use crate::messages::{steady, transcript};

fn with_context(cards: &[u64]) -> Host {
    let host = Host::new(cards);
    host.set("context", "400");
    host
}

fn with_why(host: &Host, job: Running) -> String {
    let finished = job.finish();
    let id = host.json("result")["lease"].as_str().unwrap().to_owned();
    steady(
        host,
        &format!("{}[exit {}]\n\n{}", finished.stderr, finished.code, host.run(&format!("why {id}")).ok().stdout),
    )
}

#[test]
fn its_own_budget() {
    let host = with_context(&[24564]);
    let _neighbour = host.hold("--mem 8G", "");
    let lines = [
        "gpulease acquire --mem 8G -- job alloc 0 7400 alloc 0 1024",
        "gpulease why",
        "gpulease acquire --mem 8G -q -- job alloc 0 20000",
    ];
    insta::assert_snapshot!(transcript(&host, &lines));
    let why: Value = serde_json::from_str(&host.run("why --json").ok().stdout).unwrap();
    let expected = json!({
        "cause": "budget", "index": 0, "budget_mib": 8192, "held_mib": 400, "overhead_mib": 400, "asked_mib": 20000, "culprits": [],
    });
    assert_eq!((&why["lease"]["out_of_memory"], &why["lease"]["exit_code"]), (&expected, &json!(3)));
}

#[test]
fn a_card_too_small_with_none_larger() {
    let host = with_context(&[16384]);
    insta::assert_snapshot!(transcript(&host, &["gpulease acquire -- job alloc 0 15000 alloc 0 1024", "gpulease why"]));
}

#[test]
fn a_card_too_small_after_an_abort() {
    let host = with_context(&[12288, 24564, 81920]);
    let job = format!("ulimit -c 0; {} linear 9000 linear 4096; kill -ABRT $$", allocators(&host, "dlsym"));
    let job = host.start(&format!("acquire --mem 11G --result-file result -- sh -c '{job}'"));
    insta::assert_snapshot!(with_why(&host, job));
}

#[test]
fn an_outsider() {
    let host = with_context(&[24564]);
    let _desktop = host.outsider("graphics", 0, 700);
    let job = host.start("acquire --mem 12G --result-file result -- job alloc 0 1024 say ready until go alloc 0 10000");
    job.says("ready");
    let _outsider = host.outsider("compute", 0, 13936);
    host.touch("go");
    insta::assert_snapshot!(with_why(&host, job));
}

#[test]
fn an_overrunning_neighbour() {
    let host = with_context(&[24564]);
    let job = host.start("acquire --mem 12G --result-file result -- job say ready until go alloc 0 10000");
    job.says("ready");
    let _neighbour = host.hold("--mem 2G --no-guard --name greedy --grace 5m", "trap 15 alloc 0 15984");
    host.touch("go");
    insta::assert_snapshot!(with_why(&host, job));
}

#[test]
fn processes_that_the_driver_does_not_list() {
    let host = Host::one_card();
    host.set("processes", "hidden");
    let job = host.start("acquire --mem 12G --result-file result -- job alloc 0 1024 say ready until go alloc 0 10000");
    job.says("ready");
    let _outsider = host.outsider("compute", 0, 14336);
    host.touch("go");
    insta::assert_snapshot!(with_why(&host, job));
}

#[test]
fn a_card_that_it_did_not_lease() {
    let host = with_context(&[24564, 24564]);
    insta::assert_snapshot!(transcript(
        &host,
        &["gpulease acquire --mem 4G --gpu-ids 1 -- env -u CUDA_VISIBLE_DEVICES job alloc 0 1"]
    ));
}

#[test]
fn stopped_for_overrunning() {
    let host = with_context(&[24564]);
    let _promised = host.hold("--mem 12G", "");
    let job = host.start("acquire -q --mem 2G --no-guard --result-file result -- job alloc 0 15984 until never");
    insta::assert_snapshot!(with_why(&host, job));
}

#[test]
fn it_is_silent_when_a_job_recovers_or_fails_for_another_reason() {
    let host = Host::one_card();
    let program = allocators(&host, "dlsym");
    let jobs = [
        (format!("{program} linear 2000 linear 900; exit 1"), 1),
        (format!("{program} linear 2000; {program} linear 900; exit 1"), 1),
        (format!("{program} linear 900 linear 2000"), 0),
        (format!("{program} linear 2000; kill -INT $$"), -2),
        ("job alloc 0 900 exit 7".to_owned(), 7),
    ];
    for (job, code) in jobs {
        let finished = host.run(&format!("acquire --mem 1G -- env --default-signal=INT sh -c '{job}'")).exits(code);
        assert_eq!(finished.stderr, "", "{job}");
        assert!(!host.run("why").ok().stdout.contains("Verdict"), "{job}");
    }
}

#[test]
fn a_verdict_outlives_the_server() {
    let mut host = Host::one_card().served();
    host.run("acquire --mem 1G -- job alloc 0 2000").exits(3);
    let before = host.run("why").ok().stdout;
    host.take_server().kill();
    host.start_server();
    assert!(before.contains("Verdict") && host.run("why").ok().stdout == before, "{before}");
}

#[test]
fn why_and_waste() {
    let host = Host::one_card();
    let before = transcript(
        &host,
        &["gpulease why", "gpulease why zzzz0000", "gpulease acquire --mem 20G -- job alloc 0 3000", "gpulease why"],
    );
    let _holder = host.hold("--mem 20G", "alloc 0 1000");
    let running = transcript(&host, &["gpulease why"]);
    let _waiter = host.queue("--mem 8G");
    insta::assert_snapshot!([before, running, transcript(&host, &["gpulease why"])].join("\n"));
}

#[test]
fn doctor() {
    let host = with_context(&[24564, 12288]);
    let mut shown = vec![transcript(&host, &["gpulease doctor"])];
    host.set("processes", "hidden");
    host.set("card1.lost", "1");
    shown.push(transcript(&host, &["gpulease doctor"]));
    host.set("card1.lost", "");
    shown.push(transcript(&host, &["rm lib/libcuda.so.1; gpulease doctor | grep -c 'fail  guard .*cannot be loaded'"]));
    insta::assert_snapshot!(shown.join("\n"));
}
