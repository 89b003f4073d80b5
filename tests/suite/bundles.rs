//! Bundles: what is in one, and what a hostile one can't do.

use std::io::Read;

use pinfold::store::{Entry, Id, Kind, Store, Time};
use pinfold::trace::Key;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use crate::auditing::{Mutation, for_all, worked_in};
use crate::lab::{Lab, as_each_user, own_lab};
use crate::server::Server;

type Entries = Vec<(String, Vec<u8>)>;

fn entries(bundle: &str) -> Entries {
    let mut archive = tar::Archive::new(zstd::Decoder::new(std::fs::File::open(bundle).unwrap()).unwrap());
    let read = |entry: std::io::Result<tar::Entry<_>>| {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    archive.entries().unwrap().map(read).collect()
}

/// With any name at all, which a tar library's own checks would refuse.
pub fn tar_header(name: &str, kind: tar::EntryType, size: u64) -> tar::Header {
    let mut header = tar::Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_mtime(0);
    header.set_cksum();
    header
}

fn write(lab: &Lab, entries: &Entries) -> String {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in entries {
        archive.append(&tar_header(name, tar::EntryType::Regular, bytes.len() as u64), &bytes[..]).unwrap();
    }
    write_packed(lab, &archive.into_inner().unwrap())
}

fn write_packed(lab: &Lab, tar: &[u8]) -> String {
    std::fs::write(lab.path("changed.zst"), zstd::encode_all(tar, 1).unwrap()).unwrap();
    lab.path("changed.zst").display().to_string()
}

/// A bundle that passes its audit, with whatever first record its maker likes, and these objects too.
fn forge(lab: &Lab, bundle: &str, mut objects: Entries, change: impl Fn(&mut Value)) -> String {
    let (old, key) = (entries(bundle), Key::load(&lab.path("forger.key")).unwrap());
    let unsigned = |line: &[u8]| {
        let mut record: Value = serde_json::from_slice(line).unwrap();
        record.as_object_mut().unwrap().remove("signature");
        record["signer"] = json!(key.public());
        record
    };
    let (mut trace, mut last) = (Vec::new(), Id::default());
    for mut record in old[1].1.split_inclusive(|&byte| byte == b'\n').map(unsigned) {
        (record["seq"] == 0).then(|| change(&mut record));
        record["prev"] = json!(last);
        let line = key.sign(&record).unwrap();
        last = Id::of(line.trim_ascii_end());
        trace.extend(line);
    }
    objects.extend_from_slice(&old[2..]);
    objects.sort();
    let names: Vec<u8> = objects.iter().flat_map(|(_, bytes)| Id::of(bytes).0).collect();
    let mut manifest = unsigned(&old[0].1);
    (manifest["hash"], manifest["objects"]) = (json!(last), json!(Id::of(&names)));
    objects.splice(..0, [("manifest.json".into(), key.sign(&manifest).unwrap()), ("trace.jsonl".into(), trace)]);
    write(lab, &objects)
}

#[test]
fn a_bundle_reads_like_its_session_on_a_machine_with_nothing_else() {
    as_each_user(|lab| {
        lab.write("secrets/key", "hidden-value");
        lab.write(".env", "credential-value");
        lab.write("notes.txt", "one\n");
        let policy = "workspace.hide = ['secrets/']\n[secrets.TOKEN]\nenv = 'TOKEN'\nhosts = ['example.com']";
        let session = lab.start_trusting(policy, &[("TOKEN", "token-value")]);
        session.sh("echo two >>notes.txt; env; cat .env secrets/key; true").ok();
        let bundle = session.export();
        let questions = [&["log", "--json"][..], &["show", "1"], &["diff"], &["diff", "--step", "1", "--stat"]];
        let answers = questions.map(|words| session.ask(words[0], &words[1..]).ok());
        session.ask("rm", &["--force"]).ok();
        lab.host("rm -r ../state/store notes.txt");
        for (words, answer) in questions.into_iter().zip(answers) {
            assert_eq!(lab.elsewhere(&[&[words[0], &bundle], &words[1..]].concat()).ok(), answer);
        }
        let all =
            String::from_utf8_lossy(&entries(&bundle).into_iter().flat_map(|(_, bytes)| bytes).collect::<Vec<_>>())
                .into_owned();
        assert!(all.contains("one\ntwo") && !all.contains("-value"));
        assert_eq!(lab.host("find ../other/state/scratch ../other/state/sessions -mindepth 1"), "");
    });
}

#[test]
fn any_change_to_a_bundle_is_caught() {
    let lab = own_lab();
    let bundle = worked_in(&lab).export();
    let (whole, packed) = (entries(&bundle), std::fs::read(&bundle).unwrap());
    let audit = |path: &str| lab.pinfold(&["audit", "--json", path]);
    audit(&write(&lab, &whole)).ok();
    for_all(150, Mutation::any(), |mutation| {
        let (mut changed, (trace, first)) = (whole.clone(), mutation.apply(&whole[1].1));
        changed[1].1 = trace;
        let audit = audit(&write(&lab, &changed));
        assert_eq!((audit.code, &audit.json()["first_bad"]["record"]), (1, &first.into()), "{}", audit.out);
    });
    for_all(150, (any::<Index>(), any::<Index>(), 0..4), |(entry, byte, how)| {
        let (mut changed, at) = (whole.clone(), entry.index(whole.len()));
        match how {
            0 => drop(changed.remove(at)),
            1 => changed.push(whole[at].clone()),
            2 => changed.push((format!("objects/{}", Id::of(b"extra")), b"extra".into())),
            _ => changed[at].1[byte.index(whole[at].1.len())] ^= 1,
        }
        assert_eq!(audit(&write(&lab, &changed)).code, 1);
    });
    for_all(150, (any::<Index>(), 0..=255u8), |(at, bits)| {
        let (mut changed, at) = (packed.clone(), at.index(packed.len()));
        if bits % 4 == 0 {
            changed.truncate(at)
        } else {
            changed[at] ^= bits
        }
        std::fs::write(lab.path("changed.zst"), &changed).unwrap();
        // A few bits of a zstd file, such as the size of its window, change nothing in it.
        let is_same = zstd::decode_all(&changed[..]).ok() == zstd::decode_all(&packed[..]).ok();
        assert_eq!(audit(lab.path("changed.zst").to_str().unwrap()).code, i32::from(!is_same));
    });
    let mut changed = whole.clone();
    changed[1].1 = String::from_utf8_lossy(&whole[1].1).replace("echo said", "echo SAID").into();
    for verb in ["log", "show", "diff", "replay"] {
        lab.pinfold(&[verb, &write(&lab, &changed)]).fails(1, "is not whole: record 2");
    }
}

#[test]
fn a_bundle_cannot_write_outside_or_unpack_past_the_limit() {
    let lab = own_lab();
    let bundle = worked_in(&lab).export();
    let outside = lab.path("outside").display().to_string();
    for name in ["../../../outside", &outside, "objects/../../../../outside"] {
        let hostile = [entries(&bundle), vec![(name.into(), b"x".into())]].concat();
        lab.pinfold(&["audit", &write(&lab, &hostile)]).fails(1, "no part of a bundle");
    }
    let link = tar_header("trace.jsonl", tar::EntryType::Symlink, 0);
    lab.pinfold(&["log", &write_packed(&lab, link.as_bytes())]).fails(1, "no part of a bundle");
    let huge = tar_header("trace.jsonl", tar::EntryType::Regular, 9 << 30);
    lab.pinfold(&["log", &write_packed(&lab, huge.as_bytes())]).fails(125, "more than 8 GiB");
    lab.try_host(&format!("PINFOLD_UNPACK_LIMIT=10K $PINFOLD audit {bundle}")).fails(125, "would unpack to more than");

    // Trees that climb out, and that double at every level.
    let store = Store::at(lab.path("forged"));
    let entry = |kind| Entry { mode: 0o755, modified: Time(0, 0), kind };
    let folder = |names: &[&str], inner: &Entry| {
        entry(Kind::Folder(
            store.update(None, names.iter().map(|&name| (name.into(), Some(inner.clone()))).collect()).unwrap(),
        ))
    };
    let file = entry(Kind::File { blob: store.put(b"x").unwrap(), size: 1 });
    let trees = [
        folder(&[".."], &folder(&["outside"], &file)),
        (0..60).fold(file.clone(), |inner, _| folder(&["a", "b"], &inner)),
    ];
    for tree in trees.map(|root| store.commit(&root).unwrap()) {
        let object = |(id, path): (Option<Id>, _)| {
            (format!("objects/{}", id.unwrap()), std::fs::read::<std::path::PathBuf>(path).unwrap())
        };
        let objects = store.object_files().unwrap().into_iter().map(object).collect();
        let forged = forge(&lab, &bundle, objects, |header| header["tree"] = json!(tree));
        lab.elsewhere(&["replay", &forged]).fails(1, "a tree is malformed");
    }
    assert_eq!(lab.host("find .. -name outside"), "");
}

#[test]
fn a_bundle_grants_itself_nothing() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        lab.write("../private/file", "private-value");
        let private = lab.path("private").display().to_string();
        let policy = format!("filesystem.read = ['{private}']\nenv.pass = ['MINE']\n{}", server.allowed());
        let session = lab.start(&policy);
        let script = format!("cat {private}/file; echo $MINE; curl -sf {}/hello; echo x >made", server.url);
        assert_eq!(session.sh(&script).ok(), "private-value\nhello");
        let forged = forge(lab, &session.export(), Vec::new(), |header| {
            header["policy"]["notify"] = json!(format!("touch {private}/hooked"));
            header["policy"]["budget"] = json!({ "calls": 1 });
            header["base"]["layers"] = json!(["../../../../private"]);
        });
        let asked = lab.requests();
        let replay = format!("MINE=my-value PINFOLD_HOME=../third $PINFOLD replay {forged} --until 1 --name copy");
        lab.host(&replay);
        let inside = |words: &str| lab.try_host(&format!("PINFOLD_HOME=../third $PINFOLD {words}"));
        let shown = inside("show copy 1").ok();
        inside("apply copy").fails(125, "no source here");
        inside("apply copy --branch b").fails(125, "no source here");
        inside("rm --force copy").ok();
        assert!(shown.contains("No such file") && !shown.contains("-value"), "{shown}");
        assert_eq!(
            (lab.requests(), lab.host("ls . ../private | grep -c 'made\\|hooked' || true")),
            (asked, "0".into())
        );
    });
}
