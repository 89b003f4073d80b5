//! Three-way merge of text.

use std::ops::Range;

use imara_diff::{Algorithm, Diff, InternedInput};

/// Lines of the original, and the text that replaces them.
type Replacement = (Range<usize>, Vec<u8>);

/// `None` if both sides changed the same lines, or lines next to each other, in different ways.
pub fn merge(original: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let lines: Vec<&[u8]> = original.split_inclusive(|&byte| byte == b'\n').collect();
    let mut all: Vec<(usize, Replacement)> = [ours, theirs]
        .into_iter()
        .enumerate()
        .flat_map(|(side, text)| replacements(original, text).into_iter().map(move |one| (side, one)))
        .collect();
    all.sort_by_key(|(_, (range, _))| range.start);

    let (mut merged, mut done, mut rest) = (Vec::new(), 0, &all[..]);
    while let Some((_, (first, _))) = rest.first() {
        // The replacements that touch one another, and the lines that they span.
        let (mut span, mut count) = (first.clone(), 0);
        while let Some((_, (range, _))) = rest.get(count).filter(|(_, (range, _))| range.start <= span.end) {
            (span.end, count) = (span.end.max(range.end), count + 1);
        }
        let version = |wanted: usize| {
            let (mut text, mut at) = (None::<Vec<u8>>, span.start);
            for (_, (range, new)) in rest[..count].iter().filter(|(side, _)| *side == wanted) {
                text.get_or_insert_default().extend([&lines[at..range.start].concat(), new].into_iter().flatten());
                at = range.end;
            }
            text.map(|text| [text, lines[at..span.end].concat()].concat())
        };
        let text = match (version(0), version(1)) {
            (Some(ours), Some(theirs)) if ours != theirs => return None,
            (ours, theirs) => ours.or(theirs)?,
        };
        merged.extend(lines[done..span.start].concat().into_iter().chain(text));
        (done, rest) = (span.end, &rest[count..]);
    }
    merged.extend(lines[done..].concat());
    Some(merged)
}

fn replacements(original: &[u8], changed: &[u8]) -> Vec<Replacement> {
    let input = InternedInput::new(original, changed);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_no_heuristic(&input);
    let wide = |range: Range<u32>| range.start as usize..range.end as usize;
    let text = |range| input.after[wide(range)].iter().flat_map(|&token| input.interner[token]).copied().collect();
    diff.hunks().map(|hunk| (wide(hunk.before), text(hunk.after))).collect()
}

#[cfg(test)]
mod tests {
    fn merge(original: &str, ours: &str, theirs: &str) -> Option<String> {
        let lines = |text: &str| text.replace(' ', "\n").into_bytes();
        super::merge(&lines(original), &lines(ours), &lines(theirs))
            .map(|text| String::from_utf8(text).unwrap().replace('\n', " "))
    }

    #[test]
    fn changes_to_different_lines_are_both_kept() {
        assert_eq!(merge("a b c d e", "A b c d e", "a b c d E f").unwrap(), "A b c d E f");
        assert_eq!(merge("a b c d ", "b c d ", "a b c x d ").unwrap(), "b c x d ");
    }

    #[test]
    fn the_same_change_on_both_sides_is_made_once() {
        assert_eq!(merge("a b c d ", "a x b c d ", "a x b c D ").unwrap(), "a x b c D ");
    }

    #[test]
    fn changes_that_touch_conflict() {
        for (ours, theirs) in [("a X c ", "a Y c "), ("a c ", "a Y c "), ("A b c ", "a B c "), ("a b c x ", "a b c y ")]
        {
            assert_eq!(merge("a b c ", ours, theirs), None, "{ours} | {theirs}");
        }
    }
}
