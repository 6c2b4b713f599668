//! The real driver's functions.

use core::ffi::{c_char, c_int};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::{Code, elf};

const UNKNOWN: usize = 0;
const ABSENT: usize = 1;

/// One of the driver's exports, looked up at its first use.
pub struct Function {
    pub name: &'static str,
    address: AtomicUsize,
}

impl Function {
    pub const fn new(name: &'static str) -> Function {
        Function { name, address: AtomicUsize::new(UNKNOWN) }
    }

    /// `None` if the driver is not loaded, or lacks the function.
    pub fn address(&self) -> Option<usize> {
        match self.address.load(Relaxed) {
            UNKNOWN => self.look_up(),
            ABSENT => None,
            address => Some(address),
        }
    }

    /// For a query, which does no harm when given only null pointers.
    pub fn is_supported(&self) -> bool {
        const NOT_SUPPORTED: Code = 801;
        // SAFETY: it takes at most three words, and refuses them.
        self.address().is_some_and(|it| unsafe { core::mem::transmute::<usize, extern "C" fn(usize, usize, usize) -> Code>(it) }(0, 0, 0) != NOT_SUPPORTED)
    }

    #[cold]
    fn look_up(&self) -> Option<usize> {
        let driver = elf::find(|library| library.is_named(b"libcuda.so").then_some(library))?;
        keep_loaded(driver.path);
        let address = driver.symbol(self.name.as_bytes());
        self.address.store(address.unwrap_or(ABSENT), Relaxed);
        address
    }
}

pub fn exports(name: &[u8]) -> bool {
    elf::find(|library| library.is_named(b"libcuda.so").then(|| library.symbol(name)).flatten()).is_some()
}

/// The guard remembers addresses in the driver, so a `dlclose` must not unmap it.
fn keep_loaded(path: *const c_char) {
    static KEPT: AtomicUsize = AtomicUsize::new(0);
    const LAZY_IF_LOADED: c_int = 0x1 | 0x4;
    if KEPT.swap(1, Relaxed) == 0
        && let Some(dlopen) = elf::find(|library| library.symbol(b"dlopen"))
    {
        // SAFETY: that is the signature of `dlopen`.
        unsafe {
            core::mem::transmute::<usize, extern "C" fn(*const c_char, c_int) -> usize>(dlopen)(path, LAZY_IF_LOADED)
        };
    }
}

/// Calls the driver's export of exactly this name, with arguments of exactly these types, and says whether it has it
/// and it succeeded.
macro_rules! ask {
    ($name:ident($($argument:expr => $kind:ty),*)) => {{
        static FUNCTION: $crate::preload::driver::Function = $crate::preload::driver::Function::new(stringify!($name));
        matches!(FUNCTION.address(), Some(address) if {
            // SAFETY: the types are those of cuda.h.
            let function = unsafe { core::mem::transmute::<usize, extern "C" fn($($kind),*) -> $crate::preload::Code>(address) };
            function($($argument),*) == 0
        })
    }};
}
pub(super) use ask;

/// The calling thread's context.
pub fn current_context() -> Option<usize> {
    let mut context = 0;
    (ask!(cuCtxGetCurrent(&mut context => &mut usize)) && context != 0).then_some(context)
}

pub fn current_device() -> Option<i32> {
    let mut device = 0;
    ask!(cuCtxGetDevice(&mut device => &mut i32)).then_some(device)
}

pub fn uuid(device: i32) -> Option<[u64; 2]> {
    let mut uuid = [0; 2];
    let known = ask!(cuDeviceGetUuid_v2(&mut uuid => &mut [u64; 2], device => i32))
        || ask!(cuDeviceGetUuid(&mut uuid => &mut [u64; 2], device => i32));
    known.then_some(uuid)
}
