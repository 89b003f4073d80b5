//! Timeouts and watchdogs keep running whatever else happens, and end nothing that is within its limits.

use std::fs::File;
use std::process::Child;

use rustix::process::Signal;

use crate::lab::{Lab, Ran, Session, as_each_user, as_least_user, eventually, is_alive, own_lab, signal};

/// Waits for SIGUSR1, runs its first argument, and stays.
const ON_SIGNAL: &str = "import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); os.close(os.open('/dev/shm/ready' + sys.argv[2], os.O_CREAT))
signal.sigwait([signal.SIGUSR1]); exec(sys.argv[1]); time.sleep(999)";
const FILL_MEMORY: &str = "x = b'x' * (300 << 20)";

/// The host's id of the oldest process of `program` whose last argument is the session's name.
fn find(lab: &Lab, program: &str, session: &Session) -> Option<i64> {
    lab.try_host(&format!("pgrep -of '^{program} .*{}$'", session.name)).out.trim().parse().ok()
}

/// Starts a job that runs `code` when it gets SIGUSR1, and returns its id on the host.
fn waiting_job(lab: &Lab, session: &Session, code: &str) -> i64 {
    let tag = &session.name;
    session.ask("exec", &["--background", "--", "python3", "-c", ON_SIGNAL, code, tag]).ok();
    session.sh(&format!("until test -e /dev/shm/ready{tag}; do sleep .01; done")).ok();
    find(lab, "python3", session).unwrap()
}

/// Starts a call that goes on making records until its timeout, and returns its process's id on the host.
fn endless_call(lab: &Lab, session: &Session, seconds: u64) -> (Child, i64) {
    let script = "echo begun; while :; do sleep .1; done";
    let argv = ["--timeout", &seconds.to_string(), "--", "sh", "-c", script, &session.name];
    let (mut call, mut found) = (session.command("exec", &argv).spawn().unwrap(), None);
    eventually("the call", || {
        found = find(lab, "sh", session);
        found.is_some() || call.try_wait().unwrap().is_some()
    });
    match found {
        Some(pid) => (call, pid),
        // On a very busy machine it can time out before it is seen.
        None => {
            Ran::of(call).fails(124, "timeout");
            endless_call(lab, session, 2 * seconds)
        }
    }
}

#[test]
fn limits_hold_while_the_store_is_locked() {
    as_each_user(|lab| {
        let (memory, disk, time) =
            (lab.start("limits.memory = '100MB'"), lab.start("limits.disk = '20MiB'"), lab.start(""));
        let fill_disk = "for n in range(8): open(f'/tmp/{n}', 'wb').write(bytes(8 << 20))";
        let greedy = [waiting_job(lab, &memory, FILL_MEMORY), waiting_job(lab, &disk, fill_disk)];
        let (first, endless) = endless_call(lab, &time, 5);

        let store = File::open(lab.path("state/store")).unwrap();
        store.lock().unwrap();
        let others =
            [&memory, &disk, &time].map(|session| session.command("exec", &["--", "echo", "late"]).spawn().unwrap());
        eventually("the timeout", || !is_alive(endless));
        for job in greedy {
            signal(job as u32, Signal::USR1);
            eventually("the watchdog", || !is_alive(job));
        }
        store.unlock().unwrap();

        Ran::of(first).fails(124, "timeout");
        for other in others {
            assert_eq!(Ran::of(other).out, "late\n");
        }
    });
}

/// A small file system for the state folder, which can be frozen.
struct SlowDisk<'a>(&'a Lab);

impl Drop for SlowDisk<'_> {
    fn drop(&mut self) {
        self.0.try_host("/sbin/fsfreeze -u ../state || true; $PINFOLD rm --force $(ls ../state/sessions) || true; umount -l ../state");
    }
}

#[test]
#[ignore = "needs root, for a loop device"]
fn limits_hold_while_the_disk_does_not_answer() {
    let lab = &own_lab();
    lab.host("truncate -s 64M ../disk; /sbin/mke2fs -qt ext4 ../disk; mkdir ../state; mount -o loop ../disk ../state; chmod 700 ../state");
    let _disk = SlowDisk(lab);
    let session = lab.start("");
    let (call, endless) = endless_call(lab, &session, 5);
    lab.host("/sbin/fsfreeze -f ../state");
    eventually("the timeout", || !is_alive(endless));
    lab.host("/sbin/fsfreeze -u ../state");
    Ran::of(call).fails(124, "timeout");
    session.ask("stop", &[]).ok();
    session.ask("audit", &[]).ok();
}

