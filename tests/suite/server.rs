//! A web server on the host's loopback, for sessions to reach or be refused.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::lab::{Lab, Ran, Session};

/// Serves the lab's `www` folder.
pub struct Server {
    child: Child,
    pub port: u16,
    /// By the name `localhost`.
    pub url: String,
}

impl Server {
    pub fn plain(lab: &Lab) -> Self {
        Self::start(lab, "http", &[])
    }

    /// Its certificate is signed by the lab's `ca.pem`.
    pub fn tls(lab: &Lab) -> Self {
        lab.host(
            "cd ..; test -e ca.pem && exit
             new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \"$@\" 2>&1; }
             new -subj /CN=test-authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
             new -subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,IP:127.0.0.1",
        );
        Self::start(lab, "https", &["../cert.pem", "../key.pem"])
    }

    fn start(lab: &Lab, scheme: &str, args: &[&str]) -> Self {
        lab.write("../www/hello", "hello\n");
        let mut command = lab.command("python3");
        command.args(["-c", include_str!("programs/server.py")]).args(args).current_dir(lab.path("www"));
        let (mut child, mut line) = (command.stderr(Stdio::null()).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let port = line.trim().parse().unwrap();
        Self { child, port, url: format!("{scheme}://localhost:{port}") }
    }

    /// A policy's table that lets a session reach it.
    pub fn allowed(&self) -> String {
        format!("[network]\nallow = ['localhost:{0}', '127.0.0.1:{0}']\n", self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Lab {
    /// What the servers were asked.
    pub fn requests(&self) -> String {
        std::fs::read_to_string(self.path("www/requests.log")).unwrap_or_default()
    }

    /// Starts a session on a host that trusts [`Server::tls`], and has these variables.
    #[track_caller]
    pub fn start_trusting(&self, policy: &str, variables: &[(&str, &str)]) -> Session<'_> {
        let mut command = self.pinfold_command(&["start", "--policy", &self.policy(policy)]);
        command.env("SSL_CERT_FILE", self.path("ca.pem")).envs(variables.iter().copied());
        self.session(Ran::of(command.spawn().unwrap()).ok())
    }
}
