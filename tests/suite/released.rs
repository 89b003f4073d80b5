//! What the first release stored must open whole in every later one. `fixtures/make` had that release write the
//! archives, and shows what went into them. What it printed about them is in their folder `said`.

use serde_json::Value;

use crate::lab::{Lab, Ran, as_each_user};

const SESSIONS: [&str; 3] = ["work", "side", "job"];
/// Describes the small files of the session `work`, and gives [`WORK`] from its second step on.
const DESCRIBE: &str = "cat notes deep/leaf; readlink link; ./tool; test ! -e gone";
const WORK: &str = "one\ntwo\nleaf\nnotes\nrun";

/// An archive, unpacked into a lab.
struct Released<'a>(&'a Lab);

impl<'a> Released<'a> {
    fn unpack(lab: &'a Lab) -> Self {
        let name = if lab.is_root() { "root" } else { "user" };
        let packed = format!("{}/tests/suite/fixtures/0.1.0/{name}.tar.zst", env!("CARGO_MANIFEST_DIR"));
        let archive = zstd::decode_all(std::fs::File::open(packed).unwrap()).unwrap();
        crate::lab::feed(lab.command("tar").args(["-xp", "--numeric-owner", "-C", ".."]), &archive).ok();
        Self(lab)
    }

    /// Runs a script in the source, with the lab mounted on `/tmp`, where the archive was made.
    fn sh(&self, script: &str) -> Ran {
        let mut command = self.0.command("unshare");
        let mut enter = "mount --bind .. /tmp; cd /tmp/project; exec".to_owned();
        if !self.0.is_root() {
            // An ordinary user gets the right to mount for that one act.
            command.args(["--map-current-user", "--keep-caps"]);
            enter += " setpriv --inh-caps=-all --ambient-caps=-all";
        }
        command.args(["--mount", "sh", "-ec", &format!("{enter} sh -ec \"$0\""), script]);
        command.envs([("HOME", "/tmp/home"), ("PINFOLD_HOME", "/tmp/state"), ("PATH", "/usr/bin:/bin:/tmp")]);
        Ran::of(command.env_remove("PINFOLD_BACKEND").spawn().unwrap())
    }

    fn said(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path("said").join(name)).unwrap().trim_end().to_owned()
    }

    /// The command prints all that the release did. It may have more fields.
    #[track_caller]
    fn says(&self, name: &str, command: &str) {
        let values =
            |text: &str| serde_json::Deserializer::from_str(text).into_iter::<Value>().map(Result::unwrap).collect();
        assert_includes(&values(&self.sh(command).ok()), &values(&self.said(name)), command);
    }

    #[track_caller]
    fn prints(&self, command: &str, expected: &[u8]) {
        let ran = self.sh(command);
        assert!(ran.code == 0 && ran.bytes == expected, "{command}: {} bytes\n{}", ran.bytes.len(), ran.err);
    }
}

#[track_caller]
fn assert_includes(now: &Value, then: &Value, place: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            // The room that files take depends on the file system.
            for (name, value) in fields.iter().filter(|(name, _)| *name != "disk_bytes") {
                assert_includes(&now[name], value, &format!("{place}.{name}"));
            }
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            for (index, (now, then)) in now.iter().zip(then).enumerate() {
                assert_includes(now, then, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

/// The file that is stored in pieces, as step 3 wrote it.
fn large_at_first() -> Vec<u8> {
    let piece = |number| format!("piece {number}\n").repeat(1 << 17).into_bytes()[..1 << 20].to_vec();
    (1..=17).map(piece).collect::<Vec<_>>().concat()
}

/// As step 4 left it.
fn large() -> Vec<u8> {
    let mut bytes = large_at_first();
    bytes[5_000_000..][..7].copy_from_slice(b"changed");
    bytes
}

#[test]
fn a_released_state_folder_reads_as_it_did() {
    as_each_user(|lab| {
        let released = Released::unpack(lab);
        // Nothing that a session needs is taken for garbage.
        released.sh("pinfold gc").ok();
        released.says("ls", "pinfold ls --json");
        for session in SESSIONS {
            for verb in ["status", "log", "audit"] {
                released.says(&format!("{verb}-{session}"), &format!("pinfold {verb} {session} --json"));
            }
            released.says(&format!("show-{session}"), &format!("pinfold show {session} 1 --json"));
        }
        for (session, options) in [("work", "--to 2"), ("side", ""), ("job", "")] {
            let patch = released.sh(&format!("pinfold diff {session} {options}")).ok();
            assert_eq!(patch, released.said(&format!("diff-{session}")));
        }
        assert_eq!(released.sh("pinfold diff work --step 4 --name-status").ok(), "M\tlarge");
    });
}

#[test]
fn released_sessions_can_be_resumed_rolled_back_forked_and_applied() {
    as_each_user(|lab| {
        let released = Released::unpack(lab);
        released.sh("pinfold resume work").ok();
        assert_eq!(released.sh(&format!("pinfold exec work -- sh -ec '{DESCRIBE}'")).ok(), WORK);
        released.prints("pinfold exec work -- cat large", &large());
        let left = released.sh("pinfold status work --json").json()["budget_left"].take();
        assert_eq!((&left["calls"], &left["counters"]["pages"]), (&44.into(), &7.into()));
        released.sh("pinfold stop work; pinfold fork work --at 3 --name earlier").ok();
        released.prints("pinfold exec earlier -- cat large", &large_at_first());

        released.sh("pinfold rollback side 1; pinfold resume side").ok();
        assert_eq!(released.sh("pinfold exec side -- sh -c 'ls; cat notes'").ok(), "gone\nnotes\ntool\none\ntwo");
        released.sh("pinfold rollback side 2").ok();
        assert_eq!(released.sh("pinfold exec side -- cat aside").ok(), "aside");

        // The task needs no `--force`, because its verification still counts.
        released.sh("pinfold apply job; pinfold verify job; pinfold apply work").ok();
        assert_eq!(released.sh(&format!("cat result; {DESCRIBE}")).ok(), format!("done\n{WORK}"));
        released.prints("cat large", &large());
        released.sh("pinfold stop --all; for name in work side job earlier; do pinfold audit $name; done").ok();
    });
}

#[test]
fn a_released_bundle_and_a_new_export_of_its_session_open_on_another_machine() {
    as_each_user(|lab| {
        let released = Released::unpack(lab);
        released.sh("pinfold export work -o ../again.tar.zst; rm -r ../state; git clone -q . ../clone").ok();
        for bundle in ["../work.tar.zst", "../again.tar.zst"] {
            released.says("log-work", &format!("pinfold log {bundle} --json"));
            released.says("show-work", &format!("pinfold show {bundle} 1 --json"));
            assert_eq!(released.sh(&format!("pinfold diff {bundle} --to 2")).ok(), released.said("diff-work"));
            let audit = released.sh(&format!("pinfold audit {bundle} --key ../said/key --json")).json();
            assert_eq!((&audit["ok"], &audit["closure"], &audit["steps"]), (&true.into(), &"sealed".into(), &4.into()));
        }
        released.sh("pinfold diff ../work.tar.zst >../patch; cd ../clone; git apply ../patch").ok();
        assert_eq!(released.sh(&format!("cd ../clone; {DESCRIBE}")).ok(), WORK);
        released.prints("cat ../clone/large", &large());
        released.sh("pinfold replay ../work.tar.zst").ok();
    });
}
