//! Many sessions at once, among kills and greedy neighbours.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::lab::{Lab, Ran, as_each_user, eventually};
use crate::parallel_calls::at_once;
use crate::watchdogs::SPAWNER;

const SESSIONS: usize = 200;
const CALLERS: usize = 8;
const LIMITS: &str = "limits = { memory = '256MiB', processes = 64, disk = '32MiB', cpus = 1, timeout = '2m' }\n";
/// The limits bound each of these, and so does its timeout.
const GREEDY: [&str; 3] = [
    "bash -c 'b() { b & b & wait; }; b' 2>/dev/null",
    "yes flood",
    "rm -f /tmp/fill; head -c 100M /dev/zero >/tmp/fill",
];

/// Prints each MiB that it has filled, of memory or else of disk, up to 1 GiB and at no more than 500 MiB a second.
const FILLER: &str = "import os, sys, time
os.mkdir('/tmp/fill'); held = []
for n in range(1, 1025):
    held.append(b'x' * (1 << 20)) if sys.argv[1] == 'memory' else open(f'/tmp/fill/{n}', 'wb').write(bytes(1 << 20))
    print(n, flush=True); time.sleep(0.002)";
/// What that fills in a quarter of a second.
const MOST_OVERSHOOT_MIB: usize = 128;

/// Work that goes on beside the soak's callers. Each round checks its own result, and returns a figure.
type Neighbour<'a> = (&'static str, Box<dyn Fn(usize) -> usize + Sync + 'a>);

fn neighbours(lab: &Lab) -> Vec<Neighbour<'_>> {
    let mut all: Vec<Neighbour> = Vec::new();
    for script in GREEDY {
        let session = lab.start(LIMITS);
        let round = move |_| {
            let answer = session.ask("exec", &["--json", "--timeout", "2s", "--", "sh", "-c", script]).json();
            assert!(
                answer["outcome"] == "timed_out" || answer["outcome"] == "over_limit",
                "{script}: {}",
                answer["outcome"]
            );
            0
        };
        all.push((script, Box::new(round)));
    }
    for (what, limit) in [("memory", 256), ("disk", 32)] {
        // The lab's one policy file is written again by each start.
        lab.write("../limits.toml", LIMITS);
        let round = move |_| {
            let session = lab.session(lab.pinfold(&["start", "--policy", "../limits.toml"]).ok());
            let ran = session.exec(&["python3", "-c", FILLER, what]).fails(137, &format!("{what} limit"));
            session.ask("rm", &["--force"]).ok();
            let overshoot = ran.out.lines().count().saturating_sub(limit);
            assert!(overshoot <= MOST_OVERSHOOT_MIB, "{overshoot} MiB past the {what} limit");
            overshoot
        };
        all.push((what, Box::new(round)));
    }
    let session = lab.start("limits.memory = '200MiB'");
    all.push(("thread pools", Box::new(move |_| session.exec(&["python3", "-c", SPAWNER, "40"]).ok().len())));

    let content = |round: usize| (0..4).map(|line| format!("<{line}:{round}>\n")).collect::<String>();
    let session = lab.start("budget.calls = 1_000_000");
    session.sh(&format!("printf '{}' >f", content(0))).ok();
    let round = move |round| {
        let edit = |line| {
            let [old, new] = [round, round + 1].map(|round| format!("<{line}:{round}>"));
            session.command("edit", &["f", "--old", &old, "--new", &new])
        };
        at_once((0..4).map(edit)).into_iter().for_each(|ran| _ = ran.ok());
        assert_eq!(session.ask("read", &["f"]).out, content(round + 1));
        0
    };
    all.push(("parallel edits", Box::new(round)));
    all.push(("gc", Box::new(|_| lab.pinfold(&["gc", "--json"]).json()["objects"].as_u64().unwrap() as usize)));
    all
}

fn descriptors(lab: &Lab, name: &str) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", lab.session(name).status()["pid"])).unwrap().count()
}

/// Every cgroup that a running or crashed session has noted.
fn cgroups(lab: &Lab, name: &str) -> Vec<String> {
    let marker = std::fs::read_to_string(lab.path(&format!("state/running/{name}"))).unwrap_or_default();
    marker.lines().nth(1).and_then(|line| serde_json::from_str(line).ok()).unwrap_or_default()
}

#[test]
#[ignore = "takes minutes; PINFOLD_SOAK_CALLS sets how many calls it makes"]
fn two_hundred_sessions_lose_nothing_and_leak_nothing_among_kills_and_greedy_neighbours() {
    as_each_user(soak);
}

