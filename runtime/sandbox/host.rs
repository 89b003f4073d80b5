//! Host settings that stop a container from being made, and how to change each.

use crate::error::{Error, Result};

pub fn setting(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Refuses a host on which the exec gate could not do its job.
pub fn check() -> Result<()> {
    let release = kernel();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0u32));
    if (numbers.next(), numbers.next()) < (Some(6), Some(1)) {
        return Err(
            Error::new(format!("this is Linux {release}, and Pinfold needs 6.1 or later")).hint("upgrade the kernel")
        );
    }
    if setting("kernel.yama.ptrace_scope") == Some(3) {
        return Err(Error::new("the exec gate needs ptrace, which kernel.yama.ptrace_scope = 3 forbids")
            .hint("set it to 2 or less in /etc/sysctl.d and reboot"));
    }
    Ok(())
}

/// The Landlock ABI, if it is new enough.
pub fn landlock() -> Result<i64> {
    match crate::sys::landlock_abi() {
        Some(abi @ 2..) => Ok(abi),
        _ => Err(Error::new("Landlock is turned off, or older than ABI 2")
            .hint("add `landlock` to the front of the kernel's `lsm=` boot parameter (/sys/kernel/security/lsm has the rest), and reboot")),
    }
}

/// Adds the likely cause and its fix to a failure to make or use namespaces.
pub fn explain_namespaces(error: Error) -> Error {
    let program = std::env::current_exe().unwrap_or_else(|_| "/usr/local/bin/pinfold".into());
    let fix = namespace_fix(setting, &program.to_string_lossy());
    error.hint(format!(
        "{fix}\n  or, where there is a Docker engine, use `--backend docker`, which needs no user namespace"
    ))
}

fn namespace_fix(setting: impl Fn(&str) -> Option<i64>, program: &str) -> String {
    let sysctl = |name: &str, value: u32| {
        format!(
            "user namespaces are turned off by {name}. As root, run `sysctl {name}={value}`, and add that to /etc/sysctl.d to keep it"
        )
    };
    if setting("user.max_user_namespaces") == Some(0) {
        sysctl("user.max_user_namespaces", 16_384)
    } else if setting("kernel.unprivileged_userns_clone") == Some(0) {
        sysctl("kernel.unprivileged_userns_clone", 1)
    } else if setting("kernel.apparmor_restrict_unprivileged_userns") == Some(1) {
        format!(
            "AppArmor allows user namespaces only to programs with a profile, as on Ubuntu 24.04. Give this one a profile:\n\
             sudo tee /etc/apparmor.d/pinfold <<'EOF'\n\
             abi <abi/4.0>,\n\
             profile pinfold \"{program}\" flags=(unconfined) {{\n  userns,\n}}\n\
             EOF\n\
             sudo apparmor_parser -r /etc/apparmor.d/pinfold"
        )
    } else {
        "user namespaces are blocked or used up here. Check the user.max_*_namespaces sysctls. A container's \
         default seccomp profile blocks them too: run Pinfold on the host, or in a privileged container"
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ubuntus_restriction_is_answered_with_a_profile_for_this_binary() {
        let ubuntu = |name: &str| (name == "kernel.apparmor_restrict_unprivileged_userns").then_some(1);
        assert!(
            namespace_fix(ubuntu, "/opt/bin/pinfold")
                .contains("profile pinfold \"/opt/bin/pinfold\" flags=(unconfined) {\n  userns,")
        );
    }
}
