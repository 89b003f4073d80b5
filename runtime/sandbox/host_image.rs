//! What a session sees of the host. In the `host` image, that is the system's folders and the toolchains on the caller's `PATH`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::image::{HOST, Stored};
use crate::policy::Policy;
use crate::text::Text;
use crate::trace::Image;

const SYSTEM: [&str; 9] = ["/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/sbin", "/usr"];
const STANDARD_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Shared or special places, which being on `PATH` does not expose.
const NEVER_WHOLE: [&str; 8] = ["/dev", "/mnt", "/opt", "/run", "/srv", "/tmp", "/var", "/var/tmp"];
/// Files in a toolchain's folder that hold logins.
const LOGINS: [&str; 7] = [".condarc", ".env", ".netrc", ".npmrc", "etc/npmrc", "pip.conf", "credentials.toml"];

/// A folder in the home folder, which a variable may move.
#[derive(Clone, Copy)]
struct Place(&'static str, &'static str);

const CARGO: Place = Place(".cargo", "CARGO_HOME");
const LOCAL: Place = Place(".local", "");

/// When something beneath the place is on `PATH`, these parts of it are visible.
const TOOLCHAINS: &[(Place, &[&str])] = &[
    (CARGO, &["bin"]),
    (
        LOCAL,
        &[
            "bin",
            "lib",
            "pipx",
            "share/claude",
            "share/pipx",
            "share/uv/python",
            "share/uv/tools",
            "share/mise/installs",
            "share/mise/shims",
        ],
    ),
    (Place(".pyenv", "PYENV_ROOT"), &[""]),
    (Place(".rbenv", "RBENV_ROOT"), &[""]),
    (Place(".asdf", "ASDF_DATA_DIR"), &[""]),
    (Place(".volta", "VOLTA_HOME"), &[""]),
    (Place("go", "GOPATH"), &["bin"]),
];
/// When the program is on `PATH`, this is visible.
const COMPANIONS: &[(&str, Place)] =
    &[("rustup", Place(".rustup", "RUSTUP_HOME")), ("codex", Place(".codex/packages", ""))];
/// When the program is on `PATH`, this part of the place is visible, copy-on-write.
const CACHES: &[(&str, Place, &str)] = &[
    ("cargo", CARGO, "registry"),
    ("cargo", CARGO, "git"),
    ("go", Place("go", "GOPATH"), "pkg/mod"),
    ("mvn", Place(".m2", ""), "repository"),
    ("java", Place(".gradle", ""), "caches/modules-2"),
    ("npm", Place(".npm", ""), "_cacache"),
    ("python3", Place(".cache", ""), "pip"),
    ("uv", Place(".cache", ""), "uv"),
];

impl Place {
    fn path(self, home: &Path) -> PathBuf {
        std::env::var_os(self.1)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
            .unwrap_or_else(|| home.join(self.0))
    }
}

pub fn host_image(home: &Path, source: &Path, state: &Path, policy: &Policy) -> Result<Image> {
    let granted = &policy.filesystem;
    let is_system = |path: &Path| SYSTEM.iter().any(|folder| path.starts_with(folder));
    let is_safe = |path: &Path| {
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        !home.starts_with(path)
            && !path.starts_with(state)
            && !NEVER_WHOLE.iter().any(|shared| path == Path::new(shared))
            && !is_foreign(path)
    };
    let mut search_path: Vec<PathBuf> = Vec::new();
    let mut toolchains = BTreeSet::new();
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    for folder in std::env::split_paths(&inherited).chain(STANDARD_PATH.map(PathBuf::from)) {
        let folder = match folder.components().any(|part| part == std::path::Component::ParentDir) {
            true => folder.canonicalize().unwrap_or_default(),
            false => folder.components().collect(),
        };
        if !folder.is_absolute() || search_path.contains(&folder) {
            continue;
        }
        if !is_system(&folder) && !folder.starts_with(source) {
            if !folder.canonicalize().is_ok_and(|real| is_safe(&real) && real.is_dir()) {
                continue;
            }
            match TOOLCHAINS
                .iter()
                .map(|(place, parts)| (place.path(home), parts))
                .find(|(root, _)| folder.starts_with(root))
            {
                Some((root, parts)) => toolchains.extend(
                    parts.iter().map(|part| root.join(part).components().collect::<PathBuf>()).chain([folder.clone()]),
                ),
                None => drop(
                    toolchains.insert(
                        prefix_of(&folder)
                            .filter(|prefix| {
                                is_safe(prefix) && prefix.canonicalize().is_ok_and(|real| !source.starts_with(real))
                            })
                            .unwrap_or(&folder)
                            .into(),
                    ),
                ),
            }
        }
        search_path.push(folder);
    }
    let has = |program: &str| search_path.iter().any(|folder| folder.join(program).exists());
    toolchains.extend(COMPANIONS.iter().filter(|(program, _)| has(program)).map(|(_, place)| place.path(home)));
    toolchains.retain(|path| path.exists() && is_safe(path));

    let mut masked: Vec<PathBuf> = toolchains.iter().flat_map(|root| LOGINS.map(|login| root.join(login))).collect();
    masked.extend(["credentials", "credentials.toml"].map(|login| CARGO.path(home).join(login)));
    masked.retain(|path| path.is_file() && !granted.read.contains(&path.as_path().into()));
    let mut read_only = toolchains;
    add_granted(&mut read_only, &mut masked, [home, source, state], policy)?;
    read_only.extend(SYSTEM.iter().map(PathBuf::from).filter(|path| path.exists()));

    let caches = CACHES.iter().map(|(program, place, part)| (program, place.path(home).join(part)));
    let caches = caches.filter(|(program, path)| {
        path.is_dir() && !path.starts_with(source) && !state.starts_with(path) && has(program)
    });
    Ok(Image {
        name: HOST.into(),
        digest: None,
        env: Default::default(),
        path: std::env::join_paths(&search_path).context("cannot use PATH")?.into(),
        home: home.into(),
        read_only: read_only.into_iter().map(Text::from).collect(),
        caches: caches.map(|(_, path)| path.into()).collect(),
        masked: masked.into_iter().map(Text::from).collect(),
    })
}

