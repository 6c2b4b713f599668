//! Finds symbols in loaded libraries without `dlsym`, which the guard itself replaces, and whose failures would show
//! in the job's `dlerror`.

use core::ffi::{CStr, c_char, c_int};

#[repr(C)]
struct Loaded {
    base: usize,
    path: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    rest: [usize; 4],
}

#[repr(C)]
struct Symbol {
    name: u32,
    kind: u16,
    section: u16,
    value: usize,
    size: usize,
}

type Visitor<'a> = &'a mut dyn FnMut(Library) -> bool;

// The loader only hands the visitor back.
#[allow(improper_ctypes)]
unsafe extern "C" {
    fn dl_iterate_phdr(each: extern "C" fn(&Loaded, usize, &mut Visitor) -> c_int, visitor: &mut Visitor) -> c_int;
}

const PT_DYNAMIC: u32 = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_SONAME: usize = 14;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// It is valid for as long as the library stays loaded.
#[derive(Clone, Copy)]
pub struct Library {
    base: usize,
    pub path: *const c_char,
    dynamic: *const [usize; 2],
}

/// What `look` makes of the first library, in load order, of which it makes anything.
pub fn find<T>(mut look: impl FnMut(Library) -> Option<T>) -> Option<T> {
    extern "C" fn each(loaded: &Loaded, _: usize, visitor: &mut Visitor) -> c_int {
        // SAFETY: the loader gives this many segments.
        let segments = unsafe { core::slice::from_raw_parts(loaded.segments, loaded.segment_count.into()) };
        let dynamic = segments.iter().find(|segment| segment.kind == PT_DYNAMIC);
        let library = |it: &Segment| Library {
            base: loaded.base,
            path: loaded.path,
            dynamic: loaded.base.wrapping_add(it.address) as _,
        };
        dynamic.is_some_and(|segment| visitor(library(segment))).into()
    }
    let mut found = None;
    let mut visitor = |library| {
        found = look(library);
        found.is_some()
    };
    // SAFETY: `each` takes the visitor as what it is.
    unsafe { dl_iterate_phdr(each, &mut (&mut visitor as Visitor)) };
    found
}

impl Library {
    fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: the dynamic section ends with a zero tag.
        let entries = (0..).map(|at| unsafe { *self.dynamic.add(at) }).take_while(|[tag, _]| *tag != 0);
        entries.filter(|[own, _]| *own == tag).map(|[_, value]| value).next()
    }

    /// glibc makes these addresses absolute when it loads a library, and musl does not.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        self.entry(tag).map(|address| if address < self.base { self.base + address } else { address } as *const T)
    }

    fn text(&self, offset: usize) -> Option<&CStr> {
        // SAFETY: the offset comes from the library's own tables.
        self.table::<c_char>(DT_STRTAB).map(|strings| unsafe { CStr::from_ptr(strings.add(offset)) })
    }

    /// Whether its soname or its file's name starts so.
    pub fn is_named(&self, start: &[u8]) -> bool {
        // SAFETY: the loader's path is null or a string.
        let path = unsafe { self.path.as_ref().map(|path| CStr::from_ptr(path).to_bytes()) };
        let file = path.and_then(|path| path.rsplit(|byte| *byte == b'/').next());
        let soname = self.entry(DT_SONAME).and_then(|offset| self.text(offset)).map(CStr::to_bytes);
        [file, soname].into_iter().flatten().any(|name| name.starts_with(start))
    }

    /// The address of a symbol that this library defines.
    pub fn symbol(&self, name: &[u8]) -> Option<usize> {
        let symbols = self.table::<Symbol>(DT_SYMTAB)?;
        let defined = |index: u32| {
            // SAFETY: the index comes from the library's hash table.
            let symbol = unsafe { &*symbols.add(index as usize) };
            (symbol.section != 0 && self.text(symbol.name as usize)?.to_bytes() == name)
                .then(|| self.base + symbol.value)
        };
        // SAFETY: every read below is within a hash table, by that table's own counts.
        let word = |table: *const u32, at: u32| unsafe { *table.add(at as usize) };
        let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
            return (0..word(self.table(DT_HASH)?, 1)).find_map(defined);
        };
        let (bucket_count, first_hashed, buckets) = (word(table, 0), word(table, 1), 4 + 2 * word(table, 2));
        let hash = name.iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()));
        let first =
            Some(word(table, buckets + hash.checked_rem(bucket_count)?)).filter(|first| *first >= first_hashed.max(1));
        let next =
            |index: &u32| (word(table, buckets + bucket_count + index - first_hashed) & 1 == 0).then(|| index + 1);
        core::iter::successors(first, next).find_map(defined)
    }
}
