//! Egress, forwarded and published ports, and secrets. Every server is the test's own, on loopback.

use serde_json::json;

use crate::lab::{Lab, Ran, as_each_user, eventually};
use crate::server::Server;

const SECRET: &str = "s3cret-Value/0123456789";

fn with_secret(server: &Server) -> String {
    format!("{}[secrets.TOKEN]\nenv = 'REAL'\nhosts = ['localhost:{}']\n", server.allowed(), server.port)
}

#[test]
fn an_allowed_host_answers_the_first_call_of_fifty_sessions() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        let (host, url) = (format!("127.0.0.1:{}", server.port), format!("http://127.0.0.1:{}/hello", server.port));
        for _ in 0..50 {
            assert_eq!(lab.pinfold(&["run", "--allow-host", &host, "--", "curl", "-fsS", &url]).ok(), "hello");
        }
        let connection = &lab.session("last").log()[0]["connections"][0];
        assert_eq!((&connection["program"], &connection["rule"]), (&json!("/usr/bin/curl"), &json!(host)));
        assert!(connection["sent"].as_u64() > Some(40) && connection["received"].as_u64() > Some(100), "{connection}");
    });
}

#[test]
fn a_name_that_leads_to_a_private_address_needs_that_address_named() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        let fetch = |allow: &str| {
            lab.start(&format!("network.allow = [{allow}]")).exec(&[
                "curl",
                "-fsS",
                "--noproxy",
                "",
                &format!("{}/hello", server.url),
            ])
        };
        fetch(&format!("'localhost:{}'", server.port)).fails(22, "private, loopback or link-local");
        fetch("'*:*'").fails(22, "private, loopback or link-local");
        assert_eq!(lab.requests(), "");
        assert_eq!(fetch(&format!("'localhost:{}', '127.0.0.0/8'", server.port)).ok(), "hello");
    });
}

#[test]
fn the_proxy_is_the_only_way_out() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        let session = lab.start(&server.allowed());
        session.exec(&["curl", "-sS", "--noproxy", "*", &server.url]).fails(7, "onnect");
        assert_eq!(lab.requests(), "");
        assert_eq!(
            session.sh("tail -n +3 /proc/net/dev | cut -d: -f1 | tr -d ' '; cat /etc/resolv.conf").ok(),
            "lo\nnameserver 127.0.0.1"
        );
    });
}

/// Runs `script`, with the server's address as `$0`, where that is not allowed and then where it is.
#[track_caller]
fn refused_then_allowed(lab: &Lab, server: &Server, script: &str) -> String {
    let other = Server::tls(lab);
    let run = |allowed: &Server| lab.start_trusting(&allowed.allowed(), &[]).exec(&["sh", "-ec", script, &server.url]);
    let (before, refused) = (lab.requests(), run(&other));
    assert!(
        refused.code != 0 && refused.err.contains(&format!("--allow-host localhost:{}", server.port)),
        "{refused:?}"
    );
    assert_eq!(lab.requests(), before);
    run(server).ok()
}

#[test]
fn curl_and_git_work_over_tls_and_say_why_when_refused() {
    as_each_user(|lab| {
        let server = Server::tls(lab);
        lab.host("cd ../www; git init -q work; cd work; echo cloned >f; git add f; git commit -qm one; git clone -q --bare . ../repo.git; git -C ../repo.git update-server-info");
        assert_eq!(refused_then_allowed(lab, &server, "curl -fsS $0/hello"), "hello");
        assert_eq!(refused_then_allowed(lab, &server, "git clone -q $0/repo.git; cat repo/f"), "cloned");
    });
}

