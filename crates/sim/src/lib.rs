//! Stand-ins for `libnvidia-ml.so.1` and `libcuda.so.1`, which share one truthful state: what a process allocates
//! through CUDA, NVML reports, until that process is gone. They keep books only, and run no kernel.
//!
//! Both find their [`World`] through the variable `GPULEASE_SIM_DIR`. The crate has no dependencies, because
//! `build.rs` compiles it into those libraries with a bare `rustc`.

#[cfg(any(not(stand_in), stand_in = "cuda"))]
#[doc(hidden)]
pub mod cuda;
#[cfg(any(not(stand_in), stand_in = "nvml"))]
#[doc(hidden)]
pub mod nvml;
mod out;
mod world;

pub use world::{Card, DIR_VARIABLE, Holding, Kind, Settings, Share, World};

/// The file name and contents of each library.
#[cfg(not(stand_in))]
pub const LIBRARIES: [(&str, &[u8]); 2] = [
    ("libnvidia-ml.so.1", include_bytes!(concat!(env!("OUT_DIR"), "/libnvidia-ml.so.1"))),
    ("libcuda.so.1", include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"))),
];
