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
    let has_socket = |pid: i32| -> Option<bool> {
        let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let fds = census::numbers_in(&format!("/proc/{pid}/fd"));
        let sockets = fds.filter(|fd| {
            std::fs::read_link(format!("/proc/{pid}/fd/{fd}"))
                .is_ok_and(|link| link.to_string_lossy().starts_with("socket:"))
        });
        let local = |fd| {
            SocketAddr::try_from(
                rustix::net::getsockname(pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()).ok()?).ok()?,
            )
            .ok()
        };
        Some(sockets.filter_map(local).any(|address| address.port() == port))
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
