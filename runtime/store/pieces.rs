//! A large file is stored as a list of pieces, so that a small change to it takes little room.
//!
//! A piece is named by its node in the file's own BLAKE3 tree. So one pass gives both the pieces' names and the file's.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use blake3::hazmat::{self, HasherExt, Mode};

use super::bytes::ReadAt;
use super::{Id, Reached, Store};

/// A power of two, as a subtree's size must be.
const PIECE: u64 = 1 << 20;
const SMALLEST_SPLIT: u64 = 16 * PIECE;
const PIECES: &str = "pieces";
/// Each is the names of a file's pieces, one after another, under that file's name.
const LISTS: &str = "lists";

pub struct Pieces {
    names: Vec<Id>,
    size: u64,
}

impl Pieces {
    /// The numbers of the pieces of a file of this size, unless it is stored whole.
    pub fn numbers(size: u64) -> Option<Vec<u64>> {
        (size >= SMALLEST_SPLIT).then(|| (0..size.div_ceil(PIECE)).collect())
    }

    /// It fails if the file has become shorter than `size`.
    pub fn name(file: &File, size: u64, number: u64) -> io::Result<Id> {
        read(file, size, number).map(|(name, _)| name)
    }

    pub fn new(names: Vec<Id>, size: u64) -> Self {
        Self { names, size }
    }

    /// The hash of the whole file.
    pub fn id(&self) -> Id {
        fn halves(names: &[Id]) -> [hazmat::ChainingValue; 2] {
            let (left, right) = names.split_at(names.len().next_power_of_two() / 2);
            [left, right].map(|names| match names {
                [one] => one.0,
                _ => {
                    let [left, right] = halves(names);
                    hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
                }
            })
        }
        let [left, right] = halves(&self.names);
        hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into()
    }

    /// The numbers of those that the store lacks, and their size. `earlier` is the file as the last step has it.
    pub fn missing(&self, store: &Store, earlier: Option<Id>) -> (Vec<u64>, u64) {
        let numbers = self.lacking(store, &earlier.and_then(|id| store.list(id).ok()).unwrap_or_default());
        let bytes = numbers.iter().map(|&number| length(self.size, number)).sum();
        (numbers, bytes)
    }

    /// Any piece but a `trusted` one may be what a power cut left of it, and so is read.
    fn lacking(&self, store: &Store, trusted: &[Id]) -> Vec<u64> {
        let stored = store.part(PIECES);
        let lacks = |&(number, name): &(u64, &Id)| {
            !stored.has(*name, length(self.size, number))
                || (trusted.get(number as usize) != Some(name) && !is_whole(&stored, *name, number))
        };
        (0..).zip(&self.names).filter(lacks).map(|(number, _)| number).collect()
    }

    /// For a piece that had changed again by the time that it was stored.
    pub fn replace(&mut self, number: u64, name: Id) {
        self.names[number as usize] = name;
    }

    pub(super) fn read_at(&self, store: &Store, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self.names.get((offset / PIECE) as usize) {
            Some(&name) => store.part(PIECES).open(name)?.read_from(buffer, offset % PIECE),
            None => Ok(0),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }
}

fn length(size: u64, number: u64) -> u64 {
    PIECE.min(size - number * PIECE)
}

fn read(file: &File, size: u64, number: u64) -> io::Result<(Id, Vec<u8>)> {
    let mut bytes = vec![0; length(size, number) as usize];
    file.read_exact_at(&mut bytes, number * PIECE)?;
    Ok((name_of(&bytes, number), bytes))
}

fn is_whole(stored: &Store, name: Id, number: u64) -> bool {
    let is_fit = |bytes: Vec<u8>| (1..=PIECE).contains(&(bytes.len() as u64)) && name_of(&bytes, number) == name;
    std::fs::read(stored.path(name)).is_ok_and(is_fit)
}

fn name_of(piece: &[u8], number: u64) -> Id {
    Id(blake3::Hasher::new().set_input_offset(number * PIECE).update(piece).finalize_non_root())
}

impl Store {
    /// Returns the name of what was really stored, which differs if someone is still writing.
    pub fn put_piece(&self, file: &File, size: u64, number: u64) -> io::Result<Id> {
        let (name, bytes) = read(file, size, number)?;
        self.put_in(PIECES, name, |draft| {
            // A run of zeroes becomes a hole.
            if bytes.iter().any(|&byte| byte != 0) {
                draft.write_all(&bytes)
            } else {
                draft.set_len(bytes.len() as u64)
            }
        })?;
        Ok(name)
    }

