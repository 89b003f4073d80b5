//! Random operations, rollbacks, undos and forks, checked against a plain folder.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold::store::{Contents, Entry, Kind, Store};
use pinfold::text::Text;

use crate::lab::{Lab, Session, feed, in_each_view};

const CHURN: &str = include_str!("programs/churn.py");
const ROUNDS: usize = 50;

/// By path in hex: kind, mode, content in hex, and time.
type Listing = BTreeMap<String, (String, u32, String, i128)>;

fn timeless(listing: &Listing) -> Listing {
    listing
        .iter()
        .map(|(path, (kind, mode, content, _))| (path.clone(), (kind.clone(), *mode, content.clone(), 0)))
        .collect()
}

/// Runs the program on the model, which is the source itself: a session never sees it change.
fn on_model(lab: &Lab, argument: &str, input: &Listing) -> Listing {
    let ran = feed(lab.command("python3").args(["-c", CHURN, argument]), &serde_json::to_vec(input).unwrap());
    timeless(&serde_json::from_str(&ran.ok()).unwrap())
}

fn in_session(session: &Session, argument: &str) -> Listing {
    serde_json::from_str(&session.exec(&["python3", "-c", CHURN, argument]).ok()).unwrap()
}

/// What the store holds for the session's last step.
fn checkpoint(lab: &Lab, session: &Session) -> Listing {
    fn add(contents: &Contents, path: &Text, folder: &Entry, listing: &mut Listing) {
        for (name, entry) in contents.store.entries(folder.folder()).unwrap() {
            let path = path.join(&name);
            let kind = match entry.kind {
                Kind::File { .. } => "file",
                Kind::Link(_) => "link",
                Kind::Folder(_) => "folder",
            };
            let time = i128::from(entry.modified.0) * 1_000_000_000 + i128::from(entry.modified.1);
            listing.insert(
                hex::encode(&path.0),
                (kind.into(), entry.mode, hex::encode(contents.read(&path, &entry).unwrap()), time),
            );
            add(contents, &path, &entry, listing);
        }
    }
    let trace = lab.trace(&session.name);
    let tree =
        serde_json::from_value(trace.iter().rfind(|record| record["type"] == "step").unwrap()["tree"].clone()).unwrap();
    let contents = Contents::new(
        Arc::new(Store::at(lab.path("state/store"))),
        &serde_json::from_value(trace[0]["base"].clone()).unwrap(),
    )
    .unwrap();
    let mut listing = Listing::new();
    add(&contents, &Text::default(), &contents.store.root_of(tree).unwrap(), &mut listing);
    listing
}

/// `now` without the step from `before` to `after`, if no later step has touched what it did.
fn plainly_undone(before: &Listing, after: &Listing, now: &Listing) -> Option<Listing> {
    let mut undone = now.clone();
    for path in before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path)) {
        (now.get(path) == after.get(path)).then_some(())?;
        match before.get(path) {
            Some(old) => undone.insert(path.clone(), old.clone()),
            None => undone.remove(path),
        };
    }
    let has_parent = |path: &String| {
        let parent = Text(hex::decode(path).unwrap()).parent();
        parent.is_empty() || undone.get(&hex::encode(parent.0)).is_some_and(|(kind, ..)| kind == "folder")
    };
    undone.keys().all(has_parent).then_some(undone)
}

#[test]
fn history_matches_a_plain_folder_and_each_checkpoint_matches_a_full_scan() {
    let seed = std::cell::Cell::new(std::env::var("PINFOLD_TEST_SEED").map_or(0, |seed| seed.parse().unwrap()));
    let undone = std::cell::Cell::new(0);
    in_each_view(|lab| {
        println!("seed {}", seed.get());
        let mut random = fastrand::Rng::with_seed(seed.replace(seed.get() + 1));
        (0..10).for_each(|_| drop(on_model(lab, &random.u32(..).to_string(), &Listing::new())));
        let mut session = lab.start("");
        // The workspace after each step.
        let mut history = vec![in_session(&session, "list"); 2];
        for _ in 0..ROUNDS {
            let (step, now) = (random.usize(1..history.len()), history[history.len() - 1].clone());
            let (choice, argument) = (random.usize(..10), step.to_string());
            let mut expected = None;
            if choice < 6 {
                let seed = random.u32(..).to_string();
                history.push(in_session(&session, &seed));
                assert_eq!(timeless(&history[history.len() - 1]), on_model(lab, &seed, &Listing::new()));
                assert_eq!(checkpoint(lab, &session), history[history.len() - 1]);
                continue;
            }
            random.bool().then(|| session.ask("stop", &[]).ok());
            if choice < 8 {
                let step = (history.len() - 1).saturating_sub(random.usize(..4)).max(1);
                let plain = plainly_undone(&timeless(&history[step - 1]), &timeless(&history[step]), &timeless(&now));
                let ran = session.ask("undo", &[&step.to_string()]);
                if ran.code == 0 {
                    history.push(checkpoint(lab, &session));
                } else {
                    assert!(ran.fails(1, "conflict").out.is_empty() && plain.is_none());
                    expected = Some(now);
                }
                plain.iter().for_each(|plain| assert_eq!(&timeless(&history[history.len() - 1]), plain));
                undone.set(undone.get() + usize::from(plain.is_some()));
            } else if choice == 8 {
                session.ask("rollback", &[&argument]).ok();
                history.push(history[step].clone());
            } else {
                session = lab.session(session.ask("fork", &["--at", &argument]).ok());
                history.truncate(step + 1);
            }
            session.ask("resume", &[]).ok();
            let expected = expected.unwrap_or_else(|| history[history.len() - 1].clone());
            assert_eq!((&in_session(&session, "list"), &checkpoint(lab, &session)), (&expected, &expected));
            on_model(lab, "load", &expected);
            history.push(expected);
        }
    });
    assert!(undone.get() > 0);
}
