//! Ceilings: what an operator lets any session do. One restricts only what it mentions.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Amounts, Denial, Limits, Policy, Size, Span, glob_matches};
use crate::error::{Context, Result};
use crate::sys::pod::{self, Given};
use crate::text::Text;

/// Over every session on the machine.
const SYSTEM: &str = "/etc/pinfold/policy.toml";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ceiling {
    pub path: Text,
    pub hash: String,
    /// What it says, on top of a policy with no bounds.
    pub policy: Policy,
    /// Its keys, such as `network.allow`.
    pub(super) keys: BTreeSet<String>,
    /// How many sessions may run under it at once.
    pub sessions: Option<u64>,
    /// A shell command, run on the host, that takes evidence away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sink: Option<String>,
}

impl Ceiling {
    /// The file that `$PINFOLD_CEILING` names.
    pub fn named_by_environment() -> Result<Option<Text>> {
        let named = std::env::var_os("PINFOLD_CEILING").filter(|path| !path.is_empty());
        named.map(|path| std::path::absolute(path).map(Text::from)).transpose().context("cannot use $PINFOLD_CEILING")
    }

    /// The machine's ceiling and `further` ones, which must exist.
    pub fn load_all(further: &[Text]) -> Result<Vec<Self>> {
        match Given::Ceilings.read().context("cannot read the pod's ceilings")? {
            Some(given) => Ok(given),
            None => Self::present(further).map(|path| Ok(Self::load(&path)?.0)).collect(),
        }
    }

    /// Whether loading them again would give the same. It is quicker than that.
    pub fn are_current(ceilings: &[Self]) -> bool {
        let paths: Vec<_> = ceilings.iter().map(|ceiling| ceiling.path.clone()).collect();
        let known = ceilings.iter().map(|ceiling| Some(ceiling.hash.clone()));
        match Given::Ceilings.read::<Vec<Self>>() {
            Ok(None) => {
                Self::present(&paths).map(|path| Some(Self::hash(super::read_file(&path).ok()?.as_bytes()))).eq(known)
            }
            Ok(Some(given)) => given.into_iter().map(|ceiling| Some(ceiling.hash)).eq(known),
            Err(_) => false,
        }
    }

    pub fn present(further: &[Text]) -> impl Iterator<Item = PathBuf> {
        // One that can't be looked at is not one that is absent.
        let is_absent =
            |path: &Path| path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        Self::paths(further).filter(move |path| path != Path::new(SYSTEM) || !is_absent(path))
    }

    /// Tells one text of a ceiling from another.
    pub fn hash(text: &[u8]) -> String {
        blake3::hash(text).to_string()
    }

    /// Where ceilings may be.
    pub fn paths(further: &[Text]) -> impl Iterator<Item = PathBuf> {
        [PathBuf::from(SYSTEM)]
            .into_iter()
            .chain(further.iter().map(|path| path.as_path().into()).filter(|path: &PathBuf| path != Path::new(SYSTEM)))
    }

    pub fn identity(&self) -> (Text, String) {
        (self.path.clone(), self.hash.clone())
    }

    pub fn budget(ceilings: &[Self]) -> Amounts {
        ceilings.iter().fold(Amounts::default(), |cap, ceiling| cap.capped(&ceiling.policy.budget))
    }

    pub fn name(&self) -> &str {
        &self.policy.name
    }

    pub fn mentions(&self, key: &str) -> bool {
        self.keys.contains(key)
    }