#[test]
#[ignore = "needs pip"]
fn pip_installs_over_tls_and_says_why_when_refused() {
    as_each_user(|lab| {
        let server = Server::tls(lab);
        lab.host(
            "mkdir -p ../www/simple/demo; cd ../www/simple/demo; mkdir demo-1.dist-info; echo 'print(\"installed\")' >demo.py
             printf 'Metadata-Version: 2.1\\nName: demo\\nVersion: 1\\n' >demo-1.dist-info/METADATA; touch demo-1.dist-info/RECORD
             printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' >demo-1.dist-info/WHEEL
             python3 -m zipfile -c demo-1-py3-none-any.whl demo.py demo-1.dist-info",
        );
        let install = "python3 -m pip --isolated install -q --retries 0 --disable-pip-version-check --target lib -i $0/simple demo; python3 lib/demo.py";
        assert_eq!(refused_then_allowed(lab, &server, install), "installed");
    });
}

#[test]
#[ignore = "needs node and npm"]
fn npm_is_refused_then_allowed_and_a_later_run_finds_what_it_installed() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        lab.host("cd ../www; mkdir package; echo '{\"name\":\"demo\",\"version\":\"1.0.0\"}' >package/package.json; echo 'console.log(\"found\")' >package/index.js; tar czf demo.tgz package");
        let (host, other) = (format!("127.0.0.1:{}", server.port), Server::plain(lab));
        lab.write("package.json", &json!({ "dependencies": { "demo": format!("http://{host}/demo.tgz") }, "scripts": { "test": "node -r demo -e 0" } }).to_string());
        lab.write(".gitignore", "node_modules\n");
        lab.commit_all();
        let install = |allowed: &str| {
            lab.pinfold(&["run", "--allow-host", allowed, "--", "npm", "install", "--no-audit", "--no-update-notifier"])
        };
        install(&format!("127.0.0.1:{}", other.port)).fails(1, &format!("--allow-host {host}"));
        install(&host).ok();
        assert_eq!(
            lab.pinfold(&["run", "--from", "last", "--", "npm", "test", "-s", "--no-update-notifier"]).ok(),
            "found"
        );
    });
}