    /// Once every piece is stored.
    pub fn put_list(&self, pieces: &Pieces) -> io::Result<Id> {
        let (id, bytes) = (pieces.id(), pieces.names.iter().flat_map(|name| name.0).collect::<Vec<_>>());
        // What a power cut left of a whole copy would be found first.
        if !self.has(id, pieces.size) {
            crate::sys::fs::remove_path(&self.path(id))?;
        }
        self.put_in(LISTS, id, |draft| draft.write_all(&bytes)).map(|()| id)
    }

    /// `None` unless the list and each of its pieces are there, which after a power cut they may not be.
    pub(super) fn pieces_of(&self, id: Id) -> Option<Pieces> {
        let names = self.list(id).ok().filter(|names| names.len() > 1)?;
        let last = std::fs::metadata(self.part(PIECES).path(*names.last()?)).ok()?.len();
        let pieces = Pieces { size: (names.len() as u64 - 1) * PIECE + last, names };
        self.rely_on_all();
        Some(pieces).filter(|pieces| pieces.id() == id && pieces.lacking(self, &pieces.names).is_empty())
    }

    pub(super) fn is_in_pieces(&self, id: Id, size: u64) -> bool {
        size >= SMALLEST_SPLIT && self.pieces_of(id).is_some_and(|pieces| pieces.size == size)
    }

    /// Stores a large file that nobody is writing. Returns false for a small one.
    pub(super) fn put_in_pieces(&self, file: &File, size: u64) -> io::Result<bool> {
        let Some(numbers) = Pieces::numbers(size) else { return Ok(false) };
        let names = numbers.into_iter().map(|number| Pieces::name(file, size, number));
        let pieces = Pieces::new(names.collect::<io::Result<_>>()?, size);
        pieces.missing(self, None).0.into_iter().try_for_each(|number| self.put_piece(file, size, number).map(drop))?;
        self.put_list(&pieces).map(|_| true)
    }

    /// Removes the pieces that don't have the bytes that their names stand for.
    pub(super) fn drop_damaged_pieces(&self, id: Id) -> io::Result<()> {
        let stored = self.part(PIECES);
        for (number, name) in (0..).zip(self.list(id).unwrap_or_default()) {
            if !is_whole(&stored, name, number) {
                crate::sys::fs::remove_path(&stored.path(name))?;
            }
        }
        Ok(())
    }

    /// The files of the lists that are not reached, and then of the pieces that no other list names.
    pub fn spare_pieces(&self, reached: &Reached) -> io::Result<Vec<PathBuf>> {
        let files = |part| {
            let part = self.part(part);
            if part.root().exists() { part.object_files() } else { Ok(Vec::new()) }
        };
        let (mut spare, mut needed) = (Vec::new(), HashSet::new());
        for (id, path) in files(LISTS)? {
            match id.filter(|&id| reached.contains(id)) {
                Some(id) => needed.extend(self.list(id)?),
                None => spare.push(path),
            }
        }
        let unneeded = files(PIECES)?.into_iter().filter(|(name, _)| name.is_none_or(|name| !needed.contains(&name)));
        Ok(spare.into_iter().chain(unneeded.map(|(_, path)| path)).collect())
    }

    fn list(&self, id: Id) -> io::Result<Vec<Id>> {
        Ok(std::fs::read(self.part(LISTS).path(id))?.as_chunks().0.iter().copied().map(Id).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_that_a_power_cut_emptied_is_stored_again() {
        let (folder, mut file, size) =
            (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap(), SMALLEST_SPLIT + 1);
        let (store, bytes) = (Store::at(folder.path().into()), vec![7; size as usize]);
        file.write_all(&bytes).unwrap();
        let names =
            Pieces::numbers(size).unwrap().into_iter().map(|number| store.put_piece(&file, size, number).unwrap());
        let pieces = Pieces::new(names.collect(), size);
        assert_eq!(pieces.id(), Id::of(&bytes));
        std::fs::write(store.part(PIECES).path(pieces.names[3]), vec![0; PIECE as usize]).unwrap();
        assert_eq!(pieces.missing(&store, None), (vec![3], PIECE));
    }
}
