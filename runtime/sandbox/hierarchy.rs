//! Where this process may make cgroups: always beneath its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::sys::mount::Mounted;
use crate::text::Text;

const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
const SCOPE_WAIT: Duration = Duration::from_secs(5);

pub enum Hierarchy {
    /// This process's own cgroup, for each controller that it may write to.
    V1(Vec<(String, PathBuf)>),
    /// A cgroup that hands controllers to its children.
    V2(PathBuf),
}

impl Hierarchy {
    /// On cgroups v2 this may move the process into a systemd scope named after `name`.
    pub fn find(mounts: &[Mounted], name: &str, runtime_folder: Option<&Text>) -> Self {
        let has_v1 = mounts
            .iter()
            .any(|mount| mount.file_system == "cgroup" && mount.options.split(',').any(|option| option == "memory"));
        if !has_v1 && let Some(parent) = delegated(mounts, name, runtime_folder) {
            return Self::V2(parent);
        }
        let membership = membership();
        let usable = ["memory", "pids", "cpu", "cpuacct"].into_iter().filter_map(|controller| {
            let own = own_cgroup(mounts, &membership, controller)?;
            rustix::fs::access(&own, rustix::fs::Access::WRITE_OK).is_ok().then(|| (controller.to_owned(), own))
        });
        Self::V1(usable.collect())
    }

    pub fn parent(&self, controller: &str) -> Option<&Path> {
        match self {
            Self::V1(own) => own.iter().find(|(name, _)| name == controller).map(|(_, path)| path.as_path()),
            // Every v2 cgroup accounts for CPU time.
            Self::V2(parent) => {
                (controller == "cpuacct" || lists(parent, "cgroup.subtree_control", controller)).then_some(parent)
            }
        }
    }
}

fn membership() -> String {
    std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

/// The empty controller names the v2 hierarchy.
fn own_cgroup(mounts: &[Mounted], membership: &str, controller: &str) -> Option<PathBuf> {
    let has = |list: &str| list.split(',').any(|name| name == controller);
    let path =
        membership.lines().find_map(|line| line.split_once(':')?.1.split_once(':').filter(|(list, _)| has(list)))?.1;
    let is_hierarchy = |mount: &&Mounted| match controller {
        "" => mount.file_system == "cgroup2",
        _ => mount.file_system == "cgroup" && has(&mount.options),
    };
    mounts
        .iter()
        .filter(is_hierarchy)
        .find_map(|mount| Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?)))
}

fn lists(cgroup: &Path, file: &str, controller: &str) -> bool {
    std::fs::read_to_string(cgroup.join(file)).is_ok_and(|list| list.split_whitespace().any(|name| name == controller))
}

/// A v2 cgroup with processes in it can't hand out controllers, so the supervisor gets a scope of
/// its own from systemd, and steps into a leaf there.
fn delegated(mounts: &[Mounted], name: &str, runtime_folder: Option<&Text>) -> Option<PathBuf> {
    let own = || own_cgroup(mounts, &membership(), "");
    if let Some(root) = own().filter(|own| lists(own, "cgroup.subtree_control", "memory")) {
        return Some(root);
    }
    let unit = format!("{name}.scope");
    request_scope(&unit, runtime_folder)?;
    let asked = Instant::now();
    let scope = loop {
        match own().filter(|own| own.ends_with(&unit)) {
            Some(scope) => break scope,
            None if asked.elapsed() > SCOPE_WAIT => return None,
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    };
    std::fs::create_dir(scope.join("supervisor")).ok()?;
    std::fs::write(scope.join("supervisor/cgroup.procs"), "0").ok()?;
    for controller in CONTROLLERS {
        // One that systemd does not delegate falls back to its other mechanism.
        let _ = std::fs::write(scope.join("cgroup.subtree_control"), format!("+{controller}"));
    }
    Some(scope)
}

fn request_scope(unit: &str, runtime_folder: Option<&Text>) -> Option<()> {
    let mut busctl = Command::new("busctl");
    if !rustix::process::geteuid().is_root() {
        busctl.arg("--user").env("XDG_RUNTIME_DIR", runtime_folder?.as_path());
    }
    let pid = std::process::id().to_string();
    busctl
        .args([
            "--timeout=5",
            "call",
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ])
        .args(["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", "3"])
        .args(["PIDs", "au", "1", &pid, "Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed", "0"]);
    busctl.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().ok()?.success().then_some(())
}
