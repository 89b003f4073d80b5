//! What `fuzz/` runs: one function for each parser of untrusted bytes. Each panics if the parser misbehaves.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::egress::{Egress, Inside};
use crate::guest::protocol::{LONGEST_REPORT, Report};
use crate::policy::{Ceiling, Endpoint, HostRule, Policy, Program, Rule};
use crate::review::{Demands, Evidence};
use crate::session::Home;
use crate::store::{Store, Walk};
use crate::sys::lock::Lock;
use crate::trace::{Connection, Peer, Record, Writer};
use crate::wire::{self, Inbox};

type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 5] =
    [("bundle", bundle), ("guest", guest), ("proxy", proxy), ("rules", rules), ("trace", trace)];

/// The bytes as frames, and each of their lines as the message of one.
fn guest(bytes: &[u8]) {
    let framed = |line: &[u8]| [&(line.len() as u64).to_le_bytes(), line].concat();
    for frames in bytes.split(|&byte| byte == b'\n').map(framed).chain([bytes.into()]) {
        let ((near, far), mut inbox) =
            (std::os::unix::net::UnixStream::pair().unwrap(), Inbox::limited_to(LONGEST_REPORT));
        wire::send_frames(far, &frames[..frames.len().min(wire::CHUNK)], &[]).unwrap();
        while let Ok(Some((report, _))) = inbox.receive(&near) {
            // Whatever gets into the trace must be readable from it.
            if let Report::Process(process) = report {
                serde_json::from_slice::<Record>(&serde_json::to_vec(&Record::Process(*process)).unwrap()).unwrap();
            }
        }
    }
}

/// Each line that is a record is chained and signed, as the author of a hostile bundle would do.
fn trace(bytes: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("trace.jsonl");
    let mut writer = Writer::open(&path, Lock::take(&path).unwrap(), scratch.path().join("key")).unwrap();
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').peekable();
    while let Some(record) = lines.peek().and_then(|line| serde_json::from_slice(line).ok()) {
        writer.append(&record).unwrap();
        lines.next();
    }
    let mut file = std::fs::File::options().append(true).open(&path).unwrap();
    lines.for_each(|line| file.write_all(line).unwrap());
    let _ = crate::trace::find_step(&path, 1);
    if let Ok(reader) = crate::trace::Reader::open(&path) {
        crate::trace::Steps::new(reader).flatten().for_each(|step| drop(step.title()));
    }
    let header = crate::trace::header(&path).ok();
    let mut findings = crate::review::Findings::new(header.as_ref(), None);
    let _ = crate::trace::Chain::check(&path, Vec::new(), |line| {
        findings.add(&line.record);
        Ok(())
    });
    findings.finish();
}

/// The bytes as a bundle's tar archive, and as the root of a tree in one.
fn bundle(bytes: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    let (home, path) = (Home::open(&scratch.path().join("state")).unwrap(), scratch.path().join("b.tar.zst"));
    std::fs::write(&path, zstd::encode_all(bytes, -5).unwrap()).unwrap();
    if let Ok(evidence) = Evidence::find(&home, &path, true) {
        let _ = evidence.audit(&Demands::default());
        let _ = crate::review::report(&mut io::sink(), &[evidence]);
    }
    let store = Store::at(home.root().join("store"));
    let root = crate::store::TreeId(store.put(bytes).unwrap());
    let _ = Walk::new(&store).tree(root, &mut |_| Ok(()));
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 2, "it wrote outside the state folder");
}

/// The bytes as a policy, a ceiling and a task file, and each line as a rule, a host and a command.
fn rules(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut policy = Policy::default();
    // These keys would have files of this machine read.
    if !["extends", "features"].iter().any(|key| text.contains(key)) {
        let mut file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        file.write_all(bytes).unwrap();
        let _ = (Ceiling::load(file.path()), crate::contract::load(file.path()));
        policy = Policy::load(&file.path().to_string_lossy()).unwrap_or_default();
        // A policy is stored in the trace.
        serde_json::from_slice::<Policy>(&serde_json::to_vec(&policy).unwrap()).unwrap();
    }
    for line in text.lines().take(20) {
        policy.commands.deny.extend(Rule::new(line, String::new(), None));
        let program = Program::named(&line.split(' ').map(String::from).collect::<Vec<_>>());
        policy.command_rules().decide(&[program], &[]).map(|(verdict, program)| verdict.denial(program));
        if let Ok(rule) = line.parse::<HostRule>() {
            assert!(rule.covers(&rule.to_string().parse().unwrap()), "{line}");
        }
        let _ = line.parse::<Endpoint>().map(|target| policy.admit_host(&target).is_ok());
    }
}

/// A session whose policy has no network.
struct Shut;

impl Inside for Shut {
    fn policy(&self) -> Rc<Policy> {
        Rc::default()
    }

    async fn peer(&self, _: u16) -> Peer {
        Peer::default()
    }

    /// It has no loopback of its own either.
    async fn socket(&self, _: bool) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// It comes before any connection is made.
    fn opening(&self, connection: &Connection) {
        assert!(connection.denial.is_some(), "{connection:?} was let through");
    }

    async fn until_recorded(&self) -> crate::error::Result<()> {
        Ok(())
    }

    fn closed(&self, _: &Connection) {}
}

/// The bytes as what a client sends to the proxy.
fn proxy(bytes: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        // Or the ports would run out.
        rustix::net::sockopt::set_socket_linger(&client, Some(Default::default())).unwrap();
        let egress = Egress::new(Rc::new(Shut), Default::default(), "".as_ref(), 0).unwrap();
        egress.serve_proxy(listener).unwrap();
        let (_, _, mut answer) = (client.write_all(bytes).await, client.shutdown().await, Vec::new());
        let _ = client.read_to_end(&mut answer).await;
        assert!(!answer.starts_with(b"HTTP/1.1 2"));
        egress.close().await;
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_seed_and_every_input_that_once_failed_is_handled() {
        for (name, target) in super::TARGETS {
            let inputs = std::fs::read_dir(format!("{}/fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            assert_ne!(inputs.map(|input| target(&std::fs::read(input.unwrap().path()).unwrap())).count(), 0);
        }
    }
}
