//! Virtual memory management. Memory that is imported from another process is its exporter's, and is not charged again.

use alloc::vec::Vec;

use super::{Argument, Properties, hooks};
use crate::preload::Code;
use crate::preload::books::{Books, Physical};
use crate::preload::budget::Guard;

hooks! {
    [cuMemCreate](handle: Argument<u64>, bytes: u64, properties: Argument<Properties>, flags: u64)
        |guard, real| guard.create_physical(handle, bytes, properties.get(), real);
    [cuMemRelease](handle: u64) |guard, real| guard.release_physical(handle, real);
    [cuMemMap](address: u64, bytes: u64, offset: u64, handle: u64, flags: u64) |guard, real| guard.refer(real(), |books| {
        let number = *books.handles.get(&handle)?;
        books.mappings.insert(address, number);
        Some(number)
    });
    [cuMemRetainAllocationHandle](handle: Argument<u64>, address: u64) |guard, real| guard.refer(real(), |books| {
        let (start, number) = books.mappings.range(..=address).next_back().map(|(start, number)| (*start, *number))?;
        books.physical.get(&number).filter(|physical| address - start < physical.charge.bytes)?;
        books.handles.insert(handle.get(), number);
        Some(number)
    });
    [cuMemUnmap](address: u64, bytes: u64) |guard, real| guard.unmap(address, bytes, real);
}

impl Guard {
    /// The device is the one in the properties, whatever context is current.
    fn create_physical(
        &self,
        handle: Argument<u64>,
        bytes: u64,
        properties: Properties,
        real: impl FnOnce() -> Code,
    ) -> Code {
        let Some(place) = self.locate(properties) else { return real() };
        self.allocate(place, bytes, false, real, |books, charge| {
            books.last_physical += 1;
            books.physical.insert(books.last_physical, Physical { charge, references: 1 });
            books.handles.insert(handle.get(), books.last_physical);
        })
    }

    /// If the driver succeeded, adds a reference to the memory that `find` names.
    fn refer(&self, code: Code, find: impl FnOnce(&mut Books) -> Option<u64>) -> Code {
        if code == 0 {
            self.books.with(|books| {
                find(books).and_then(|number| books.physical.get_mut(&number)).map(|it| it.references += 1)
            });
        }
        code
    }

    fn drop_reference(&self, books: &mut Books, number: u64) -> Option<()> {
        let physical = books.physical.get_mut(&number)?;
        physical.references -= 1;
        if physical.references == 0 {
            self.refund(books.physical.remove(&number)?.charge);
        }
        Some(())
    }

    fn release_physical(&self, handle: u64, real: impl FnOnce() -> Code) -> Code {
        let number = self.books.with(|books| books.handles.get(&handle).copied());
        let code = real();
        if let Some(number) = number.filter(|_| code == 0) {
            self.books.with(|books| {
                self.drop_reference(books, number);
                // Another thread may already have been given the same handle for other memory.
                if !books.physical.contains_key(&number) && books.handles.get(&handle) == Some(&number) {
                    books.handles.remove(&handle);
                }
            });
        }
        code
    }

    /// One call may cover several mappings.
    fn unmap(&self, address: u64, bytes: u64, real: impl FnOnce() -> Code) -> Code {
        let covered: Vec<(u64, u64)> = self.books.with(|books| {
            let starts: Vec<u64> =
                books.mappings.range(address..address.saturating_add(bytes)).map(|(start, _)| *start).collect();
            starts.iter().filter_map(|start| books.mappings.remove_entry(start)).collect()
        });
        let code = real();
        self.books.with(|books| match code {
            0 => covered.iter().for_each(|(_, number)| _ = self.drop_reference(books, *number)),
            _ => books.mappings.extend(covered),
        });
        code
    }
}
