//! Generates the API with protox, so that building needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const ROOT: &str = "../../proto";
    println!("cargo::rerun-if-changed={ROOT}");
    let files =
        ["agent", "cluster", "error", "guard", "host", "lease", "oom"].map(|name| format!("gpulease/v1/{name}.proto"));
    tonic_prost_build::configure().compile_fds(protox::compile(files, [ROOT])?)?;
    Ok(())
}
