//! Measuring text and JSON as a client will show them to the model, and cutting them to a size.

use serde_json::{Map, Value};

/// For the line that stands where text was left out.
const GAP: usize = 48;
/// A shorter string is never cut, so the names in a schema's enum stay whole.
const SHORTEST_CUT: usize = 64;
/// A list loses items before an item is made smaller than this, which leaves room for each of its fields.
const SMALLEST_ITEM: usize = 700;

/// Each character's length in `bytes`, and in a JSON string. Clients in Python spell out all that is not ASCII.
fn characters(bytes: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let escaped = |character: char| match character {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        ' '..='~' => 1,
        _ => 6 * character.len_utf16(),
    };
    bytes.utf8_chunks().flat_map(move |chunk| {
        let valid = chunk.valid().chars().map(move |character| (character.len_utf8(), escaped(character)));
        let invalid = chunk.invalid().len();
        valid.chain((invalid > 0).then_some((invalid, escaped(char::REPLACEMENT_CHARACTER))))
    })
}

pub fn of_text(bytes: &[u8]) -> usize {
    characters(bytes).map(|(_, size)| size).sum()
}

/// With a space after each comma and colon.
pub fn of_json(value: &Value) -> usize {
    match value {
        Value::String(text) => 2 + of_text(text.as_bytes()),
        Value::Array(items) => 2 + items.iter().map(|item| of_json(item) + 2).sum::<usize>(),
        Value::Object(fields) => 2 + fields.iter().map(|(key, value)| of_key(key) + of_json(value)).sum::<usize>(),
        _ => value.to_string().len(),
    }
}

fn of_key(key: &str) -> usize {
    of_text(key.as_bytes()) + 6
}

/// How many bytes from the start fit in `room`. They end between two characters.
pub fn head(bytes: &[u8], mut room: usize) -> usize {
    let mut end = 0;
    // No byte takes less room than one, so the rest need not be decoded.
    for (length, size) in characters(&bytes[..bytes.len().min(room + 4)]) {
        if size > room {
            break;
        }
        room -= size;
        end += length;
    }
    end
}

/// Where the end that fits in `room` begins.
fn tail(bytes: &[u8], room: usize) -> usize {
    let mut start = bytes.len().saturating_sub(room);
    start += bytes[start..].iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
    let mut excess = of_text(&bytes[start..]).saturating_sub(room);
    for (length, size) in characters(&bytes[start..]) {
        if excess == 0 {
            break;
        }
        excess = excess.saturating_sub(size);
        start += length;
    }
    start
}

pub fn fits(bytes: &[u8], room: usize) -> bool {
    head(bytes, room) == bytes.len()
}

/// All of `bytes` if they fit, and otherwise their start and their end.
pub fn clip(bytes: &[u8], room: usize) -> String {
    if fits(bytes, room) {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let half = room.saturating_sub(GAP) / 2;
    let (end, start) = (head(bytes, half), tail(bytes, half));
    let [head, tail] = [&bytes[..end], &bytes[start..]].map(String::from_utf8_lossy);
    format!("{head}\n[pinfold: {} bytes left out]\n{tail}", start - end)
}

/// `value` in the same shape, with the middles of its strings and the ends of its lists left out until it fits.
pub fn shrink(value: &Value, room: usize) -> Value {
    match value {
        _ if of_json(value) <= room => value.clone(),
        Value::String(text) => clip(text.as_bytes(), room.saturating_sub(2).max(SHORTEST_CUT)).into(),
        Value::Array(items) => shrink_list(items, room).into(),
        Value::Object(fields) => shrink_fields(fields, room).into(),
        _ => value.clone(),
    }
}

fn shrink_list(items: &[Value], room: usize) -> Vec<Value> {
    let mut room = room.saturating_sub(2);
    let share = (room / items.len().max(1)).saturating_sub(2).max(SMALLEST_ITEM);
    let mut kept = Vec::new();
    for item in items {
        let item = shrink(item, share);
        let Some(left) = room.checked_sub(of_json(&item) + 2) else { break };
        room = left;
        kept.push(item);
    }
    kept
}

/// Each field has an equal share of the room, and what the smaller ones don't use goes to the larger.
pub fn shrink_fields(fields: &Map<String, Value>, room: usize) -> Map<String, Value> {
    let mut room = room.saturating_sub(2);
    let mut by_size: Vec<_> = fields.iter().collect();
    by_size.sort_by_cached_key(|(key, value)| of_key(key) + of_json(value));
    let mut kept = Map::new();
    for (done, (key, value)) in by_size.into_iter().enumerate() {
        let share = room / (fields.len() - done);
        let value = shrink(value, share.saturating_sub(of_key(key)));
        if let Some(left) = room.checked_sub(of_key(key) + of_json(&value)) {
            room = left;
            kept.insert(key.clone(), value);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        let text = || prop::collection::vec(any::<char>(), 0..300).prop_map(String::from_iter);
        let leaf = prop_oneof![any::<u64>().prop_map(Value::from), text().prop_map(Value::from)];
        leaf.prop_recursive(3, 60, 20, move |inner| {
            let fields = prop::collection::vec((text(), inner.clone()), 0..8).prop_map(Value::from_iter);
            prop_oneof![prop::collection::vec(inner, 0..20).prop_map(Value::from), fields]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn any_json_can_be_made_to_fit(value in any_json(), room in 100..5000usize) {
            prop_assert!(shrink(&value, room).to_string().len() <= room);
        }

        #[test]
        fn any_bytes_can_be_clipped_or_paged(bytes in any::<Vec<u8>>(), room in 64..200usize) {
            prop_assert!(Value::from(clip(&bytes, room)).to_string().len() <= room + 2);
            let (first, rest) = bytes.split_at(head(&bytes, room));
            prop_assert_eq!(String::from_utf8_lossy(first) + String::from_utf8_lossy(rest), String::from_utf8_lossy(&bytes));
        }
    }
}
