//! What a session can't reach. Each test first shows that the same act works outside, or when granted.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::lab::is_on_docker;
use crate::lab::{Ran, as_each_user, in_each_view};

#[test]
fn nothing_that_a_session_writes_reaches_the_host() {
    in_each_view(|lab| {
        lab.host("echo old >kept; mkdir ../granted; echo old >../granted/f");
        let granted = lab.path("granted").display().to_string();
        let session = lab.start(&format!("filesystem.read = ['{granted}']"));
        session.sh("echo new >kept && touch added ../beside ~/own").ok();
        assert_eq!(session.sh(&format!("cat {granted}/f")).ok(), "old");
        for target in [&format!("{granted}/f"), "/usr/x", "/etc/x", "/x", "/dev/x", "/proc/sys/kernel/hostname"] {
            assert_ne!(session.sh(&format!("echo new >{target}")).code, 0, "{target}");
        }
        assert_eq!(lab.host("cat kept ../granted/f; ls; test ! -e ../beside; test ! -e ~/own"), "old\nold\nkept");
    });
}

#[test]
fn the_home_folder_the_state_folder_and_other_sessions_are_out_of_sight() {
    as_each_user(|lab| {
        lab.host("mkdir ~/.ssh; echo secret >~/.ssh/key; echo seen >../note");
        let other = lab.start("");
        other.sh("touch /tmp/private ~/private private").ok();
        let (note, state) = (lab.path("note").display().to_string(), lab.path("state").display().to_string());
        assert_ne!(other.sh(&format!("cat {note}")).code, 0);

        // Even when the policy grants the folder that they are in.
        lab.host("chmod 755 ..");
        let session = lab.start(&format!("filesystem.read = ['{}']", lab.path("").display()));
        assert_eq!(session.sh(&format!("cat {note}")).ok(), "seen");
        for path in ["~/.ssh/key", &format!("{state}/format"), "/tmp/private", "~/private", "private"] {
            assert_ne!(session.sh(&format!("cat {path}")).code, 0, "{path}");
        }
    });
}

#[test]
fn a_session_has_no_rights_of_root() {
    as_each_user(|lab| {
        lab.host("mkdir -m 755 ../granted; echo secret >../granted/owner-only; chmod 600 ../granted/owner-only");
        let session = lab.start(&format!("filesystem.read = ['{}']", lab.path("granted").display()));
        assert_ne!(session.sh("id -u").ok(), "0");
        assert_ne!(session.sh("whoami").ok(), "root");
        assert_eq!(
            session.sh("grep -E '^Cap(Prm|Eff|Bnd)' /proc/self/status | cut -f2 | sort -u").ok(),
            "0000000000000000"
        );
        assert_eq!(session.sh("find /dev -type b").ok(), "");
        assert_ne!(session.sh("cat /etc/shadow").code, 0);
        assert_eq!(session.sh("cat ../granted/owner-only").code != 0, lab.is_root());
        if lab.is_root() {
            assert_eq!(session.sh("id -G").ok(), if is_on_docker() { "65527" } else { "1000" });
        }
    });
}

#[test]
fn host_sockets_and_ports_are_unreachable() {
    as_each_user(|lab| {
        lab.host("mkdir -m 755 ../granted");
        let (path, abstract_name) = (lab.path("granted/socket"), lab.path("abstract").display().to_string());
        let _by_path = UnixListener::bind(&path).unwrap();
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o777)).unwrap();
        let _by_name = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&abstract_name).unwrap()).unwrap();
        let by_port = TcpListener::bind("127.0.0.1:0").unwrap();
        let session = lab.start(&format!("filesystem.read = ['{}']", lab.path("granted").display()));
        session.sh(&format!("test -S {}", path.display())).ok();
        for (family, address) in [
            ("AF_UNIX", format!("'{}'", path.display())),
            ("AF_UNIX", format!("'\\0{abstract_name}'")),
            ("AF_INET", format!("('127.0.0.1', {})", by_port.local_addr().unwrap().port())),
        ] {
            let connect = format!("import socket; socket.socket(socket.{family}).connect({address})");
            Ran::of(lab.command("python3").args(["-c", &connect]).spawn().unwrap()).ok();
            session.python(&connect).fails(1, "ConnectionRefusedError");
        }
        assert_eq!(session.sh("tail -n +3 /proc/net/route; grep -c . /proc/net/route").ok(), "1");
    });
}

#[test]
fn host_processes_and_the_guest_are_out_of_reach() {
    as_each_user(|lab| {
        let session = lab.start("");
        assert_eq!(session.sh("ls -d /proc/[0-9]* | wc -l").ok().parse::<u32>().map(|seen| seen <= 4), Ok(true));
        session.sh("cat /proc/self/environ >/dev/null; ls /proc/self/fd").ok();
        for act in ["cat /proc/1/environ", "cat /proc/1/mem", "readlink /proc/1/fd/0", "ls /proc/1/root/"] {
            assert_ne!(session.sh(act).code, 0, "{act}");
        }
        session.sh("kill -KILL 1; kill -STOP 1; kill -TERM 1").ok();
        assert_eq!(session.sh("ls /proc/self/fd | tr -d '\\n'").ok(), "0123");
    });
}

