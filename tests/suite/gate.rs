//! The gate fails and kills nothing that is allowed, and that would work outside.

use std::collections::BTreeSet;

use crate::lab::{as_each_user, eventually};

/// Runs `./tool` again and again, while another process keeps replacing it with each of its arguments in turn. Prints what
/// each run printed, or its signal.
const SWAP: &str = "import itertools, os, subprocess, sys
def place(program): os.link(program, 'next'); os.rename('next', 'tool')
def swap():
    for program in itertools.cycle(sys.argv[1:]): place(program)
place(sys.argv[-1])
if (swapper := os.fork()) == 0: swap()
for _ in range(200):
    try: ran = subprocess.run(['./tool', '/a/b'], capture_output=True, text=True)
    except PermissionError: print('refused')
    else: print(ran.stdout.strip() if ran.returncode == 0 else ran.returncode)
os.kill(swapper, 9)";

#[test]
fn a_program_that_is_replaced_as_it_starts_is_judged_as_what_really_runs() {
    as_each_user(|lab| {
        lab.host("cp /usr/bin/basename /usr/bin/dirname .");
        let session = lab.start("");
        let printed = session.exec(&["python3", "-c", SWAP, "basename", "dirname"]).ok();
        assert_eq!(printed.lines().collect::<BTreeSet<_>>(), ["/a", "b"].into());
        // The trace names the program that printed each line.
        let step = session.ask("show", &["1", "--json"]).json();
        let runs = step["processes"].as_array().unwrap().iter().filter(|process| process["argv"][0] == "./tool");
        let named: Vec<_> =
            runs.map(|run| if run["needs"].to_string().contains("dirname") { "/a" } else { "b" }).collect();
        assert_eq!(named, printed.lines().collect::<Vec<_>>());

        let session = lab.start("commands.deny = ['dirname']");
        let printed = session.exec(&["python3", "-c", SWAP, "basename", "dirname"]).ok();
        assert!(
            printed.lines().all(|line| ["b", "refused", "-9"].contains(&line)) && printed.contains("b\n"),
            "{printed}"
        );

        let session = lab.start("budget.commands = { dirname = 3 }");
        let printed = session.exec(&["python3", "-c", SWAP, "basename", "dirname"]).ok();
        assert!(printed.lines().filter(|&line| line == "/a").count() <= 3, "{printed}");
        session.ask("stop", &[]).ok();
        session.ask("audit", &[]).ok();
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn signals_do_not_fail_the_calls_that_the_gate_holds() {
    as_each_user(|lab| {
        lab.write("interrupted.py", include_str!("programs/interrupted.py"));
        let session = lab.start("");
        for source in ["timer", "process", "group", "children"] {
            assert_eq!(session.exec(&["python3", "interrupted.py", source]).ok(), "0", "{source}");
        }
        // Each job's SIGCHLD may come just as the shell execs.
        let script = "for i in $(seq 60); do dash -c 'for j in 1 2 3 4 5 6; do /bin/true & done; exec /bin/true' || echo failed; done";
        assert_eq!(session.sh(script).ok(), "");
    });
}

#[test]
fn a_process_with_a_timer_can_be_stopped_continued_and_rolled_back_beside() {
    as_each_user(|lab| {
        let session = lab.start("");
        let code = "import os, signal, subprocess, threading, time
signal.signal(signal.SIGALRM, lambda *_: None)
if (child := os.fork()) == 0:
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    os.kill(os.getpid(), signal.SIGSTOP)
    threads = [threading.Thread(target=subprocess.run, args=[['true']]) for _ in range(8)]
    [thread.start() for thread in threads]; [thread.join() for thread in threads]
    threading.Thread(target=time.sleep, args=[999]).start()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    threading.Thread(target=os.execv, args=['/bin/sh', ['sh', '-c', 'exit 7']]).start(); time.sleep(999)
print(os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])); os.kill(child, signal.SIGCONT)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))";
        assert_eq!(session.python(code).ok(), lab.host(&format!("python3 - <<'END'\n{code}\nEND")));
        let ticking = "import signal as s, time; s.signal(s.SIGALRM, lambda *_: print(flush=True)); s.setitimer(0, .01, .01); time.sleep(999)";
        let job =
            session.ask("exec", &["--background", "--json", "--", "python3", "-c", ticking]).json()["job"].to_string();
        let ticks = || session.ask("jobs", &["--output", &job]).out.len();
        eventually("a tick", || ticks() > 0);
        session.ask("rollback", &["0"]).ok();
        let before = ticks();
        eventually("more ticks", || ticks() > before);
        session.ask("jobs", &["--kill", &job]).ok();
    });
}

#[test]
fn a_script_that_is_replaced_as_it_starts_needs_no_rule_for_env() {
    as_each_user(|lab| {
        lab.host(
            "for shell in sh bash; do printf '#!/usr/bin/env %s\\necho ran\\n' $shell >by-$shell; done; chmod +x by-*",
        );
        let session =
            lab.start("extends = 'minimal'\ncommands = { allow = ['python3', 'sh', 'bash'], workspace = true }");
        let printed = session.exec(&["python3", "-c", SWAP, "by-sh", "by-bash"]).ok();
        assert_eq!(printed.lines().collect::<BTreeSet<_>>(), ["ran"].into());
    });
}
