//! Start-up, and the facts about each device. A device is its ordinal.

use std::ffi::c_char;

use super::driver::{self, with};
use super::{Code, INVALID_VALUE, written};
use crate::out::Out;

pub(super) const DRIVER_VERSION: i32 = 13020;

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuInit(_flags: u32) -> Code {
    driver::init().err().unwrap_or_else(|| with(|_| Ok(())))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Code {
    version.put(DRIVER_VERSION).map_or(INVALID_VALUE, |()| 0)
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    with(|driver| written(count.put(driver.cards.len() as i32)))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    with(|driver| driver.card(ordinal).and_then(|_| written(device.put(ordinal))))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuDeviceGetName(text: Out<c_char>, length: i32, device: i32) -> Code {
    with(|driver| written(text.put_text(length.max(0) as usize, &driver.card(device)?.model)))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Code {
    with(|driver| written(uuid.put(driver.card(device)?.uuid)))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Code {
    with(|driver| driver.card(device).and_then(|card| written(bytes.put(card.total - card.reserved))))
}