fn soak(lab: &Lab) {
    let calls = std::env::var("PINFOLD_SOAK_CALLS").map_or(100_000, |calls| calls.parse().unwrap());
    let each = calls / SESSIONS;
    let policy = lab.policy(&format!("{LIMITS}budget.calls = {each}"));
    let names: Vec<_> = (0..SESSIONS).map(|_| lab.pinfold(&["start", "--policy", &policy]).ok()).collect();
    let (is_over, made) = (AtomicBool::new(false), Mutex::new(BTreeSet::new()));
    println!("memory is held by: {}", lab.session(&names[0]).status()["enforcement"]["memory"]);
    // The first is never killed, so that it shows what a long life leaks.
    let descriptors_before = descriptors(lab, &names[0]);

    let work = |own: &[String]| {
        let mut acknowledged = vec![Vec::new(); own.len()];
        let mut open: Vec<_> = (0..own.len()).collect();
        for number in 0.. {
            open.retain(|&index| {
                let session = lab.session(&own[index]);
                let answer = session.call(&format!("echo {number} >>log"));
                if answer["outcome"] == "over_budget" {
                    return false;
                }
                if answer["error"].is_null() {
                    assert_eq!(answer["exit_code"], 0, "{answer}");
                    acknowledged[index].push((answer["step"].as_u64().unwrap(), number));
                } else {
                    // It can be killed again as it resumes.
                    session.ask("resume", &[]);
                }
                true
            });
            if open.is_empty() {
                break;
            }
            assert!(number < 10 * each + 100, "{} never came back", own[open[0]]);
        }
        acknowledged
    };
    let kill = || {
        let (mut random, mut kills) = (fastrand::Rng::with_seed(1), 0);
        while !is_over.load(Relaxed) {
            let name = &names[random.usize(1..SESSIONS)];
            if let Some(pid) = lab.session(name).status()["pid"].as_u64() {
                made.lock().unwrap().extend(cgroups(lab, name));
                kills += usize::from(kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).is_ok());
            }
            std::thread::sleep(Duration::from_millis(random.u64(..1000)));
        }
        kills
    };
    let neighbours = neighbours(lab);
    let (acknowledged, kills) = std::thread::scope(|scope| {
        for (name, round) in &neighbours {
            let is_over = &is_over;
            scope.spawn(move || {
                let figures: Vec<_> = (0..).take_while(|&n| n == 0 || !is_over.load(Relaxed)).map(round).collect();
                println!("{name}: {} rounds, at most {}", figures.len(), figures.iter().max().unwrap());
            });
        }
        let killer = scope.spawn(kill);
        let callers: Vec<_> = names.chunks(SESSIONS / CALLERS).map(|own| scope.spawn(|| work(own))).collect();
        let ended: Vec<_> = callers.into_iter().map(|caller| caller.join()).collect();
        is_over.store(true, Relaxed);
        (ended.into_iter().flat_map(Result::unwrap).collect::<Vec<_>>(), killer.join().unwrap())
    });
    let answered: usize = acknowledged.iter().map(Vec::len).sum();
    println!("{answered} calls answered, {kills} supervisors killed");
    assert!(kills > 0 && answered + kills >= each * SESSIONS);
    eventually("the descriptors' closing", || descriptors(lab, &names[0]) <= descriptors_before + 4);

    made.lock().unwrap().extend(names.iter().flat_map(|name| cgroups(lab, name)));
    lab.pinfold(&["stop", "--all"]).ok();
    for (name, acknowledged) in names.iter().zip(acknowledged) {
        let session = lab.session(name);
        let (log, patch) = (session.log(), session.ask("diff", &[]).ok());
        let written: BTreeSet<usize> = patch.lines().filter_map(|line| line.strip_prefix('+')?.parse().ok()).collect();
        for (step, number) in acknowledged {
            assert_eq!(log[step as usize - 1]["argv"][2], format!("echo {number} >>log"));
            assert!(written.contains(&number), "{name} lost step {step}");
        }
        assert!(written.len() <= each && session.status()["spent"]["calls"] == each, "{name}");
        session.ask("audit", &[]).ok();
    }
    let leftover =
        format!("find /proc/[0-9]*/exe -maxdepth 0 -lname {} 2>/dev/null || true", lab.path("pinfold").display());
    eventually("the last process's end", || lab.host(&leftover).is_empty());
    assert_eq!(made.into_inner().unwrap().iter().find(|path| std::path::Path::new(path).exists()), None);
    assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(lab.path("").to_str().unwrap()));
}

#[test]
fn a_full_disk_stops_a_session_and_loses_no_step() {
    as_each_user(|lab| {
        // In a mount namespace of the test's own, which an engine could not see into.
        let script = "export PINFOLD_BACKEND=native PINFOLD_HOME=$PWD/../small/state; mkdir ../small; mount -t tmpfs -o size=8m small ../small
             trap '$PINFOLD rm --force s' EXIT; $PINFOLD start --name s; $PINFOLD exec s -- sh -c 'echo kept >first'
             $PINFOLD exec s -- sh -c 'head -c 5M /dev/urandom >too-large' || echo $?
             mount -o remount,size=16m ../small; $PINFOLD resume s; $PINFOLD exec s -- test -s too-large; $PINFOLD rollback s 1 >/dev/null
             cat /dev/zero >../small/fill || true
             for try in $(seq 20); do $PINFOLD exec s -- true || { echo $?; break; }; done
             rm ../small/fill; $PINFOLD resume s; $PINFOLD exec s -- sh -c 'cat first; ls'; $PINFOLD stop s; $PINFOLD audit s >/dev/null";
        let namespace: &[&str] = if lab.is_root() { &["-m"] } else { &["-m", "--map-current-user", "--keep-caps"] };
        let ran = Ran::of(lab.command("unshare").args(namespace).args(["sh", "-ec", script]).spawn().unwrap());
        assert!(ran.err.contains("No space left"), "{ran:?}");
        assert_eq!(ran.ok(), "s\n125\n125\nkept\nfirst");
    });
}
