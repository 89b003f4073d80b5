//! The guest's part in egress: it alone is inside the session's network, and can see its processes.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::census;
use crate::trace::Peer;

pub fn socket(is_v6: bool) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        if is_v6 { AddressFamily::INET6 } else { AddressFamily::INET },
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// The process that has a connected socket with this local port. The newest are tried first.
pub fn owner(port: u16) -> Peer {
    // Slow to read, and needed only under an engine's syscall filter, which refuses to copy a descriptor.
    let listed = std::cell::LazyCell::new(|| sockets_with(port));
    let has_socket = |pid: i32| -> Option<bool> {
        let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let has_port = |fd: i32| {
            let link = std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?;
            let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
            match pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()) {
                Ok(socket) => Some(SocketAddr::try_from(rustix::net::getsockname(socket).ok()?).ok()?.port() == port),
                Err(_) => Some(listed.iter().any(|other| other == inode)),
            }
        };
        Some(census::numbers_in(&format!("/proc/{pid}/fd")).any(|fd| has_port(fd) == Some(true)))
    };
    let mut members: Vec<_> = census::members().collect();
    members.sort_by_key(|member| -member.pid);
    let owner = members.into_iter().find(|member| has_socket(member.pid) == Some(true));
    owner.map_or_else(Peer::default, |member| Peer {
        call: Some(member.call),
        pid: Some(member.pid),
        program: std::fs::read_link(format!("/proc/{}/exe", member.pid)).ok().map(Into::into),
    })
}

/// The inodes of the TCP sockets with this local port.
fn sockets_with(port: u16) -> Vec<String> {
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row.len() > 9 && row[1].ends_with(&format!(":{port:04X}"))).map(|row| row[9].to_owned()).collect()
}
