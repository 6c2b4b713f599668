//! Memory that belongs to a context.

use super::driver::{Block, Driver, with};
use super::{Code, INVALID_VALUE, written};
use crate::out::Out;

impl Driver {
    fn allocate(&mut self, address: &Out<u64>, bytes: u64) -> Result<(), Code> {
        let (context, ordinal) = self.current()?;
        written(address.put(0).filter(|()| bytes > 0))?;
        self.take(ordinal, bytes)?;
        let fresh = self.fresh_address(bytes);
        self.blocks.insert(fresh, Block { context, ordinal, bytes });
        written(address.put(fresh))
    }

    fn free(&mut self, address: u64) -> Result<(), Code> {
        let block = self.blocks.remove(&address).ok_or(INVALID_VALUE)?;
        self.give_back(block.ordinal, block.bytes);
        Ok(())
    }
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) -> Code {
    with(|driver| driver.allocate(&address, bytes))
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemFree_v2(address: u64) -> Code {
    with(|driver| if address == 0 { Ok(()) } else { driver.free(address) })
}

#[cfg_attr(stand_in, unsafe(no_mangle))]
pub extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    with(|driver| {
        let card = driver.card(driver.current()?.1)?;
        free.put(driver.world.free(card));
        total.put(card.total - card.reserved);
        Ok(())
    })
}
