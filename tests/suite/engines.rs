//! What is particular to a Docker engine. The rest of the suite runs on that backend too, with `PINFOLD_BACKEND=docker`.

use std::process::{Child, Stdio};

use crate::images::{busybox, import};
use crate::lab::{EVERYTHING, Lab, Ran, Session, as_each_user, eventually, own_lab};

fn on_docker(lab: &Lab) -> Session<'_> {
    lab.session(lab.pinfold(&["start", "--backend", "docker"]).ok())
}

fn container(lab: &Lab, session: &Session) -> String {
    lab.host(&format!("docker ps -aq --filter label=pinfold.session={}", session.name))
}

/// Runs a script when it is dropped.
struct Afterwards<'a>(&'a Lab, String, Option<Child>);

impl Drop for Afterwards<'_> {
    fn drop(&mut self) {
        self.0.try_host(&self.1);
        self.2.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

#[test]
#[ignore = "needs a Docker engine"]
fn the_container_has_no_privilege_and_goes_with_a_stop_or_a_crash() {
    as_each_user(|lab| {
        let session = on_docker(lab);
        let format = "{{.HostConfig.CapDrop}} {{.HostConfig.CapAdd}} {{.HostConfig.NetworkMode}} {{.HostConfig.Memory}} {{.HostConfig.PidsLimit}}";
        assert_eq!(
            lab.host(&format!("docker inspect -f '{format}' {}", container(lab, &session))),
            "[ALL] [] none 8589934592 4097"
        );
        session.sh("echo kept >f").ok();
        session.crash();
        assert_eq!((session.status()["backend"].as_str(), container(lab, &session).as_str()), (Some("docker"), ""));

        // As when the engine is restarted.
        session.ask("resume", &[]).ok();
        let call = session.command("exec", &["--", "sh", "-c", "echo more >>f; sleep 600"]).spawn().unwrap();
        session.wait_for_process("sleep");
        lab.host(&format!("docker kill {}", container(lab, &session)));
        Ran::of(call).fails(125, "its engine stopped");
        eventually("the stop", || session.status()["state"] == "stopped");
        lab.try_host(&format!("DOCKER_HOST=unix://$PWD/none $PINFOLD resume {}", session.name))
            .fails(125, "cannot reach a Docker engine");
        session.ask("resume", &[]).ok();
        assert_eq!(session.sh("cat f").ok(), "kept\nmore");
        session.ask("stop", &[]).ok();
        assert_eq!(container(lab, &session), "");
    });
}

#[test]
#[ignore = "needs a Docker engine"]
fn files_that_their_owner_cannot_read_are_stored_and_restored_exactly() {
    as_each_user(|lab| {
        let session = on_docker(lab);
        session.sh("mkdir -p a/b/c; echo x >a/b/c/f; echo y >g; chmod 0 a/b/c/f g; chmod 500 a/b/c; chmod 400 a/b; chmod 0 a").ok();
        let look = "stat -c '%n %a' a g; chmod 700 a; stat -c '%n %a' a/b; chmod 700 a/b; stat -c '%n %a' a/b/c a/b/c/f; chmod -R u+rwx .; cat g a/b/c/f";
        let expected = "a 0\ng 0\na/b 400\na/b/c 500\na/b/c/f 0\ny\nx";
        assert_eq!(session.sh(look).ok(), expected);
        for step in ["1", "0", "1"] {
            session.ask("rollback", &[step]).ok();
        }
        assert_eq!(lab.session(session.ask("fork", &[]).ok()).sh(look).ok(), expected);
        assert_eq!(session.sh(look).ok(), expected);
    });
}

#[test]
#[ignore = "needs a Docker engine and busybox-static"]
fn a_session_recorded_on_one_backend_replays_on_the_other() {
    as_each_user(|lab| {
        import(lab, &busybox(), "small").ok();
        lab.write("notes", "one\n");
        for (image, first, second) in
            [("small", "docker", "native"), ("small", "native", "docker"), ("host", "docker", "native")]
        {
            let session = lab.session(lab.pinfold(&["start", "--image", image, "--backend", first]).ok());
            session.sh("sed -i s/one/two/ notes; cat notes >copy; ls; cat /etc/shadow");
            session.sh("ls /bin/sh").ok();
            let copy = format!("{image}-{second}");
            let said =
                lab.pinfold(&["replay", &session.export(), "--backend", second, "--until", "2", "--name", &copy]).ok();
            assert!(said.contains("2 the same"), "{said}");
            assert_eq!(lab.session(copy).status()["backend"], second);
        }
    });
}

#[test]
#[ignore = "needs a Docker engine"]
fn docker_works_and_is_suggested_where_user_namespaces_are_blocked() {
    as_each_user(|lab| {
        let (before, id) = (lab.host(EVERYTHING), lab.host("id -u"));
        if id == "0" {
            return;
        }
        // The limit is set in a user namespace of the test's own, not on the host.
        let blocked = |command: &str| {
            lab.try_host(&format!("unshare --map-current-user --keep-caps sh -c 'echo 0 >/proc/sys/user/max_user_namespaces && $PINFOLD {command}'"))
        };
        assert!(blocked("doctor --backend native").out.contains("use `--backend docker`, or set"));
        assert_eq!(blocked("run --backend docker -- id -u").ok(), id);
        assert_eq!(lab.host(EVERYTHING), before);
    });
}

#[test]
#[ignore = "needs a Docker engine, busybox-static, docker-registry and htpasswd"]
fn an_image_comes_from_the_engine_a_saved_archive_or_a_registry_with_a_login() {
    let lab = own_lab();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (name, root) = (format!("127.0.0.1:{port}/team/small:1"), lab.path("").display().to_string());
    std::fs::write(lab.path("root.tar"), busybox()).unwrap();
    lab.host("htpasswd -Bbc ../logins tester a-password 2>&1");
    let settings = format!(
        "storage: {{filesystem: {{rootdirectory: {root}registry}}}}\nauth: {{htpasswd: {{realm: test, path: {root}logins}}}}"
    );
    lab.write("../registry.yml", &format!("version: 0.1\nhttp: {{addr: '127.0.0.1:{port}'}}\n{settings}"));
    let registry = lab
        .command("docker-registry")
        .args(["serve", "../registry.yml"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let _cleanup = Afterwards(&lab, format!("docker rmi -f {name} $(cat ../ids)"), Some(registry));
    let echo = |image: &str| lab.pinfold(&["run", "--image", image, "--", "sh", "-c", "echo $BUILD"]);
    for build in ["first", "second"] {
        lab.host(&format!("docker import -c 'ENV BUILD={build}' ../root.tar {name} >>../ids"));
        assert_eq!(echo(&name).ok(), build);
    }
    lab.host(&format!("docker save {name} | gzip -1 | $PINFOLD image import /dev/stdin --name saved"));
    assert_eq!(echo("saved").ok(), "second");

    eventually("the registry", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    lab.host(&format!("echo a-password | docker login -u tester --password-stdin 127.0.0.1:{port}; docker push {name}; docker rmi {name}"));
    lab.elsewhere(&["image", "pull", &name]).fails(125, "cannot pull");
    lab.host("cp -r ~/.docker ../other/");
    let pulled = lab.elsewhere(&["image", "pull", &name, "--json"]).json();
    assert_eq!(pulled["digest"], lab.host("tail -n1 ../ids"));
    assert_eq!(
        lab.elsewhere(&["run", "--dir", "../source", "--image", &name, "--", "sh", "-c", "echo $BUILD"]).ok(),
        "second"
    );

    lab.host("echo damage >>$(find ../registry -name data -size +100k)");
    lab.try_host(&format!("PINFOLD_HOME=../third $PINFOLD run --image {name} -- true")).fails(125, "cannot pull");
}

#[test]
#[ignore = "needs a Docker engine, mmdebstrap, root and a Debian mirror"]
fn the_built_in_images_build_without_a_registry() {
    let lab = own_lab();
    let base = format!("pinfold-test-{}", std::process::id());
    let _cleanup =
        Afterwards(&lab, format!("docker rmi {base}-python {base} $(docker images -q pinfold-parent)"), None);
    // With this machine's mirror.
    let mirror = "$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | head -n1)";
    lab.host(&format!("PATH=$PATH:/usr/sbin:/sbin mmdebstrap --quiet --variant=apt bookworm ../root.tar {mirror}"));
    let build = |what: &str, parent: &str, name: &str| {
        lab.pinfold(&["image", "build", what, "--parent", parent, "--name", name, "--network", "host"])
    };
    let built = build("base", "../root.tar", &base);
    assert!(built.code == 0 && built.err.contains("Step 3/"), "{built:?}");
    build("python", &base, &format!("{base}-python")).ok();
    lab.commit_all();
    for backend in ["native", "docker"] {
        let script = "git status --short && python -m venv --without-pip ~/v && echo $LANG";
        assert_eq!(
            lab.pinfold(&["run", "--backend", backend, "--image", &format!("{base}-python"), "--", "sh", "-c", script])
                .ok(),
            "C.UTF-8"
        );
    }
    lab.write("../folder/Dockerfile", &format!("FROM {base}\nRUN exit 3\n"));
    lab.pinfold(&["image", "build", "../folder", "--name", "broken"]).fails(125, "non-zero code: 3");
}

#[test]
#[ignore = "needs a Docker engine and busybox-static"]
fn a_build_keeps_its_parents_variables_and_leaves_out_what_is_ignored() {
    let (lab, name) = (own_lab(), format!("pinfold-test-{}-folder", std::process::id()));
    let _cleanup = Afterwards(&lab, format!("docker rmi {name}"), None);
    let layers = [busybox()];
    import(&lab, &crate::images::oci(&layers, &layers), "parent").ok();
    lab.write("Dockerfile", "ARG PARENT\nFROM ${PARENT}\nCOPY . /app\n");
    lab.write(".dockerignore", "# Secrets\r\n.env\r\nlogs/\r\n!logs/kept\r\nDockerfile\r\n");
    lab.host("mkdir logs sub; touch .env sub/.env logs/kept logs/other");
    lab.pinfold(&["image", "build", ".", "--parent", "parent", "--name", &name]).ok();
    let script = "echo $FROM_IMAGE; cd /app; ls .env sub/.env logs/* 2>/dev/null; true";
    assert_eq!(lab.pinfold(&["run", "--image", &name, "--", "sh", "-c", script]).ok(), "yes\nlogs/kept\nsub/.env");
}

#[test]
#[ignore = "needs a Docker engine and busybox-static"]
fn an_image_cannot_put_a_library_into_the_guest() {
    let lab = own_lab();
    let planted = ["libexec/pinfold/glibc-hwcaps/x86-64-v2/libc.so.6", "libexec/pinfold/tls/libc.so.6"];
    let layers =
        [busybox(), crate::images::tar(&planted.map(|path| (path, tar::EntryType::Regular, &b"not a library"[..])))];
    import(&lab, &crate::images::oci(&layers, &layers), "sly").ok();
    let seen = lab.pinfold(&["run", "--backend", "docker", "--image", "sly", "--", "ls", "/libexec/pinfold"]).ok();
    assert!(seen.contains("pinfold") && !seen.contains("hwcaps"), "{seen}");
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_call_to_a_paused_container_is_answered_and_the_session_can_be_resumed() {
    let lab = &own_lab();
    let session = on_docker(lab);
    session.sh("echo kept >f").ok();
    let paused = container(lab, &session);
    let _thaw = Afterwards(lab, format!("docker unpause {paused}"), None);
    lab.host(&format!("docker pause {paused}"));
    let mut call = session.command("exec", &["--timeout", "1s", "--", "true"]).spawn().unwrap();
    eventually("the answer", || call.try_wait().unwrap().is_some());
    Ran::of(call).fails(125, "it may have been paused");
    session.ask("resume", &[]).ok();
    assert_eq!(session.sh("cat f").ok(), "kept");
    assert_ne!(container(lab, &session), paused);
}