/// What a session sees of an unpacked image, and of the host beside it.
pub fn stored_image(stored: &Stored, home: &Path, source: &Path, state: &Path, policy: &Policy) -> Result<Image> {
    let (mut read_only, mut masked) = (BTreeSet::new(), Vec::new());
    add_granted(&mut read_only, &mut masked, [home, source, state], policy)?;
    let mut env = stored.env()?;
    Ok(Image {
        name: stored.name.clone(),
        digest: Some(stored.digest.to_string()),
        path: env.remove("PATH").as_deref().unwrap_or(USUAL_PATH).into(),
        env,
        // Not the user's own, which for root would cover what the image keeps in /root.
        home: "/home/agent".into(),
        read_only: read_only.into_iter().map(Text::from).collect(),
        caches: Vec::new(),
        masked: masked.into_iter().map(Text::from).collect(),
    })
}

/// The image of the container that this process is in, without the variables that the cluster has
/// `injected`. If those are not known, no variable is kept.
#[cfg(feature = "kubernetes")]
pub fn container_image(home: Text, injected: Option<&[String]>) -> std::io::Result<Image> {
    let is_own = |path: &Path| ["/dev", "/proc", "/run", "/sys", "/tmp"].iter().all(|other| !path.starts_with(other));
    let is_shown = |path: &PathBuf| match path.is_symlink() {
        true => path.canonicalize().is_ok_and(|real| real.starts_with("/usr")),
        false => is_own(path) && std::fs::File::open(path).is_ok(),
    };
    let is_of_image = |name: &String| {
        injected.is_some_and(|names| !names.contains(name)) && !name.starts_with("KUBERNETES_") && name != "HOSTNAME"
    };
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    Ok(Image {
        name: "worker".into(),
        digest: None,
        path: std::env::var_os("PATH").map_or(USUAL_PATH.into(), Text::from),
        env: variables.filter(|(name, _)| is_of_image(name)).collect(),
        home,
        read_only: std::fs::read_dir("/")?
            .flatten()
            .map(|entry| entry.path())
            .filter(is_shown)
            .map(Text::from)
            .collect(),
        caches: Vec::new(),
        masked: Vec::new(),
    })
}

/// Adds `[filesystem] read` to what is visible, and covers what is private in all of that.
fn add_granted(
    read_only: &mut BTreeSet<PathBuf>,
    masked: &mut Vec<PathBuf>,
    [home, source, state]: [&Path; 3],
    policy: &Policy,
) -> Result<()> {
    masked.push(state.into());
    masked.extend(policy.secret_files());
    let private: Vec<PathBuf> =
        [home, source, state].map(PathBuf::from).into_iter().chain(policy.secret_files()).collect();

    for path in policy.filesystem.read.iter().map(Text::as_path) {
        let real = path
            .canonicalize()
            .with_context(|| format!("cannot show {}, which [filesystem] read names", Text::from(path)))?;
        if real == home
            || real.parent().is_none()
            || real.starts_with(source)
            || real.starts_with(state)
            || is_foreign(&real)
        {
            return Err(Error::new(format!("[filesystem] read can't show {}", Text::from(path))).hint(
                "it takes neither the whole home folder, nor a path in the source, Pinfold's state, /proc or /dev",
            ));
        }
        read_only.insert(path.into());
    }
    for (real, path) in read_only
        .clone()
        .into_iter()
        .filter_map(|path| Some((path.canonicalize().ok().filter(|real| *real != path)?, path)))
    {
        // Seen through a link, what is private has another path.
        masked.extend(private.iter().filter_map(|private| Some(path.join(private.strip_prefix(&real).ok()?))));
        // A program reached through a link looks for its files beside its real path.
        read_only.insert(real);
    }
    read_only.retain(|path| !path.starts_with(source));
    Ok(())
}

pub fn cargo_home(home: &Path) -> PathBuf {
    CARGO.path(home)
}

/// The installation that a `bin` folder belongs to. A repository with a `bin` folder is not one.
fn prefix_of(folder: &Path) -> Option<&Path> {
    let prefix = folder.parent().filter(|_| ["bin", "sbin", "condabin"].iter().any(|name| folder.ends_with(name)))?;
    let is_installation = ["lib", "libexec", "pkg/tool"].iter().any(|part| prefix.join(part).is_dir());
    let is_homebrew = prefix.join("Cellar").is_dir();
    (is_installation && (is_homebrew || !prefix.join(".git").exists())).then_some(prefix)
}

/// The kernel's own file systems, and the Windows drives of WSL.
fn is_foreign(path: &Path) -> bool {
    let is_drive = path.strip_prefix("/mnt").is_ok_and(|rest| rest.iter().next().is_some_and(|drive| drive.len() == 1));
    path.starts_with("/proc")
        || (path.starts_with("/dev") && !path.starts_with("/dev/shm"))
        || (is_drive && Path::new("/run/WSL").exists())
}
