//! Times Pinfold beside its peers, with the default policy and everything on. It reports, and asserts nothing.
//!
//! `cargo bench -- NAME…` runs only those groups. `PINFOLD_BENCH_FILES` sets the size of the large repository.

mod bench;
mod calls;
mod footprint;
mod fronts;
mod history;
mod scale;
mod workloads;

use bench::Bench;

/// Its name, and whether it runs when none is named.
type Group = (&'static str, bool, fn(&Bench));

const GROUPS: [Group; 18] = [
    ("run", true, calls::run),
    ("exec", true, calls::exec),
    ("fronts", true, fronts::fronts),
    ("images", true, calls::images),
    ("edit", true, history::edit_and_rollback),
    ("start", true, history::start_and_fork),
    ("loop", true, workloads::exec_loop),
    ("output", true, workloads::output),
    ("download", true, workloads::download),
    ("batch", true, workloads::batch),
    ("overshoot", true, footprint::overshoot),
    ("build", false, workloads::build),
    ("idle", true, footprint::idle),
    ("log", true, footprint::log),
    ("history", false, scale::long_history),
    ("sessions", false, scale::many_sessions),
    ("file", false, scale::large_file),
    ("first", false, scale::first_commands),
];

fn main() {
    let named: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    println!("{:<44}{:>11}   {:<30}{:>11}   ratio", "what", "pinfold", "peer", "");
    for (name, is_usual, group) in GROUPS {
        if named.iter().any(|wanted| wanted == name) || (named.is_empty() && is_usual) {
            group(&Bench::new());
        }
    }
}
