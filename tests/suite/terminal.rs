//! Calls made from a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::pty::OpenptFlags;
use rustix::termios::{LocalModes, Winsize};

use crate::lab::{Lab, as_each_user, eventually};

/// `pinfold` on a terminal of its own.
pub struct Screen {
    terminal: File,
    child: Child,
    shown: String,
}

impl Screen {
    pub fn open(lab: &Lab, args: &[&str]) -> Self {
        let mut command = lab.command("setsid");
        command.args(["--ctty", "--wait"]).arg(lab.path("pinfold")).args(args);
        Self::show(command)
    }

    fn show(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = rustix::pty::openpt(flags).unwrap();
        rustix::pty::unlockpt(&terminal).unwrap();
        rustix::io::ioctl_fionbio(&terminal, true).unwrap();
        let inner = || rustix::pty::ioctl_tiocgptpeer(&terminal, flags).unwrap();
        command.stdin(inner()).stdout(inner()).stderr(inner());
        rustix::termios::tcsetwinsize(&terminal, size(24, 80)).unwrap();
        Self { child: command.spawn().unwrap(), terminal: terminal.into(), shown: String::new() }
    }

    /// Waits for `text`, and forgets what came up to its end.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        eventually(text, || {
            self.read();
            self.shown.contains(text)
        });
        self.shown = self.shown.split_once(text).unwrap().1.into();
    }

    pub fn press(&mut self, keys: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }

    /// Its exit status, and what it showed since the last [`Self::expect`].
    pub fn close(mut self) -> (i32, String) {
        eventually("the exit", || {
            self.read();
            self.child.try_wait().unwrap().is_some()
        });
        self.read();
        assert!(
            rustix::termios::tcgetattr(&self.terminal).unwrap().local_modes.contains(LocalModes::ECHO),
            "the terminal was left raw"
        );
        (self.child.wait().unwrap().code().unwrap(), self.shown)
    }

    fn read(&mut self) {
        let mut bytes = Vec::new();
        let _ = self.terminal.read_to_end(&mut bytes);
        print!("{}", String::from_utf8_lossy(&bytes));
        self.shown += &String::from_utf8_lossy(&bytes);
    }
}

fn size(ws_row: u16, ws_col: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

#[test]
fn a_command_gets_a_terminal_that_follows_the_window() {
    as_each_user(|lab| {
        let script = "test -t 0 && test -t 1 && test -t 2; trap 'stty size; exit 5' WINCH; stty size; while :; do sleep .05; done";
        let mut screen = Screen::open(lab, &["run", "--", "sh", "-ec", script]);
        screen.expect("24 80");
        rustix::termios::tcsetwinsize(&screen.terminal, size(50, 132)).unwrap();
        screen.expect("50 132");
        assert_eq!(screen.close().0, 5);
    });
}

#[test]
fn control_c_interrupts_the_command_and_the_session_lives_on() {
    as_each_user(|lab| {
        let session = lab.start("");
        let mut screen = Screen::open(lab, &["exec", &session.name, "--", "sleep", "99"]);
        session.wait_for_process("sleep");
        screen.press("\x1a\x03");
        assert_eq!(screen.close().0, 130);
        assert_eq!(session.log()[0]["outcome"], "signaled");
        session.sh("true").ok();
    });
}

#[test]
fn what_is_typed_with_echo_off_is_never_recorded() {
    as_each_user(|lab| {
        let code = "import getpass; name = input('name? '); print('length', len(getpass.getpass('password? ')))";
        let mut screen = Screen::open(lab, &["run", "--", "python3", "-c", code]);
        screen.expect("name? ");
        screen.press("in-the-open\r");
        screen.expect("password? ");
        screen.press("hush-hush\r");
        screen.expect("length 9");
        assert_eq!(screen.close().0, 0);
        assert_eq!(lab.session("last").ask("show", &["1", "--json"]).json()["stdin"], "in-the-open\r");
        assert!(!lab.state_contains("hush-hush"));
    });
}

#[test]
fn a_server_started_from_a_terminal_outlives_its_call() {
    as_each_user(|lab| {
        let session = lab.start("");
        assert_eq!(Screen::open(lab, &["exec", &session.name, "--", "sh", "-c", "sleep 99 &"]).close().0, 0);
        session.wait_for_process("sleep");
    });
}

#[test]
fn recorded_text_cannot_steer_the_reviewers_terminal() {
    as_each_user(|lab| {
        lab.pinfold(&["run", "--", "sh", "-c", "echo \"$0\" | tee \"$0\"; git push \"$0\"", "\x1b[2Jgone"]);
        for args in [&["log", "last"][..], &["show", "last", "1"], &["diff", "last"], &["diff", "last", "--stat"]] {
            let (_, shown) = Screen::open(lab, args).close();
            assert!(shown.contains("[2Jgone") && !shown.contains('\x1b'), "{shown}");
        }
    });
}
