//! Compiles a table of syscall rules to a seccomp program.
//!
//! Written here because seccompiler has neither a notify action nor a guard against the x32 ABI.

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

#[cfg(target_arch = "x86_64")]
const NATIVE_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE_ARCH: u32 = 0xc000_00b7;
#[cfg(target_arch = "riscv64")]
const NATIVE_ARCH: u32 = 0xc000_00f3;
/// x32 calls carry the native architecture, and this bit in their number.
const X32_BIT: u32 = 0x4000_0000;

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

#[derive(Clone, Copy)]
pub enum Action {
    Allow,
    Fail(i32),
    /// Reports success and does nothing.
    Pretend,
    Notify,
}

/// A test of one argument, by position. Only its low half is compared, as the kernel does for an `int`.
#[derive(Clone, Copy)]
pub enum Test {
    Is(u32, u32),
    IsNot(u32, u32),
    HasAnyOf(u32, u32),
    /// Both halves are zero.
    IsNull(u32),
}

/// Applies when all of its tests hold. The first rule that applies wins; with none, the call is allowed.
pub struct Rule {
    pub syscall: libc::c_long,
    pub tests: Vec<Test>,
    pub action: Action,
}

pub struct Program(pub(super) Vec<sock_filter>);

pub fn compile(rules: &[Rule]) -> Program {
    let foreign = answer(Action::Fail(libc::ENOSYS));
    let mut program = vec![load(ARCH), jump(BPF_JEQ, NATIVE_ARCH, 1, 0), foreign];
    program.extend([load(NUMBER), jump(BPF_JGE, X32_BIT, 0, 1), foreign]);
    let mut by_syscall: Vec<&Rule> = rules.iter().collect();
    by_syscall.sort_by_key(|rule| rule.syscall);
    let groups: Vec<_> = by_syscall.chunk_by(|a, b| a.syscall == b.syscall).collect();
    program.extend(search(&groups));
    Program(program)
}

/// A binary search on the syscall's number. The kernel runs the program for every number when it
/// is installed, so short paths make each call start sooner.
fn search(groups: &[&[&Rule]]) -> Vec<sock_filter> {
    if groups.len() > 4 {
        let (low, high) = groups.split_at(groups.len() / 2);
        let below = search(low);
        // A conditional jump reaches only 255 instructions.
        let over = sock_filter { code: (BPF_JMP | BPF_JA) as u16, jt: 0, jf: 0, k: below.len() as u32 };
        return [vec![jump(BPF_JGE, high[0][0].syscall as u32, 0, 1), over], below, search(high)].concat();
    }
    let mut code = Vec::new();
    for group in groups {
        let mut body: Vec<_> = group.iter().flat_map(|rule| apply(rule)).collect();
        if group.last().is_some_and(|rule| !rule.tests.is_empty()) {
            body.push(answer(Action::Allow));
        }
        code.push(jump(BPF_JEQ, group[0].syscall as u32, 0, body.len()));
        code.extend(body);
    }
    code.push(answer(Action::Allow));
    code
}

fn apply(rule: &Rule) -> Vec<sock_filter> {
    let low_half = |argument: u32| ARGUMENTS + 8 * argument;
    let comparisons = rule.tests.iter().flat_map(|test| match *test {
        Test::Is(argument, value) => vec![(low_half(argument), BPF_JEQ, value, true)],
        Test::IsNot(argument, value) => vec![(low_half(argument), BPF_JEQ, value, false)],
        Test::HasAnyOf(argument, bits) => vec![(low_half(argument), BPF_JSET, bits, true)],
        Test::IsNull(argument) => [0, 4].map(|half| (low_half(argument) + half, BPF_JEQ, 0, true)).into(),
    });
    comparisons.fold(vec![answer(rule.action)], |rest, (offset, operation, value, wanted)| {
        let (if_true, if_false) = if wanted { (0, rest.len()) } else { (rest.len(), 0) };
        [vec![load(offset), jump(operation, value, if_true, if_false)], rest].concat()
    })
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

fn jump(operation: u32, value: u32, if_true: usize, if_false: usize) -> sock_filter {
    let distance = |skipped| u8::try_from(skipped).expect("the table is small enough for short jumps");
    sock_filter { code: (BPF_JMP | operation | BPF_K) as u16, jt: distance(if_true), jf: distance(if_false), k: value }
}

fn answer(action: Action) -> sock_filter {
    let k = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Action::Pretend => libc::SECCOMP_RET_ERRNO,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
    };
    sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k }
}