#[test]
fn calls_are_answered_when_the_container_stops_answering() {
    as_least_user(|lab| {
        let session = lab.start("");
        session.sh("echo kept >f").ok();
        let (running, endless) = endless_call(lab, &session, 999);
        signal(session.guest().parse().unwrap(), Signal::STOP);
        let later = session.command("exec", &["--timeout", "1s", "--", "true"]).spawn().unwrap();
        Ran::of(running).fails(125, "stopped answering");
        Ran::of(later).fails(125, "stopped answering");
        eventually("the end of its processes", || !is_alive(endless));
        session.ask("resume", &[]).ok();
        assert_eq!(session.sh("cat f").ok(), "kept");
    });
}

/// Holds 125 MiB, and starts programs from four threads, or from copies of itself.
pub const SPAWNER: &str = "import os, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
held = b'x' * (125 << 20)
def fork(_):
    if (child := os.fork()) == 0: os.execv('/bin/true', ['true'])
    os.waitpid(child, 0)
spawn = lambda _: subprocess.run(['true'], check=True)
with ThreadPoolExecutor(4) as pool:
    for start in spawn, fork: list(pool.map(start, range(int(sys.argv[1]))))";

#[test]
fn memory_that_a_child_shares_until_its_exec_is_counted_once() {
    as_each_user(|lab| {
        lab.start("limits.memory = '200MiB'").exec(&["python3", "-c", SPAWNER, "150"]).ok();
    });
}

#[test]
fn mapped_files_do_not_count_as_memory() {
    as_each_user(|lab| {
        lab.host("head -c 80M /dev/zero >data");
        let read = "import mmap; file = open('data')\nmaps = [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for _ in range(2)]\n\
                    print(sum(one[at] + 1 for one in maps for at in range(0, len(one), 4096)))";
        assert_eq!(lab.start("limits.memory = '60MiB'").python(read).ok(), "40960");
    });
}

#[test]
fn a_writer_does_not_get_further_past_the_disk_limit_among_many_files() {
    as_least_user(|lab| {
        let session = lab.start("limits.disk = '40MiB'");
        // Names of one file cost a count as much as files do, and take almost no room.
        let many = "import os; os.chdir('/tmp')\nfor d in range(100):\n  os.mkdir(f'd{d}'); open(f'd{d}/f', 'w')\n  \
                    for n in range(2000): os.link(f'd{d}/f', f'd{d}/{n}')";
        session.python(many).ok();
        // It takes the same CPU time for each MiB as a count does for a few hundred names, so load slows both alike.
        let fill = "import os\nfor n in range(300):\n  open(f'/tmp/fill{n}', 'wb').write(bytes(1 << 20)); print(n, flush=True)\n  \
                    for _ in range(600): os.stat('/tmp/d0/f')\nimport time; time.sleep(999)";
        let ran = session.python(fill).fails(137, "disk limit");
        let written: u64 = ran.out.lines().last().unwrap().parse().unwrap();
        assert!(written < 120, "{written} MiB");
    });
}

#[test]
fn a_job_that_clings_to_a_lease_holds_up_no_call_and_loses_no_work() {
    const HOLDER: &str = "import fcntl, os, signal, sys, time
fd = os.open('f', os.O_WRONLY | os.O_CREAT); os.write(fd, b'written')
def again(*_):
    try:
        if sys.argv[1] == 'retakes': fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK); return True
    except OSError: return False
signal.signal(signal.SIGIO, again)
while True:
    try: fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK); break
    except OSError: time.sleep(.01)
os.write(fd, b' twice'); open('/tmp/ready', 'w'); time.sleep(999)";
    as_least_user(|lab| {
        for manner in ["retakes", "keeps"] {
            let session = lab.start("");
            let script = "python3 -c \"$0\" $1 >/dev/null 2>&1 & until test -e /tmp/ready; do sleep .01; done";
            let mut call = session.command("exec", &["--", "sh", "-c", script, HOLDER, manner]).spawn().unwrap();
            eventually("the answer", || call.try_wait().unwrap().is_some());
            let said = Ran::of(call).err;
            assert!(manner == "retakes" || said.contains("would not give up its lease"), "{said}");
            let step = session.ask("rollback", &["0", "--json"]).json()["step"].as_u64().unwrap();
            session.ask("rollback", &[&(step - 1).to_string()]).ok();
            assert_eq!(session.ask("read", &["f"]).ok(), "written twice");
        }
    });
}

#[test]
fn a_storm_of_signals_does_not_keep_a_timeout_from_holding() {
    as_least_user(|lab| {
        let storm = "import os, signal, time
for _ in range(4): os.fork()
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 1e-5, 1e-5); time.sleep(999)";
        let session = lab.start("");
        session.ask("exec", &["--timeout", "1s", "--", "python3", "-c", storm]).fails(124, "timeout");
        session.sh("true").ok();
    });
}
