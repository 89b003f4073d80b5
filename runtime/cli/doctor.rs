//! `pinfold doctor`: starts a real session, and reports what held it.

use serde::Serialize;

use super::output::Out;
use super::{Context, DECLINED, start};
use crate::error::{Context as _, Error, Result};
use crate::sandbox::host;
use crate::session::{CallRequest, Home, StartOptions, Status};
use crate::text::name_of;
use crate::trace::{Enforcer, Outcome, View};

/// A share of one CPU, so that the probe needs whatever would limit CPUs.
const PROBE_POLICY: &str = "extends = \"minimal\"\ncommands.allow = [\"sh\"]\nlimits.cpus = 0.9\n";
const GET_CGROUPS: &str = "use cgroups v2 and start Pinfold from a systemd login session (`loginctl enable-linger` gives one to a service account), or run it as root";
const DELEGATE_CPU: &str = "as root: mkdir -p /etc/systemd/system/user@.service.d && printf '[Service]\\nDelegate=cpu memory pids\\n' > /etc/systemd/system/user@.service.d/delegate.conf && systemctl daemon-reload; then log in again";

#[derive(Serialize)]
struct Check {
    name: &'static str,
    result: Finding,
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Finding {
    Ok,
    /// Sessions run, with a fallback.
    Weak,
    Failed,
}

impl Check {
    fn required(name: &'static str, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self { name, result: Finding::Ok, detail, fix: None },
            Err(error) => Self { name, result: Finding::Failed, detail: error.message, fix: error.hint },
        }
    }

    fn preferred(name: &'static str, detail: impl Into<String>, fix: Option<&str>) -> Self {
        Self {
            name,
            result: if fix.is_some() { Finding::Weak } else { Finding::Ok },
            detail: detail.into(),
            fix: fix.map(Into::into),
        }
    }
}

pub fn doctor(context: &Context, args: &start::ContainerArgs) -> Result<u8> {
    let probed = probe(&context.home, args);
    let container = probed
        .as_ref()
        .map_err(Error::clone)
        .map(|_| "namespaces, Landlock and seccomp work, and the exec gate refused what it should".into());
    let mut checks = vec![
        Check::required("kernel", host::check().map(|()| format!("Linux {}", host::kernel()))),
        Check::required("landlock", host::landlock().map(|abi| format!("ABI {abi}"))),
        Check::required("container", container),
    ];
    let is_native = args.options(start::own_options()).backend != Some(crate::trace::Backend::Docker);
    if let Some(engine) =
        (is_native && probed.is_err()).then(|| crate::engine::Engine::find()?.describe()).and_then(Result::ok)
    {
        let fix = "use `--backend docker`, or set PINFOLD_BACKEND=docker; `pinfold doctor --backend docker` tries it";
        checks.push(Check::preferred("docker", format!("{engine} is running, and needs no user namespace"), Some(fix)));
    }
    checks.extend(probed.iter().flat_map(mechanisms));
    let works = checks.iter().all(|check| check.result != Finding::Failed);

    let mut out = Out::new();
    if context.json {
        out.json(&serde_json::json!({ "ok": works, "checks": checks }));
    } else {
        for check in &checks {
            out.line(format_args!("{:<7} {:<10} {}", name_of(check.result), check.name, check.detail));
            check.fix.iter().for_each(|fix| out.line(format_args!("{:<18} fix: {fix}", "")));
        }
    }
    Ok(if works { 0 } else { DECLINED })
}

/// In a state folder of its own inside the real one, so on the same file system.
fn probe(real: &Home, args: &start::ContainerArgs) -> Result<Status> {
    let scratch = tempfile::Builder::new()
        .prefix("doctor-")
        .tempdir_in(real.root())
        .context("cannot write to the state folder")?;
    let (source, policy) = (scratch.path().join("source"), scratch.path().join("policy.toml"));
    std::fs::create_dir(&source)
        .and_then(|()| std::fs::write(&policy, PROBE_POLICY))
        .context("cannot write to the state folder")?;
    let options = StartOptions {
        policy: policy.to_string_lossy().into(),
        tied: true,
        dir: Some(source),
        ..args.options(start::own_options())
    };
    let mut started = Home::open(&scratch.path().join("state"))?.start(&options)?;
    let mut call =
        |argv: &[&str]| started.client.call(CallRequest::exec(argv.iter().copied()), &[]).map(|(answer, _)| answer);
    let answers = call(&["sh", "-c", ":"]).and_then(|allowed| Ok((allowed, call(&["env"])?)));
    let status = started.session.status();
    started.session.remove(true)?;
    match answers? {
        (allowed, refused) if !allowed.ending.failed() && refused.ending.outcome == Outcome::Denied => status,
        (allowed, _) => {
            let why = allowed.denials.first().map_or("an unexpected result", |denial| &denial.reason);
            Err(Error::new(format!("the exec gate does not work here: {why}"))
                .hint("it needs ptrace; check that no security module forbids that"))
        }
    }
}

fn mechanisms(status: &Status) -> Vec<Check> {
    let held_by = |limit: &str| status.enforcement.get(limit).copied();
    let has_cgroup = |limit| matches!(held_by(limit), Some(Enforcer::CgroupV1 | Enforcer::CgroupV2));
    let limit = |name, fallback: &str, fix| match has_cgroup(name) {
        true => Check::preferred(name, name_of(held_by(name)), None),
        false => Check::preferred(name, fallback, fix),
    };
    let instances = host::setting("fs.inotify.max_user_instances").unwrap_or(0);
    let watches = host::setting("fs.inotify.max_user_watches").unwrap_or(0);
    let more_watches = "as root: sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=1048576";
    vec![
        match status.view {
            Some(View::Overlay) => Check::preferred("workspace", "overlay", None),
            _ if status.backend.as_deref() == Some("docker") => {
                Check::preferred("workspace", "plain folder, as always with Docker", None)
            }
            _ => Check::preferred(
                "workspace",
                "plain folder: each start copies the source",
                Some("set PINFOLD_HOME to a folder on ext4, XFS or Btrfs"),
            ),
        },
        limit(
            "memory",
            "watchdog: a session can overshoot briefly, and `strict` policies are refused",
            Some(GET_CGROUPS),
        ),
        limit("cpus", "affinity: whole CPUs only", Some(if has_cgroup("memory") { DELEGATE_CPU } else { GET_CGROUPS })),
        limit("processes", "rlimit", None),
        Check::preferred("disk", "watchdog", None),
        Check::preferred(
            "changes",
            format!("inotify, for up to {instances} sessions and {watches} folders; past that, each call costs a scan"),
            (status.scanning || instances < 256).then_some(more_watches),
        ),
    ]
}
