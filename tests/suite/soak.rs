//! Many sessions at once, among kills and greedy neighbours.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pinfold::session::{CallRequest, Home};
use pinfold::trace::Outcome;
use rustix::process::{Pid, Signal, kill_process};

use crate::lab::{Lab, Ran, as_each_user, eventually, own_lab};

const SESSIONS: usize = 200;
const CALLERS: usize = 8;
const LIMITS: &str = "limits = { memory = '256MiB', processes = 64, disk = '32MiB', cpus = 1, timeout = '2m' }\n";
/// The limits bound each of these, and so does its timeout.
const GREEDY: [&str; 3] = [
    "bash -c 'b() { b & b & wait; }; b' 2>/dev/null",
    "yes flood",
    "rm -f /tmp/fill; head -c 100M /dev/zero >/tmp/fill",
];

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
    let calls = std::env::var("PINFOLD_SOAK_CALLS").map_or(100_000, |calls| calls.parse().unwrap());
    let (lab, each) = (own_lab(), calls / SESSIONS);
    let policy = lab.policy(&format!("{LIMITS}budget.calls = {each}"));
    let names: Vec<_> = (0..SESSIONS).map(|_| lab.pinfold(&["start", "--policy", &policy]).ok()).collect();
    let (home, is_over, made) =
        (Home::open(&lab.path("state")).unwrap(), AtomicBool::new(false), Mutex::new(BTreeSet::new()));
    // The first is never killed, so that it shows what a long life leaks.
    let descriptors_before = descriptors(&lab, &names[0]);

    let work = |own: &[String]| {
        let mut acknowledged = vec![Vec::new(); own.len()];
        let mut open: Vec<_> = (0..own.len()).collect();
        for number in 0.. {
            open.retain(|&index| {
                let request = CallRequest::exec(["sh", "-c", &format!("echo {number} >>log")]);
                match home.session(&own[index]).unwrap().connect().and_then(|mut client| client.call(request, &[])) {
                    Ok((answer, _)) if answer.ending.outcome == Outcome::OverBudget => return false,
                    Ok((answer, _)) => {
                        assert_eq!(answer.ending.exit_code, Some(0), "{:?}", answer.denials);
                        acknowledged[index].push((answer.step, number));
                    }
                    // It can be killed again as it resumes.
                    Err(_) => drop(lab.session(&own[index]).ask("resume", &[])),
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
            if let Some(pid) =
                home.session(name).and_then(|session| session.status()).ok().and_then(|status| status.pid)
            {
                made.lock().unwrap().extend(cgroups(&lab, name));
                kills += usize::from(kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).is_ok());
            }
            std::thread::sleep(Duration::from_millis(random.u64(..1000)));
        }
        kills
    };
    let greedy = GREEDY.map(|script| (lab.start(LIMITS), script));
    let (acknowledged, kills) = std::thread::scope(|scope| {
        for (session, script) in &greedy {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    let outcome = session.ask("exec", &["--json", "--timeout", "2s", "--", "sh", "-c", script]).json()
                        ["outcome"]
                        .take();
                    assert!(outcome == "timed_out" || outcome == "over_limit", "{outcome}");
                }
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
    eventually("the descriptors' closing", || descriptors(&lab, &names[0]) <= descriptors_before + 4);

    made.lock().unwrap().extend(names.iter().flat_map(|name| cgroups(&lab, name)));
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
