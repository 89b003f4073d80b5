//! Replaces secrets in a stream, wherever its pieces happen to be cut.

use memchr::memmem;

/// Each text to hide, with what takes its place.
pub type Replacements = Vec<(Vec<u8>, Vec<u8>)>;

pub struct Mask {
    replacements: Replacements,
    /// The end of what has come, if it could be the start of a secret.
    held: Vec<u8>,
}

impl Mask {
    pub fn new(mut replacements: Replacements) -> Self {
        // Of two that start at one place, the longer wins.
        replacements.sort_by_key(|(secret, _)| std::cmp::Reverse(secret.len()));
        replacements.dedup();
        Self { replacements, held: Vec::new() }
    }

    pub fn whole(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        self.release(self.held.len())
    }

    /// What can be passed on now. Nothing else is delayed, so an event stream stays prompt.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let (length, longest) = (self.held.len(), self.replacements.first().map_or(0, |(secret, _)| secret.len()));
        let may_begin = |&at: &usize| {
            self.replacements
                .iter()
                .any(|(secret, _)| secret.len() > length - at && secret.starts_with(&self.held[at..]))
        };
        self.release((length.saturating_sub(longest)..length).find(may_begin).unwrap_or(length))
    }

    /// Takes the bytes before `end`, and the rest of a secret that begins among them.
    fn release(&mut self, end: usize) -> Vec<u8> {
        let found = self
            .replacements
            .iter()
            .enumerate()
            .flat_map(|(which, (secret, _))| memmem::find_iter(&self.held, secret).map(move |at| (at, which)));
        let mut found: Vec<_> = found.filter(|&(at, _)| at < end).collect();
        found.sort_unstable();
        let (mut released, mut done) = (Vec::with_capacity(end), 0);
        for (at, which) in found {
            let (secret, placeholder) = &self.replacements[which];
            if at >= done {
                released.extend_from_slice(&self.held[done..at]);
                released.extend_from_slice(placeholder);
            }
            done = done.max(at + secret.len());
        }
        released.extend_from_slice(&self.held[done..end.max(done)]);
        self.held.drain(..end.max(done));
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask() -> Mask {
        Mask::new(vec![(b"abab".into(), b"[1]".into()), (b"ababX".into(), b"[2]".into())])
    }

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        let text = b"a aabab ababX ababab. aba";
        for size in 1..=text.len() {
            let mut mask = mask();
            let mut masked: Vec<u8> = text.chunks(size).flat_map(|piece| mask.push(piece)).collect();
            masked.extend(mask.whole(b""));
            assert_eq!(String::from_utf8(masked).unwrap(), "a a[1] [2] [1]ab. aba", "{size}");
        }
    }

    #[test]
    fn only_a_possible_start_is_held_back() {
        assert_eq!(mask().push(b"data: x\n\n"), b"data: x\n\n");
        assert_eq!(mask().push(b"x ab"), b"x ");
    }
}
