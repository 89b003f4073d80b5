//! Kills at seeded moments, and power cuts.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::lab::{CONTENT, Ran, as_each_user};

/// For the supervisor, and again for `apply`.
const KILLS: u64 = 100;

/// The process may have just ended by itself.
fn kill(pid: i32) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
}

#[test]
fn no_acknowledged_step_is_lost_whenever_the_supervisor_is_killed() {
    as_each_user(|lab| {
        lab.host("mkdir d; for n in $(seq 20); do echo 0 >d/$n; done");
        let (source, session) = (lab.host(CONTENT), lab.start(""));
        let name = &session.name;
        // Each call gives every file the same number, and renames their folder there and back.
        let work = format!(
            "while :; do
                 $PINFOLD exec {name} --json -- sh -c 'test -d d || mv e d; n=$(date +%s%N); for f in d/*; do echo $n >$f; done; mv d e; mv e d; echo $n' >>../answers
                 $PINFOLD rollback {name} 0 >/dev/null; $PINFOLD exec {name} -- true
             done"
        );
        let began = Instant::now();
        lab.host(&work.replace("while :", "for once in 1"));
        // Long enough for a few rounds, however slow the machine.
        let (window, mut random) = ((3 * began.elapsed()).max(Duration::from_millis(150)), fastrand::Rng::with_seed(1));
        for _ in 0..KILLS {
            session.ask("resume", &[]).ok();
            let pid = session.status()["pid"].as_i64().unwrap() as i32;
            let client = lab.command("sh").args(["-ec", &work]).spawn().unwrap();
            std::thread::sleep(window.mul_f64(random.f64()));
            kill(pid);
            assert_eq!(Ran::of(client).code, 125);
        }

        session.ask("resume", &[]).ok();
        let answers = lab.host("cat ../answers");
        let acknowledged: Vec<serde_json::Value> = answers
            .lines()
            .filter(|line| line.contains("\"exited\""))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let log = session.log();
        assert!(acknowledged.len() > 10 && log.iter().any(|step| step["outcome"] == "interrupted"));
        assert!(log.iter().zip(1..).all(|(step, number)| step["step"] == number));
        let calls = log.iter().filter(|step| step["tool"] == "exec").count();
        assert_eq!(session.status()["spent"]["calls"], calls);
        for answer in acknowledged {
            session.ask("rollback", &[&answer["step"].to_string()]).ok();
            assert_eq!(
                session.sh("ls -A; cat d/* | uniq -c | xargs").out,
                format!("d\n20 {}", answer["stdout"].as_str().unwrap())
            );
        }
        assert_eq!(lab.host(CONTENT), source);
    });
}

#[test]
fn the_source_is_whole_whenever_apply_is_killed() {
    as_each_user(|lab| {
        lab.host("mkdir -p kept gone/deep; for n in $(seq 150); do echo old | tee kept/$n >gone/deep/$n; done");
        let (old, session) = (lab.host(CONTENT), lab.start(""));
        session.sh("mv gone came; for f in kept/*; do echo new >$f; done").ok();
        let new = session.sh(CONTENT).ok();
        session.ask("stop", &[]).ok();
        let began = Instant::now();
        session.ask("apply", &[]).ok();
        let (took, mut random) = (began.elapsed(), fastrand::Rng::with_seed(2));

        let (mut is_new, mut seen) = (true, [0; 3]);
        for round in 0..KILLS {
            session.ask("rollback", &[if is_new { "0" } else { "1" }]).ok();
            let apply = session.command("apply", &[]).spawn().unwrap();
            let (pid, began) = (apply.id() as i32, Instant::now());
            let child =
                || std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?.trim().parse().ok();
            // Half of the kills are aimed at the moment when files move, and take the process that moves them too.
            let mut mover = None;
            while round % 2 == 0 && mover.is_none() && crate::lab::is_alive(pid.into()) && began.elapsed() < 10 * took {
                mover = child();
            }
            std::thread::sleep(if round % 2 == 0 {
                Duration::from_micros(random.u64(..5000))
            } else {
                took.mul_f64(1.2 * random.f64())
            });
            kill(pid);
            mover.into_iter().for_each(kill);
            Ran::of(apply);
            seen[2] += u32::from(![&old, &new].contains(&&lab.try_host(CONTENT).out.trim_end().to_owned()));

            assert_eq!(lab.pinfold(&["ls"]).err, "");
            let now = lab.host(CONTENT);
            assert!(now == old || now == new, "round {round}");
            let was_applied = (now == new) != is_new;
            seen[usize::from(was_applied)] += 1;
            // The trace agrees with the source about whether it happened.
            assert_eq!(session.ask("apply", &["--dry-run"]).ok().is_empty(), was_applied, "round {round}");
            is_new = now == new;
        }
        assert!(seen.iter().all(|&count| count > 0), "undone, done and caught halfway: {seen:?}");
    });
}

#[test]
fn after_a_power_cut_a_session_opens_at_a_whole_step() {
    as_each_user(|lab| {
        let session = lab.start("");
        session.sh("echo survived >f").ok();
        session.sh("echo lost >f").ok();
        session.crash();
        // What a power cut can do to files that were not synced.
        let object = blake3::hash(b"lost\n").to_hex();
        lab.host(&format!(
            "cd \"$PINFOLD_HOME\"; sed -i '1s/.*/another-boot/' running/{0}; head -c 5 /dev/zero >store/objects/{1}/{2}
             (head -c 100 /dev/zero; echo; echo '{{\"seq\":') >>sessions/{0}/trace.jsonl",
            session.name,
            &object[..2],
            &object[2..]
        ));
        session.ask("resume", &[]).ok();
        assert_eq!(
            (session.sh("cat f").ok(), &session.log()[2]["outcome"]),
            ("survived".into(), &"interrupted".into())
        );
        session.sh("echo lost >f").ok();
        assert!(session.ask("diff", &[]).ok().contains("+lost"));
    });
}

#[test]
fn a_session_whose_guest_is_killed_stops_and_goes_on_after_a_resume() {
    as_each_user(|lab| {
        let session = lab.start("");
        session.sh("echo kept >f").ok();
        let call = session.command("exec", &["--", "sleep", "600"]).spawn().unwrap();
        session.wait_for_process("sleep");
        kill(session.guest().parse().unwrap());
        Ran::of(call).fails(125, "the container has ended");
        crate::lab::eventually("the stop", || session.status()["state"] == "stopped");
        session.ask("resume", &[]).ok();
        assert_eq!(session.sh("cat f").ok(), "kept");
    });
}
