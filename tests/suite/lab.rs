//! A scratch home, source and state folder, and ways to run `pinfold` and the shell in them.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

/// Who root becomes to test as an ordinary user. It needs no account.
const ORDINARY_ID: u32 = 54_321;

/// Runs `test` as the current user, and if that is root, as an ordinary user too.
pub fn as_each_user(test: impl Fn(&Lab)) {
    in_views(&["overlay"], test);
}

/// For what takes too long to do twice: as an ordinary user alone.
pub fn as_least_user(test: impl Fn(&Lab)) {
    test(&Lab::new(rustix::process::geteuid().is_root().then_some(ORDINARY_ID), "overlay"));
}

/// [`as_each_user`], with both kinds of view.
pub fn in_each_view(test: impl Fn(&Lab)) {
    in_views(&["overlay", "folder"], test);
}

/// Whether the suite is being run for the Docker backend, with `PINFOLD_BACKEND=docker`.
pub fn is_on_docker() -> bool {
    std::env::var("PINFOLD_BACKEND").is_ok_and(|backend| backend == "docker")
}

/// For what does not depend on who runs it.
pub fn own_lab() -> Lab {
    Lab::new(None, "overlay")
}

fn in_views(views: &[&'static str], test: impl Fn(&Lab)) {
    let others = rustix::process::geteuid().is_root().then_some(Some(ORDINARY_ID));
    // Docker has the plain folder only.
    let views = if is_on_docker() { &["folder"] } else { views };
    for user in [None].into_iter().chain(others) {
        for view in views {
            println!("--- as {user:?}, {view} view");
            test(&Lab::new(user, view));
        }
    }
}

pub struct Lab {
    root: tempfile::TempDir,
    user: Option<u32>,
    /// The ordinary user's, which lets them use any engine.
    group: u32,
    pub view: &'static str,
}

/// A script that prints every path with its type, mode, time, target and content.
pub const EVERYTHING: &str =
    "find . -printf '%p %y %m %T@ %l\\n' | sort; find . -type f -print0 | sort -z | xargs -0r cksum";
/// [`EVERYTHING`], without times or `.git`.
pub const CONTENT: &str = "find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort; find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r cksum";

/// A finished command.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
    pub bytes: Vec<u8>,
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            out: text(&output.stdout),
            err: text(&output.stderr),
            bytes: output.stdout,
        }
    }

    /// Its output, trimmed. It must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}\n{}", self.out, self.err);
        self.out.trim_end().to_owned()
    }

    /// It must have exited with `code`, and said `message`.
    #[track_caller]
    pub fn fails(self, code: i32, message: &str) -> Self {
        assert!(
            self.code == code && self.err.contains(message),
            "wanted {code} and {message:?}, got {}:\n{}\n{}",
            self.code,
            self.out,
            self.err
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {}\n{}", self.out, self.err))
    }
}

impl Lab {
    fn new(user: Option<u32>, view: &'static str) -> Self {
        let engine =
            std::fs::metadata("/var/run/docker.sock").map(|socket| std::os::unix::fs::MetadataExt::gid(&socket));
        let group = engine.ok().filter(|&group| group != 0).unwrap_or(ORDINARY_ID);
        let lab = Self { group, root: tempfile::Builder::new().prefix("pinfold-test-").tempdir().unwrap(), user, view };
        // The ordinary user may not be able to reach the build folder.
        let built = env!("CARGO_BIN_EXE_pinfold");
        if std::fs::hard_link(built, lab.path("pinfold")).is_err() {
            assert!(Command::new("cp").arg(built).arg(lab.path("pinfold")).status().unwrap().success());
        }
        std::os::unix::fs::chown(lab.root.path(), user, user.map(|_| group)).unwrap();
        let set_up = "mkdir home source && git config --global user.name Tester && git config --global user.email tester@example.com \
                      && git config --global init.defaultBranch main";
        Ran::of(lab.command("sh").current_dir(lab.root.path()).args(["-c", set_up]).spawn().unwrap()).ok();
        lab
    }

    pub fn is_root(&self) -> bool {
        self.user.is_none() && rustix::process::geteuid().is_root()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn source(&self) -> PathBuf {
        self.path("source")
    }

    pub fn trace(&self, session: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(&format!("state/sessions/{session}/trace.jsonl"))).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A program to run as the lab's user, in the source. `$PINFOLD` names the binary.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .current_dir(self.source())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.envs([("PATH", "/usr/local/bin:/usr/bin:/bin"), ("LANG", "C.UTF-8"), ("PINFOLD_VIEW", self.view)]);
        command.envs(
            [("HOME", "home"), ("PINFOLD_HOME", "state"), ("PINFOLD", "pinfold")]
                .map(|(name, path)| (name, self.path(path))),
        );
        command.envs(
            ["PINFOLD_BACKEND", "DOCKER_HOST"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        match self.user {
            Some(id) => drop(command.uid(id).gid(self.group)),
            None => drop(command.envs(std::env::var_os("XDG_RUNTIME_DIR").map(|folder| ("XDG_RUNTIME_DIR", folder)))),
        }
        command
    }

    /// Runs a script on the host.
    pub fn try_host(&self, script: &str) -> Ran {
        Ran::of(self.command("sh").args(["-ec", script]).spawn().unwrap())
    }

    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        self.try_host(script).ok()
    }

    /// Writes a file in the source.
    pub fn write(&self, path: &str, content: &str) {
        let script = "mkdir -p \"$(dirname \"$0\")\" && cat >\"$0\"";
        feed(self.command("sh").args(["-c", script, path]), content.as_bytes()).ok();
    }

    pub fn commit_all(&self) {
        self.host("git init -q && git add -A && git commit -q --allow-empty -m base");
    }

    /// Builds one of `programs/` into the source.
    pub fn compile(&self, name: &str) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/suite/programs/{name}.c"));
        feed(self.command("cc").args(["-pthread", "-x", "c", "-o", name, "-"]), &std::fs::read(path).unwrap()).ok();
    }