#[test]
#[ignore = "needs a JDK"]
fn java_finds_the_proxy_and_trusts_the_session() {
    as_each_user(|lab| {
        let server = Server::tls(lab);
        lab.write(
            "Get.java",
            "class Get { public static void main(String[] a) throws Exception { var c = java.net.URI.create(a[0]).toURL().openConnection();
             c.setRequestProperty(\"Authorization\", System.getenv(\"TOKEN\")); c.getInputStream().transferTo(System.out); } }",
        );
        let session = lab.start_trusting(&with_secret(&server), &[("REAL", SECRET)]);
        assert_eq!(session.exec(&["java", "Get.java", &format!("{}/hello", server.url)]).ok(), "hello");
        assert!(lab.requests().contains(SECRET));
    });
}

#[test]
fn a_secret_reaches_its_host_and_its_echo_does_not_reach_the_session() {
    as_each_user(|lab| {
        let (server, other) = (Server::tls(lab), Server::tls(lab));
        let policy = with_secret(&server).replace("allow = [", &format!("allow = ['127.0.0.1:{}', ", other.port))
            + "[env]\npass = ['*']";
        let session = lab.start_trusting(&policy, &[("REAL", SECRET)]);
        let echo = |url: &str| {
            session.sh(&format!("curl -fsSi -H \"Authorization: Bearer $TOKEN\" {url}/echo | tee echoed")).ok()
        };

        echo(&format!("https://127.0.0.1:{}", other.port));
        assert_eq!(lab.requests(), "GET /echo Bearer pinfold-TOKEN-placeholder\n");
        let answer = echo(&server.url);
        assert!(lab.requests().ends_with(&format!("GET /echo Bearer {SECRET}\n")), "{}", lab.requests());
        assert_eq!(answer.matches("Bearer pinfold-TOKEN-placeholder").count(), 2, "{answer}");
        assert_eq!(session.log()[1]["connections"][0]["secrets"], json!(["TOKEN"]));

        let login = session.sh(&format!("curl -fsS -u \"me:$TOKEN\" {}/echo | cut -c7- | base64 -d", server.url)).ok();
        assert_eq!(login, "me:pinfold-TOKEN-placeholder");
        assert!(lab.requests().contains(&lab.host(&format!("printf me:{SECRET} | base64"))));

        assert!(
            !session
                .sh("env; cat /proc/*/environ /proc/*/cmdline /run/pinfold/ca.pem 2>&1; true")
                .ok()
                .contains(SECRET)
        );
        session.ask("stop", &[]).ok();
        assert!(!lab.state_contains(SECRET) && !lab.state_contains("PRIVATE KEY"));
    });
}

#[test]
fn a_secret_is_not_sent_to_a_server_whose_certificate_is_not_trusted() {
    as_each_user(|lab| {
        let server = Server::tls(lab);
        let mut run = lab.pinfold_command(&["run", "--policy", &lab.policy(&with_secret(&server)), "--", "sh", "-c"]);
        run.arg(format!("curl -fsSk -H \"Authorization: $TOKEN\" {}/echo", server.url));
        Ran::of(run.spawn().unwrap()).fails(125, "$REAL");
        let refused = Ran::of(run.env("REAL", SECRET).spawn().unwrap());
        assert!(refused.code != 0 && refused.err.contains("502"), "{refused:?}");
        assert_eq!(lab.requests(), "");
        assert!(lab.session("last").ask("show", &[]).ok().contains("certificate"));
    });
}

#[test]
fn a_secrets_file_in_the_source_is_hidden() {
    as_each_user(|lab| {
        lab.write("my token [1].txt", SECRET);
        let session = lab.start("[secrets.TOKEN]\nfile = 'source/my token [1].txt'\nhosts = ['localhost:1']");
        assert_eq!(session.sh("ls; echo $TOKEN").ok(), "pinfold-TOKEN-placeholder");
        assert!(!lab.state_contains(SECRET));
    });
}

#[test]
fn a_company_proxy_is_chained_through_and_its_login_stays_outside() {
    as_each_user(|lab| {
        let (server, company) = (Server::tls(lab), Server::plain(lab));
        let session = lab.start_trusting(
            &server.allowed(),
            &[("HTTPS_PROXY", &format!("http://me:pa%40hunter2@127.0.0.1:{}", company.port))],
        );
        assert_eq!(session.exec(&["curl", "-fsS", &format!("{}/hello", server.url)]).ok(), "hello");
        let login = lab.host("printf me:pa@hunter2 | base64");
        assert!(
            lab.requests().starts_with(&format!("CONNECT localhost:{} Basic {login}\n", server.port)),
            "{}",
            lab.requests()
        );
        assert!(
            !session.exec(&["env"]).ok().contains("hunter2")
                && !lab.state_contains("hunter2")
                && !lab.state_contains(&login)
        );
    });
}

#[test]
fn a_forwarded_port_carries_plain_tcp() {
    as_each_user(|lab| {
        let server = Server::plain(lab);
        let session = lab.start(&format!("network.forward = {{ 5432 = '127.0.0.1:{}' }}", server.port));
        assert_eq!(session.sh("curl -fsS --noproxy '*' localhost:5432/hello").ok(), "hello");
        assert_eq!(session.log()[0]["connections"][0]["route"], "forward");
    });
}

#[test]
fn a_published_port_reaches_the_session_and_its_fork_gets_another() {
    as_each_user(|lab| {
        lab.write("page", "inside\n");
        let session = lab.session(lab.pinfold(&["start", "--publish", "8000"]).ok());
        let fork = lab.session(session.ask("fork", &[]).ok());
        for session in [&session, &fork] {
            session
                .ask("exec", &["--background", "--", "python3", "-m", "http.server", "-b", "127.0.0.1", "8000"])
                .ok();
            let port = &session.status()["published"][0]["host_port"];
            eventually("the page", || lab.try_host(&format!("curl -fsS 127.0.0.1:{port}/page")).out == "inside\n");
        }
        let taken = format!("{}:8000", session.status()["published"][0]["host_port"]);
        lab.pinfold(&["start", "--publish", &taken]).fails(125, "cannot publish");
    });
}
