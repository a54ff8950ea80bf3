//! An external merge sort, with which compaction finds equal keys in bounded memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::disk::Mapping;
use crate::error::During;
use crate::{DataDir, Error, Result};

const PREFIX: &str = "sort-";
const BLOCK_ITEMS: usize = 1024;
/// The items, and their checksum.
const BLOCK_BYTES: usize = BLOCK_ITEMS * size_of::<Item>() + 4;

type Item = [u64; 4];

/// Sorts more items than fit in memory. Every method blocks.
pub struct Sorter {
    dir: DataDir,
    capacity: usize,
    items: Vec<Item>,
    /// The length of each file.
    spills: Vec<usize>,
}

impl Sorter {
    pub(super) fn new(dir: DataDir, capacity: usize) -> Self {
        Self { dir, capacity, items: Vec::new(), spills: Vec::new() }
    }

    /// Adds an item.
    pub fn push(&mut self, item: Item) -> Result<()> {
        if self.items.len() == self.capacity {
            self.spill()?;
        }
        self.items.push(item);
        Ok(())
    }

    /// Shows all the items in order.
    pub fn merge(&mut self, mut visit: impl FnMut(Item)) -> Result<()> {
        if self.spills.is_empty() {
            self.items.sort_unstable();
            self.items.drain(..).for_each(visit);
            return Ok(());
        }
        self.spill()?;
        self.items = Vec::new();
        let open = |(number, &bytes)| Spill::open(&self.dir, number, bytes);
        let mut spills = self.spills.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        let mut heads = BinaryHeap::new();
        for (number, spill) in spills.iter_mut().enumerate() {
            heads.extend(spill.next()?.map(|item| Reverse((item, number))));
        }
        while let Some(Reverse((item, number))) = heads.pop() {
            visit(item);
            heads.extend(spills[number].next()?.map(|item| Reverse((item, number))));
        }
        Ok(())
    }

    /// Deletes the sorter's files. Call it after a failure too.
    pub fn close(self) -> Result<()> {
        delete_files(&self.dir)
    }

    fn spill(&mut self) -> Result<()> {
        self.items.sort_unstable();
        let mut content = Vec::with_capacity(self.items.len().div_ceil(BLOCK_ITEMS) * BLOCK_BYTES);
        for block in self.items.chunks(BLOCK_ITEMS) {
            let start = content.len();
            block.as_flattened().iter().for_each(|&word| content.put_u64_le(word));
            content.put_u32_le(crc32c::crc32c(&content[start..]));
        }
        // Someone may have deleted the caches meanwhile.
        self.dir.create()?;
        self.dir.replace(&format!("{PREFIX}{}", self.spills.len()), &content)?;
        self.spills.push(content.len());
        self.items.clear();
        Ok(())
    }
}

pub(super) fn delete_files(dir: &DataDir) -> Result<()> {
    dir.list()?.iter().filter(|name| name.starts_with(PREFIX)).try_for_each(|name| dir.remove(name))
}

struct Spill {
    path: PathBuf,
    file: Arc<dyn Mapping>,
    position: usize,
    block: Bytes,
}

impl Spill {
    fn open(dir: &DataDir, number: usize, bytes: usize) -> Result<Self> {
        let name = format!("{PREFIX}{number}");
        let file = dir.map(&name)?.filter(|file| file.len() == bytes);
        let path = dir.path(&name);
        let file = file.ok_or_else(|| Error::vanished(&path))?;
        Ok(Self { path, file, position: 0, block: Bytes::new() })
    }

    fn next(&mut self) -> Result<Option<Item>> {
        if self.block.is_empty() {
            let range = self.position..self.file.len().min(self.position + BLOCK_BYTES);
            if range.is_empty() {
                return Ok(None);
            }
            let block = self.file.clone().slice(range.clone()).reading(&self.path, range.start)?;
            // A copy, so that many files need not stay mapped.
            self.block = Bytes::copy_from_slice(&block[..block.len() - 4]);
            if (&block[block.len() - 4..]).get_u32_le() != crc32c::crc32c(&self.block) {
                let problem = "a block fails its checksum";
                return Err(Error::damaged(&self.path, range.start as u64, problem));
            }
            self.position = range.end;
        }
        Ok(Some([(); 4].map(|()| self.block.get_u64_le())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITIES: [usize; 4] = [7, 1024, 1500, 5000];

    fn items() -> Vec<Item> {
        (0..5000).rev().map(|number| [number * 7919 % 101, number, 2, 3]).collect()
    }

    fn sort(dir: &DataDir, capacity: usize) -> Vec<Item> {
        let mut sorter = Sorter::new(dir.clone(), capacity);
        items().into_iter().for_each(|item| sorter.push(item).unwrap());
        let mut merged = Vec::new();
        sorter.merge(|item| merged.push(item)).unwrap();
        sorter.close().unwrap();
        merged
    }

    #[test]
    fn items_come_out_in_order_however_few_fit_in_memory() {
        let mut expected = items();
        expected.sort_unstable();
        for capacity in CAPACITIES {
            assert!(sort(&DataDir::in_memory(), capacity) == expected, "{capacity}");
        }
    }

    #[test]
    fn a_closed_sorter_leaves_no_file() {
        for capacity in CAPACITIES {
            let dir = DataDir::in_memory();
            sort(&dir, capacity);
            assert!(dir.list().unwrap().is_empty(), "{capacity}");
        }
    }
}
