//! The two calls that nvml-wrapper cannot make safely on every driver.

#![allow(unsafe_code)]

use gpulease_core::Mib;
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

use super::{Listed, is_missing};

const MAX_PID: u32 = 1 << 22;
const MAX_PROCESSES: u32 = 1 << 16;

pub(super) struct Memory {
    pub total: Mib,
    pub reserved: Mib,
    pub used: Mib,
}

/// Drivers before R510 have only the first version of the call, which counts the driver's reserve as used.
pub(super) fn memory(card: &Device) -> Result<Memory, NvmlError> {
    let (total, reserved, used) = match card.memory_info() {
        Ok(memory) => (memory.total, memory.reserved, memory.used),
        Err(error) if is_missing(&error) || matches!(error, NvmlError::UnexpectedVariant(25)) => {
            let call = nvml_sym(card.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            let mut memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
            // SAFETY: the handle is live, and the structure is the one that this version fills in.
            nvml_try(unsafe { call(card.handle(), &mut memory) })?;
            (memory.total, 0, memory.used)
        }
        Err(error) => return Err(error),
    };
    Ok(Memory {
        total: Mib::from_bytes_down(total),
        reserved: Mib::from_bytes_up(reserved),
        used: Mib::from_bytes_up(used),
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum List {
    Compute,
    Graphics,
    Mps,
}

/// Reads a process list through the newest version of the call that the driver has.
pub(super) fn processes(card: &Device, list: List) -> Result<Vec<Listed>, NvmlError> {
    let lib = card.nvml().lib();
    macro_rules! newest {
        ($($function:ident: $widths:expr),*) => {{
            $(if let Ok(function) = &lib.$function {
                // SAFETY: the handle is live, and `fill` gives room for `count` entries of any known width.
                let listed = fill($widths, list, |count, words| unsafe { function(card.handle(), count, words.cast()) });
                if !matches!(listed, Err(NvmlError::FunctionNotFound)) {
                    return listed;
                }
            })*
            Err(NvmlError::FunctionNotFound)
        }};
    }
    // Widths are in 64-bit words. Early R535 drivers write entries of four where three are due.
    match list {
        List::Compute => newest!(
            nvmlDeviceGetComputeRunningProcesses_v3: &[3, 4],
            nvmlDeviceGetComputeRunningProcesses_v2: &[3, 4],
            nvmlDeviceGetComputeRunningProcesses: &[2]
        ),
        List::Graphics => newest!(
            nvmlDeviceGetGraphicsRunningProcesses_v3: &[3, 4],
            nvmlDeviceGetGraphicsRunningProcesses_v2: &[3, 4],
            nvmlDeviceGetGraphicsRunningProcesses: &[2]
        ),
        List::Mps => newest!(
            nvmlDeviceGetMPSComputeRunningProcesses_v3: &[3, 4],
            nvmlDeviceGetMPSComputeRunningProcesses_v2: &[3, 4],
            nvmlDeviceGetMPSComputeRunningProcesses: &[2]
        ),
    }
}

/// Calls until the buffer is large enough, then takes the first entry width under which every entry makes sense.
fn fill(widths: &[usize], list: List, call: impl Fn(*mut u32, *mut u64) -> u32) -> Result<Vec<Listed>, NvmlError> {
    let mut room = 64;
    while room <= MAX_PROCESSES {
        let (mut words, mut count) = (vec![0u64; room as usize * 4], room);
        match nvml_try(call(&mut count, words.as_mut_ptr())) {
            Err(NvmlError::InsufficientSize(_)) => room = count.max(room).saturating_mul(2),
            Err(error) => return Err(error),
            Ok(()) => {
                let read =
                    |width: &usize| words.chunks(*width).take(count as usize).map(|it| entry(it, list)).collect();
                return widths.iter().find_map(read).ok_or(NvmlError::Unknown);
            }
        }
    }
    Err(NvmlError::InsufficientSize(None))
}

fn entry(words: &[u64], list: List) -> Option<Listed> {
    let pid = words[0] as u32;
    // All ones is "not available", which is not zero.
    let used = Some(*words.get(1)?).filter(|bytes| *bytes != u64::MAX).map(Mib::from_bytes_up);
    let sane = (1..=MAX_PID).contains(&pid) && used.is_none_or(|used| used <= Mib::MAX);
    sane.then_some(Listed { pid, used, compute: list != List::Graphics })
}