    pub fn pinfold_command(&self, args: &[&str]) -> Command {
        let mut command = self.command(self.path("pinfold"));
        command.args(args);
        command
    }

    pub fn pinfold(&self, args: &[&str]) -> Ran {
        Ran::of(self.pinfold_command(args).spawn().unwrap())
    }

    /// Runs `pinfold` as on another machine, with a home and a state folder of its own.
    pub fn elsewhere(&self, args: &[&str]) -> Ran {
        self.host("mkdir -p ../other");
        let mut command = self.pinfold_command(args);
        command.current_dir(self.path("other")).env("HOME", self.path("other"));
        Ran::of(command.env("PINFOLD_HOME", self.path("other/state")).spawn().unwrap())
    }

    /// Writes a policy outside the source, and returns its path.
    pub fn policy(&self, text: &str) -> String {
        let path = self.path("policy.toml").to_str().unwrap().to_owned();
        self.write(&path, text);
        path
    }

    #[track_caller]
    pub fn start(&self, policy: &str) -> Session<'_> {
        self.session(self.pinfold(&["start", "--policy", &self.policy(policy)]).ok())
    }

    pub fn session(&self, name: impl Into<String>) -> Session<'_> {
        Session { lab: self, name: name.into() }
    }

    /// Whether any file in the state folder has `text` in it.
    pub fn state_contains(&self, text: &str) -> bool {
        Command::new("grep").args(["-rqsF", "-D", "skip", text]).arg(self.path("state")).status().unwrap().success()
    }

    pub fn store_bytes(&self) -> u64 {
        self.host("du -sb \"$PINFOLD_HOME/store\" | cut -f1").parse().unwrap()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let _ = self.try_host("for session in $(ls \"$PINFOLD_HOME/sessions\"); do \"$PINFOLD\" rm --force $session; done; chmod -R u+rwX ..");
    }
}

pub struct Session<'a> {
    lab: &'a Lab,
    pub name: String,
}

impl Session<'_> {
    /// `pinfold VERB NAME ARGS…`, not yet started.
    pub fn command(&self, verb: &str, args: &[&str]) -> Command {
        self.lab.pinfold_command(&[&[verb, &self.name], args].concat())
    }

    pub fn ask(&self, verb: &str, args: &[&str]) -> Ran {
        Ran::of(self.command(verb, args).spawn().unwrap())
    }

    pub fn exec(&self, argv: &[&str]) -> Ran {
        self.ask("exec", &[&["--"], argv].concat())
    }

    pub fn sh(&self, script: &str) -> Ran {
        self.exec(&["sh", "-c", script])
    }

    /// Runs a script with `--json`.
    #[track_caller]
    pub fn call(&self, script: &str) -> Value {
        self.ask("exec", &["--json", "--", "sh", "-c", script]).json()
    }

    pub fn python(&self, code: &str) -> Ran {
        self.exec(&["python3", "-c", code])
    }

    pub fn status(&self) -> Value {
        self.ask("status", &["--json"]).json()
    }

    pub fn log(&self) -> Vec<Value> {
        self.ask("log", &["--json"]).ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn changed(&self) -> String {
        self.ask("diff", &["--name-status"]).ok().replace('\t', " ").replace('\n', ", ")
    }

    /// Waits until a process of this name is running in the session.
    pub fn wait_for_process(&self, name: &str) {
        eventually(name, || self.ask("jobs", &["--json"]).out.contains(&format!("\"name\":\"{name}\"")));
    }

    /// Stops it, and returns the path of its bundle.
    pub fn export(&self) -> String {
        let path = self.lab.path(&format!("{}.tar.zst", self.name)).to_str().unwrap().to_owned();
        self.ask("stop", &[]).ok();
        self.ask("export", &["-o", &path]).ok();
        path
    }

    pub fn trace_path(&self) -> PathBuf {
        self.lab.path(&format!("state/sessions/{}/trace.jsonl", self.name))
    }

    /// The guest's pid on the host.
    pub fn guest(&self) -> String {
        self.lab.host(&match is_on_docker() {
            true => {
                format!("docker inspect -f '{{{{.State.Pid}}}}' $(docker ps -qf label=pinfold.session={})", self.name)
            }
            false => format!("pgrep -P {}", self.status()["pid"]),
        })
    }

    /// Kills the supervisor, as a crash would.
    pub fn crash(&self) {
        let pid = self.status()["pid"].as_i64().unwrap();
        signal(pid as u32, rustix::process::Signal::KILL);
        eventually("the supervisor's end", || !is_alive(pid));
    }
}

/// A step's changes, as `A path, M path`.
pub fn changes(step: &Value) -> String {
    let describe = |change: &Value| {
        format!("{} {}", change["kind"].as_str().unwrap()[..1].to_uppercase(), change["path"].as_str().unwrap())
    };
    step["changes"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>().join(", ")
}

pub fn feed(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        Ran::of(child)
    })
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: i64) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The bound only turns a hang into a failure.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
