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

    /// The numbers of those that the store lacks, and their size.
    pub fn missing(&self, store: &Store) -> (Vec<u64>, u64) {
        let stored = store.part(PIECES);
        let lacks = |&number: &u64| !stored.has(self.names[number as usize], length(self.size, number));
        let numbers: Vec<_> = (0..self.names.len() as u64).filter(lacks).collect();
        let bytes = numbers.iter().map(|&number| length(self.size, number)).sum();
        (numbers, bytes)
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
        self.put_in(LISTS, id, |draft| draft.write_all(&bytes)).map(|()| id)
    }

    /// `None` unless the list and each of its pieces are there, which after a power cut they may not be.
    pub(super) fn pieces_of(&self, id: Id, size: u64) -> Option<Pieces> {
        let count = Pieces::numbers(size)?.len();
        let pieces = Pieces { names: self.list(id).ok().filter(|names| names.len() == count)?, size };
        self.rely_on_all();
        Some(pieces).filter(|pieces| pieces.id() == id && pieces.missing(self).0.is_empty())
    }

    /// Removes the pieces that don't have the bytes that their names stand for.
    pub(super) fn drop_damaged_pieces(&self, id: Id) -> io::Result<()> {
        let stored = self.part(PIECES);
        for (number, name) in (0..).zip(self.list(id).unwrap_or_default()) {
            let bytes =
                std::fs::read(stored.path(name)).ok().filter(|bytes| (1..=PIECE).contains(&(bytes.len() as u64)));
            if bytes.is_none_or(|bytes| name_of(&bytes, number) != name) {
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
