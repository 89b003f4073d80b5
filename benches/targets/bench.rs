//! A scratch folder to work in, and the way that things are timed.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub const PINFOLD: &str = env!("CARGO_BIN_EXE_pinfold");

pub struct Bench(tempfile::TempDir);

/// One thing to time. It returns how long its measured part took.
pub type Contender<'a> = &'a mut dyn FnMut() -> Duration;

impl Bench {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("pinfold-bench-").tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command, given as words, to run in `folder`.
    pub fn command(&self, folder: &Path, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(folder).stdin(Stdio::null()).env("PINFOLD_HOME", self.path("state"));
        // Cargo points this at its own folders, which would slow every program's start on one side only.
        command
            .env_remove("LD_LIBRARY_PATH")
            .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("EMAIL", "bench@example.com")]);
        command.envs(["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"].map(|name| (name, "Bench")));
        command
    }

    /// Runs a command, which must succeed, and returns what it printed.
    pub fn output(&self, folder: &Path, words: &[&str]) -> String {
        let output = self.command(folder, words).output().unwrap();
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    pub fn works(&self, words: &[&str]) -> bool {
        self.command(self.0.path(), words).output().is_ok_and(|output| output.status.success())
    }

    pub fn time(&self, folder: &Path, words: &[&str]) -> Duration {
        let mut command = self.command(folder, words);
        command.stdout(Stdio::null()).stderr(std::fs::File::create(self.path("errors")).unwrap());
        let began = Instant::now();
        let status = command.status().unwrap();
        let took = began.elapsed();
        assert!(
            status.success(),
            "{words:?}: {status}\n{}",
            std::fs::read_to_string(self.path("errors")).unwrap_or_default()
        );
        took
    }

    /// A folder of `files` different files of 4 KB, a hundred to a folder.
    pub fn files(&self, name: &str, files: usize) -> PathBuf {
        let (root, mut random) = (self.path(name), fastrand::Rng::with_seed(files as u64));
        for number in 0..files {
            let folder = root.join(format!("d{}", number / 100));
            std::fs::create_dir_all(&folder).unwrap();
            let text: String = (1..=4096).map(|at| if at % 64 == 0 { '\n' } else { random.alphanumeric() }).collect();
            std::fs::write(folder.join(format!("f{}", number % 100)), text).unwrap();
        }
        root
    }

    /// [`Self::files`], committed and packed as a clone would be.
    pub fn repository(&self, name: &str, files: usize) -> PathBuf {
        let root = self.files(name, files);
        // Git reads again any file that is as new as its index.
        self.output(&root, &["sh", "-ec", "sleep 1; git init -q; git -c core.compression=1 add -A; git -c gc.auto=0 commit -qm base; git repack -qad --window=0; sync"]);
        root
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.works(&["sh", "-c", "ls \"$PINFOLD_HOME/sessions\" | xargs -r \"$0\" rm --force", PINFOLD]);
    }
}

/// The median of each. They take turns, so that a drift in the machine's speed falls on all alike.
pub fn medians<const N: usize>(rounds: usize, mut contenders: [Contender; N]) -> [Duration; N] {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..rounds {
        contenders.iter_mut().zip(&mut times).for_each(|(contender, times)| times.push(contender()));
    }
    times.map(|mut times| {
        times.sort();
        times[times.len() / 2]
    })
}

pub enum Target {
    Faster(f64),
    AtMost(f64),
    None,
}

/// Prints one line. A peer that took no time was not there to be measured.
pub fn row(what: &str, ours: Duration, peer: &str, theirs: Duration, target: Target) {
    let millis = |time: Duration| format!("{:.2} ms", time.as_secs_f64() * 1000.0);
    let (speedup, verdict) =
        (theirs.as_secs_f64() / ours.as_secs_f64(), |is_met| if is_met { "met" } else { "MISSED" });
    let ratio = match target {
        _ if theirs.is_zero() => "not available here".into(),
        Target::Faster(least) => format!("{speedup:.1}x faster (target {least}x: {})", verdict(speedup >= least)),
        Target::AtMost(most) => {
            format!("{:.2}x the time (target {most}x: {})", 1.0 / speedup, verdict(1.0 / speedup <= most))
        }
        Target::None => format!("{:.2}x the time", 1.0 / speedup),
    };
    println!("{what:<44}{:>11}   {peer:<30}{:>11}   {ratio}", millis(ours), millis(theirs));
}
