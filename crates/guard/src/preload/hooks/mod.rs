//! The driver's functions that the guard stands in front of.
//!
//! Handles, streams and flags are passed on as plain words. The 32-bit functions of CUDA before 3.2, which have the
//! same names without `_v2`, are left alone.

mod arrays;
pub mod contexts;
pub mod graphs;
pub mod linear;
pub mod pools;
pub mod virtual_memory;

use core::ffi::c_char;

use super::books::Place;
use super::budget::Guard;
use super::driver::Function;
use super::routes::swap_resolved;

pub(super) struct Hook {
    pub real: &'static Function,
    own: fn() -> usize,
}

impl Hook {
    pub fn address(&self) -> usize {
        (self.own)()
    }
}

/// Defines exports, a list of names to each signature, and the module's `HOOKS`. In each body `guard` is the [`Guard`], and `real()` calls the driver with
/// the same arguments. With no guard, the body is skipped.
macro_rules! hooks {
    ($($(#[$doc:meta])* [$($name:ident),+] $arguments:tt |$guard:pat_param, $real:ident| $body:expr;)*) => {
        $($($crate::preload::hooks::hooks!(@one $name $arguments $guard, $real, $body);)+)*

        pub(in crate::preload) static HOOKS: &[$crate::preload::hooks::Hook] = &[
            $($($crate::preload::hooks::Hook { real: &$name::REAL, own: || $name as *const () as usize },)+)*
        ];
    };
    (@one $name:ident ($($argument:ident: $kind:ty),*) $guard:pat_param, $real:ident, $body:expr) => {
        mod $name {
            pub static REAL: $crate::preload::driver::Function = $crate::preload::driver::Function::new(stringify!($name));
        }

        #[cfg_attr(preload, unsafe(no_mangle))]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> $crate::preload::Code {
            let Some(address) = $name::REAL.address() else { return $crate::preload::NOT_INITIALIZED };
            // SAFETY: the hook has the signature of the function that it hooks.
            let function = unsafe { core::mem::transmute::<usize, extern "C" fn($($kind),*) -> $crate::preload::Code>(address) };
            let $real = || function($($argument),*);
            match $crate::preload::budget::Guard::get() {
                Some($guard) => $body,
                None => $real(),
            }
        }
    };
}
use hooks;

hooks! {
    [cuGetProcAddress](name: *const c_char, answer: *mut usize, version: i32, flags: u64)
        |_, real| swap_resolved(real(), name, answer, version, flags);
    [cuGetProcAddress_v2](name: *const c_char, answer: *mut usize, version: i32, flags: u64, status: usize)
        |_, real| swap_resolved(real(), name, answer, version, flags);
}

pub(super) fn all() -> impl Iterator<Item = &'static Hook> {
    [HOOKS, contexts::HOOKS, linear::HOOKS, pools::HOOKS, virtual_memory::HOOKS, graphs::HOOKS].into_iter().flatten()
}

/// A pointer that the job passed to the driver. Only the job can make one, and it vouches for it.
#[repr(transparent)]
pub struct Argument<T>(*mut T);

impl<T> Clone for Argument<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Argument<T> {}

impl<T: Default> Argument<T> {
    /// A null pointer reads as zeroes. The driver will refuse it.
    fn get(self) -> T {
        // SAFETY: the CUDA API requires a pointer that is not null to be valid.
        if self.0.is_null() { T::default() } else { unsafe { self.0.read_unaligned() } }
    }

    fn set(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: as above, and only outputs are set.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}

/// How `CUmemAllocationProp` and `CUmemPoolProps` both begin.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Properties {
    kinds: [u32; 2],
    location_type: u32,
    location: i32,
}

impl Guard {
    /// `None` for host memory, which is not charged.
    fn locate(&self, properties: Properties) -> Option<Place> {
        const DEVICE: u32 = 1;
        const PART_OF_DEVICE: u32 = 6;
        match properties.location_type {
            DEVICE => Some(self.place_of(properties.location)),
            PART_OF_DEVICE => Some(self.place_of(properties.location & 0xff)),
            _ => None,
        }
    }
}
