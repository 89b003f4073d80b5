//! The gate fails and kills nothing that is allowed, and that would work outside.

use std::collections::BTreeSet;

use crate::lab::as_each_user;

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
