//! Small objects in one file, for a store that lives only as long as its process. A file for each would take most of
//! the time that reading a bundle does.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};

use super::Id;

pub(super) const LARGEST_PACKED: u64 = 256 << 10;

pub struct Pack {
    file: File,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// The offset and the length of each.
    places: HashMap<Id, (u64, u32)>,
    end: u64,
}

impl Pack {
    pub fn new(empty: File) -> Self {
        Self { file: empty, index: Mutex::default() }
    }

    pub(super) fn put(&self, id: Id, bytes: &[u8]) -> io::Result<()> {
        let Index { places, end } = &mut *self.index();
        self.file.write_all_at(bytes, *end)?;
        places.insert(id, (*end, bytes.len() as u32));
        *end += bytes.len() as u64;
        Ok(())
    }

    pub(super) fn get(&self, id: Id) -> Option<io::Result<Vec<u8>>> {
        let (offset, length) = *self.index().places.get(&id)?;
        let mut bytes = vec![0; length as usize];
        Some(self.file.read_exact_at(&mut bytes, offset).map(|()| bytes))
    }

    pub(super) fn ids(&self) -> Vec<Id> {
        self.index().places.keys().copied().collect()
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().expect("no panic while locked")
    }
}
