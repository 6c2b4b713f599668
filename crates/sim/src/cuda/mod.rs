//! The stand-in for the CUDA driver API.

#![allow(non_snake_case, unsafe_code)]

pub mod contexts;
pub mod devices;
mod driver;
pub mod linear;

type Code = u32;
const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const DEVICE_UNAVAILABLE: Code = 46;
const NO_DEVICE: Code = 100;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;

fn written(result: Option<()>) -> Result<(), Code> {
    result.ok_or(INVALID_VALUE)
}
