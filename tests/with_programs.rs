//! Programs and libraries from Debian and conda-forge, which `tests/run --all` installs.

use serde_json::{Value, json};

use crate::guard::null_driver;
use crate::harness::{Host, PROGRAMS, compiled, compiled_by, tool};

fn conda(path: &str) -> String {
    format!("{}/{path}", tool("GPULEASE_TEST_CONDA"))
}

#[test]
#[ignore = "needs what tests/run --all installs"]
fn nvidias_own_driver_and_runtime_resolve_their_symbols_through_the_guard() {
    let host = Host::one_card();
    let job = format!(
        "env LD_LIBRARY_PATH={} {} {PROGRAMS}/real_driver.py",
        conda("cuda-compat"),
        tool("GPULEASE_TEST_PYTHON")
    );
    let found: Value = serde_json::from_str(&host.run(&format!("acquire --mem 1G -- {job}")).ok().stdout).unwrap();
    let hooked = [
        "cuMemAlloc_v2",
        "cuMemAllocAsync_ptsz",
        "cuDevicePrimaryCtxReset",
        "cuDevicePrimaryCtxReset_v2",
        "cuCtxCreate_v4",
        "cuMemCreate",
    ];
    let expected = hooked
        .map(|name| ["guard.so", name])
        .into_iter()
        .chain(["cuMemAlloc", "cuLaunchKernel"].map(|name| ["libcuda.so.1", name]));
    assert_eq!(found["resolved"], json!(expected.collect::<Vec<_>>()));
    assert_eq!(found["runtime"].as_object().unwrap().values().collect::<Vec<_>>(), ["guard.so"; 4]);

    // A hook under a name that no driver has would be a typing mistake.
    let exports = |library: &str| format!("<(nm -D --defined-only {library} | awk '$3 ~ /^cu/ {{print $3}}' | sort)");
    let unknown = host.sh(&format!(
        "comm -23 {} {}",
        exports("gpulease-*/guard-*/guard.so"),
        exports(&conda("cuda-compat/libcuda.so.1"))
    ));
    assert_eq!(unknown.ok().stdout, "");
}

#[test]
#[ignore = "needs what tests/run --all installs"]
fn the_guard_does_no_harm_in_static_musl_and_32_bit_programs() {
    let host = Host::one_card();
    let programs = [compiled("job", &["-static", "-w", "-Wl,--no-warnings"]), compiled_by("musl-gcc", "job", &[])];
    let lines = programs.map(|program| format!("{} say ran", program.display()));
    for line in
        lines.iter().map(String::as_str).chain(["/lib32/libc.so.6 > /dev/null && echo ran", "dash -c \"echo ran\""])
    {
        let finished = host.run(&format!("acquire --mem 1G -- bash -c '{line}'")).ok();
        assert_eq!((finished.stdout.as_str(), finished.stderr.as_str()), ("ran\n", ""), "{line}");
    }
}

#[test]
#[ignore = "needs what tests/run --all installs"]
fn the_guard_holds_on_glibc_2_28() {
    let host = Host::one_card();
    let root = conda("x86_64-conda-linux-gnu/sysroot");
    let flags = [
        format!("--sysroot={root}"),
        format!("-B{root}/usr/lib64"),
        format!("-L{root}/lib64"),
        format!("-L{root}/usr/lib64"),
    ];
    let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
    null_driver(&host, &["-nostdlib"]);
    let job = compiled("job", &[&flags[..], &["-ldl"]].concat());
    let line = format!(
        "{root}/lib64/ld-2.28.so --library-path {root}/lib64:null {} alloc 0 1000 say within alloc 0 1000",
        job.display()
    );
    assert_eq!(
        host.run(&format!("acquire --mem 1G -- {line}")).exits(3).stdout,
        "within\ncuMemAlloc_v2 failed with 2\n"
    );
}