    /// Takes from `policy` what this does not allow. Commands and hosts are left, to be checked against both.
    fn restrict(&self, policy: &mut Policy) {
        let (bound, limits) = (&self.policy, &mut policy.limits);
        *limits = Limits {
            memory: limits.memory.min(bound.limits.memory),
            cpus: limits.cpus.min(bound.limits.cpus),
            processes: limits.processes.min(bound.limits.processes),
            disk: limits.disk.min(bound.limits.disk),
            timeout: limits.timeout.min(bound.limits.timeout),
            output: limits.output.min(bound.limits.output),
            strict: limits.strict || bound.limits.strict,
        };
        policy.commands.debug &= bound.commands.debug;
        policy.approvals.timeout = policy.approvals.timeout.min(bound.approvals.timeout);

        let workspace = &mut policy.workspace;
        add_missing(&mut workspace.forbid, &bound.workspace.hide, String::as_str);
        add_missing(&mut workspace.exclude, &bound.workspace.exclude, String::as_str);
        add_missing(&mut workspace.protect, &bound.workspace.protect, String::as_str);
        add_missing(&mut policy.agent.calls, &bound.agent.calls, super::Rule::text);
        workspace.readonly |= bound.workspace.readonly;
        policy.network.unpublished |= bound.network.unpublished;
        policy.env.set.extend(bound.env.set.clone());

        let may_show: HashSet<_> = bound.workspace.show.iter().collect();
        workspace.show.retain(|pattern| !self.mentions("workspace.show") || may_show.contains(pattern));
        // A link could lead from an allowed folder to anywhere.
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let keep_within = |from: &Path, paths: &mut Vec<Text>, allowed: &[Text]| {
            let allowed: HashSet<_> = allowed.iter().map(|folder| real(&from.join(folder.as_path()))).collect();
            paths.retain(|path| real(&from.join(path.as_path())).ancestors().any(|folder| allowed.contains(folder)));
        };
        if self.mentions("filesystem.read") {
            keep_within("/".as_ref(), &mut policy.filesystem.read, &bound.filesystem.read);
        }
        if self.mentions("filesystem.home") {
            keep_within(&std::env::home_dir().unwrap_or_default(), &mut policy.filesystem.home, &bound.filesystem.home);
        }
        policy.network.forward.retain(|forward| {
            let is_listed = bound.network.forward.iter().any(|other| other.to == forward.to);
            is_listed || !(self.mentions("network.forward") || self.mentions("network.allow")) || {
                !self.mentions("network.forward")
                    && forward.to.address().is_some_and(|address| {
                        bound.host_rules().any(|rule| {
                            rule.allows(&forward.to)
                                && (super::is_public(address) || rule.names(address, forward.to.port))
                        })
                    })
            }
        });
        policy.withheld.extend(policy.secrets.extract_if(.., |name, secret| {
            let is_within = |most: &super::Secret| {
                (&most.env, &most.file) == (&secret.env, &secret.file)
                    && secret.hosts.iter().all(|host| most.hosts.iter().any(|other| other.covers(host)))
            };
            self.mentions("secrets") && !bound.secrets.get(name).is_some_and(is_within)
        }));
    }
}

fn add_missing<T: Clone>(list: &mut Vec<T>, more: &[T], text: fn(&T) -> &str) {
    let present: HashSet<_> = list.iter().map(text).collect();
    let missing: Vec<_> = more.iter().filter(|item| !present.contains(text(item))).cloned().collect();
    list.extend(missing);
}

impl Policy {
    /// What a ceiling is written on top of.
    pub(super) fn unbounded() -> Self {
        let (size, span) = (Size(u64::MAX), Span::from_millis(u64::MAX));
        let mut policy = Self {
            limits: Limits {
                memory: size,
                cpus: f64::MAX,
                processes: u64::MAX,
                disk: size,
                timeout: span,
                output: size,
                strict: false,
            },
            ..Self::default()
        };
        (policy.commands.workspace, policy.commands.debug, policy.approvals.timeout) = (true, true, span);
        policy
    }

    /// This policy within `ceilings`, which take the place of any earlier ones. What those took away stays away.
    pub fn under(mut self, ceilings: Vec<Ceiling>) -> Self {
        ceilings.iter().for_each(|ceiling| ceiling.restrict(&mut self));
        Self { ceilings, ..self }
    }

    /// The most that the ceilings let each budget be.
    pub fn budget_cap(&self) -> Amounts {
        Ceiling::budget(&self.ceilings)
    }

    /// Names the ceiling in the refusal for a limit, if that is what sets it.
    pub fn blame_ceiling(&self, denial: Denial) -> Denial {
        let value = |policy: &Self| serde_json::json!(policy.limits)[&denial.subject].take();
        let sets_it = |ceiling: &&Ceiling| {
            denial.rule.as_ref().is_some_and(|key| key.starts_with("limits.") && ceiling.mentions(key))
                && value(&ceiling.policy) == value(self)
        };
        self.ceilings.iter().find(sets_it).map(Ceiling::name).into_iter().fold(denial, Denial::by_ceiling)
    }

    /// Whether a variable is passed in from outside. A secret never is.
    pub fn passes(&self, name: &str) -> bool {
        let lists = |policy: &Self| policy.env.pass.iter().any(|glob| glob_matches(glob, name));
        lists(self)
            && self.ceilings.iter().all(|ceiling| !ceiling.mentions("env.pass") || lists(&ceiling.policy))
            && !self.secret_variables().any(|secret| secret == name)
    }

    /// The commands that are told of an approval or of a budget that is running out. They were not written for a pod.
    pub fn hooks(&self) -> impl Iterator<Item = &String> {
        let of_ceilings = self.ceilings.iter().filter_map(|ceiling| ceiling.policy.notify.as_ref());
        self.notify.iter().chain(of_ceilings).filter(|_| !pod::is_here())
    }
}
