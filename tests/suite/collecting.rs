//! `gc`, and the size of the store.

use crate::lab::{EVERYTHING, as_each_user, in_each_view};

#[test]
fn gc_frees_what_was_removed_and_keeps_the_rest_whole() {
    in_each_view(|lab| {
        lab.host("head -c 2000000 /dev/urandom >base");
        let [live, stopped, removed] = [(); 3].map(|()| lab.start(""));
        let states = [&live, &stopped, &removed].map(|session| {
            let state = session.sh(&format!("head -c 2000000 /dev/urandom >own; {EVERYTHING}")).ok();
            session.sh("rm base; echo later >own").ok();
            state
        });
        stopped.ask("stop", &[]).ok();
        assert!(lab.pinfold(&["ls", "--json"]).json()[1]["disk_bytes"].as_u64().unwrap() > 2_000_000);
        removed.ask("rm", &["--force"]).ok();
        let before = lab.store_bytes();
        assert!(lab.pinfold(&["gc", "--dry-run", "--json"]).json()["freed_bytes"].as_u64().unwrap() > 2_000_000);
        assert_eq!(lab.store_bytes(), before);
        assert_eq!(lab.pinfold(&["gc", "--older-than", "0s", "--json"]).json()["sessions"], serde_json::json!([]));
        assert!(before - lab.store_bytes() >= 2_000_000);

        for (session, state) in [&live, &stopped].into_iter().zip(&states) {
            session.ask("resume", &[]).ok();
            session.ask("rollback", &["1"]).ok();
            assert_eq!(&session.sh(EVERYTHING).ok(), state);
            assert_eq!(session.ask("show", &["1", "--json"]).json()["stdout"].as_str().unwrap().trim_end(), state);
            session.ask("rm", &["--force"]).ok();
        }
        lab.pinfold(&["gc"]).ok();
        assert_eq!(lab.host("find \"$PINFOLD_HOME/store\" -type f -size +0"), "");
        lab.pinfold(&["run", "--", "test", "-s", "base"]).ok();
    });
}

#[test]
fn gc_removes_a_trace_only_when_asked() {
    as_each_user(|lab| {
        lab.pinfold(&["run", "--name", "done", "--", "true"]).ok();
        for (args, removed) in [(&[][..], 0), (&["--older-than", "1h"], 0), (&["--older-than", "0s"], 1)] {
            assert_eq!(
                lab.pinfold(&[&["gc", "--json"], args].concat()).json()["sessions"].as_array().unwrap().len(),
                removed
            );
        }
    });
}

#[test]
fn gc_is_safe_while_sessions_start_and_store_the_very_objects_that_it_is_collecting() {
    as_each_user(|lab| {
        lab.host(
            "(while test ! -e ../enough; do $PINFOLD gc >/dev/null; done) & trap 'touch ../enough; wait' EXIT
             for round in $(seq 25); do
                 echo $((round % 2)) >f
                 $PINFOLD run --name s -- sh -c 'for n in $(seq 30); do echo $n >g$n; done; cat f >h' 2>/dev/null
                 $PINFOLD resume s; test $($PINFOLD exec s -- sh -c 'cmp f h && cat g* | wc -l') = 30; $PINFOLD rm --force s
             done",
        );
    });
}

#[test]
fn repeated_starts_from_a_changing_source_keep_the_store_bounded() {
    as_each_user(|lab| {
        lab.host("head -c 3000000 /dev/urandom >still; for round in $(seq 30); do head -c 300000 /dev/urandom >moving; $PINFOLD run -- true; $PINFOLD rm last; done");
        assert!(lab.store_bytes() < 7_000_000, "{}", lab.store_bytes());
    });
}