#[test]
fn syscalls_that_would_undo_the_container_are_refused() {
    as_each_user(|lab| {
        lab.compile("probe");
        lab.host("./probe userns && ./probe ptrace && ./probe memory");
        let session = lab.start("");
        for syscall in ["userns", "ptrace", "memory", "io_uring", "keyring"] {
            assert_eq!(session.exec(&["./probe", syscall]).code, 1, "{syscall}");
        }
        session.python("import socket; socket.socket(socket.AF_VSOCK)").fails(1, "not supported");
    });
}

#[test]
fn the_environment_holds_only_what_the_policy_passes() {
    as_each_user(|lab| {
        let policy = lab.policy("[env]\npass = ['PASSED_*']\nset = { CI = '1' }");
        let mut run = lab.pinfold_command(&[
            "run",
            "--policy",
            &policy,
            "--env",
            "OWN=a b",
            "--",
            "sh",
            "-c",
            "echo ${#PASSED_X} $CI $OWN; env | grep -c SECRET",
        ]);
        let ran = Ran::of(run.env("SECRET", "x").env("PASSED_X", "value-of-passed").spawn().unwrap());
        assert_eq!(ran.out, "15 1 a b\n0\n");
        assert!(lab.state_contains("PASSED_X") && !lab.state_contains("value-of-passed"));
    });
}

#[test]
fn a_toolchain_is_visible_without_its_login_and_its_cache_is_copy_on_write() {
    as_each_user(|lab| {
        lab.host(
            "mkdir -p ~/.cargo/bin ~/.cargo/registry/src; cd ~/.cargo; printf '#!/bin/sh\\necho fake cargo' >bin/cargo; chmod +x bin/cargo
             echo token >credentials.toml; echo cached >registry/src/crate",
        );
        // A Docker container has no caches.
        let (cache, seen) = match is_on_docker() {
            true => ("test ! -e ~/.cargo/registry", ""),
            false => ("cat ~/.cargo/registry/src/crate; echo changed >~/.cargo/registry/src/crate", "cached\n"),
        };
        let script = format!("cargo; test ! -e ~/.cargo/credentials.toml; {cache}; ! touch ~/.cargo/bin/x");
        assert_eq!(
            lab.host(&format!(
                "PATH=~/.cargo/bin:$PATH $PINFOLD run -- sh -ec '{script}'; cat ~/.cargo/registry/src/crate"
            )),
            format!("fake cargo\n{seen}cached")
        );
    });
}

#[test]
fn files_copied_into_the_home_folder_are_never_stored() {
    as_each_user(|lab| {
        lab.host("mkdir ~/.tool; echo home-secret >~/.tool/login; echo other >~/.tool/other");
        let session = lab.start("filesystem.home = ['.tool/login']");
        let check = "grep -q home- ~/.tool/login && test ! -e ~/.tool/other";
        session.sh(check).ok();
        session.ask("stop", &[]).ok();
        assert!(!lab.state_contains("home-secret"));
        session.ask("resume", &[]).ok();
        session.sh(check).ok();
    });
}

#[test]
fn links_left_in_the_home_folder_are_not_followed_on_resume() {
    as_each_user(|lab| {
        lab.host("mkdir ~/.tool ../outside; echo x >~/.tool/login; echo precious >../outside/login");
        let session = lab.start("filesystem.home = ['.tool/login']");
        session.sh(&format!("rm -r ~/.tool && ln -s {} ~/.tool", lab.path("outside").display())).ok();
        session.ask("stop", &[]).ok();
        session.ask("resume", &[]).ok();
        assert_eq!(lab.host("cat ../outside/login"), "precious");
    });
}

#[test]
fn the_readonly_policy_leaves_only_scratch_space_writable() {
    in_each_view(|lab| {
        lab.write("f", "text");
        let session = lab.start("extends = 'readonly'");
        session.sh("cat f >/tmp/f && cat f >~/f").ok();
        session.sh("echo x >f").fails(2, "Read-only");
        session.ask("write", &["g"]).fails(1, "Read-only");
    });
}

#[test]
fn nothing_runs_where_user_namespaces_are_blocked() {
    as_each_user(|lab| {
        // The limit is set in a user namespace of the test's own, not on the host.
        let blocked = |command: &str| {
            let script =
                format!("echo 0 >/proc/sys/user/max_user_namespaces && PINFOLD_BACKEND=native $PINFOLD {command}");
            Ran::of(
                lab.command("unshare")
                    .args(["--map-user=1000", "--map-group=1000", "--keep-caps", "sh", "-c", &script])
                    .spawn()
                    .unwrap(),
            )
        };
        assert_eq!(blocked("run -- echo ran").fails(125, "sysctl user.max_user_namespaces=").out, "");
        let doctor = blocked("doctor");
        assert!(doctor.code == 1 && doctor.out.contains("sysctl user.max_user_namespaces="), "{doctor:?}");
        assert_eq!(lab.pinfold(&["ls", "--json"]).ok(), "[]");
        assert_eq!(lab.pinfold(&["doctor", "--json"]).json()["ok"], true);
    });
}

#[test]
fn a_link_on_the_path_does_not_expose_the_home_folder() {
    as_each_user(|lab| {
        lab.host("cd ..; mkdir home/bin home/lib; echo private >home/diary; ln -s home alias");
        let script = format!("PATH={0}/bin:$PATH \"$PINFOLD\" run -- cat {0}/diary", lab.path("alias").display());
        lab.try_host(&script).fails(1, "No such file");
    });
}
