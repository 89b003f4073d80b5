//! What a session may spend in total, and the ledger of what it has spent.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{Denial, DenialKind, Rule, Span, Tool};
use crate::error::{Error, Result};
use crate::text::{nearest, quote};

/// One line of a budget. Times are counted in milliseconds.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Account {
    Calls,
    Tool(Tool),
    Command(String),
    Wall,
    Cpu,
    Failures,
    Repeats,
    Counter(String),
}

impl Account {
    /// The name without its table: `exec` for `tools.exec`.
    fn short_name(&self) -> &str {
        match self {
            Self::Calls => "calls",
            Self::Tool(tool) => tool.name(),
            Self::Command(name) | Self::Counter(name) => name,
            Self::Wall => "wall",
            Self::Cpu => "cpu",
            Self::Failures => "failures",
            Self::Repeats => "repeats",
        }
    }

    fn table(&self) -> Option<&'static str> {
        match self {
            Self::Tool(_) => Some("tools"),
            Self::Command(_) => Some("commands"),
            Self::Counter(_) => Some("counters"),
            _ => None,
        }
    }

    pub fn is_time(&self) -> bool {
        matches!(self, Self::Wall | Self::Cpu)
    }

    pub fn parse_amount(&self, text: &str) -> Result<u64> {
        if self.is_time() {
            return text.parse().map(Span::millis).map_err(Error::new);
        }
        text.trim()
            .replace('_', "")
            .parse()
            .map_err(|_| Error::new(format!("`{text}` is not a whole number, 0 or more")))
    }

    pub fn show_amount(&self, amount: u64) -> String {
        if self.is_time() { Span::from_millis(amount).to_string() } else { amount.to_string() }
    }
}

impl Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.table() {
            Some(table) => write!(f, "{table}.{}", self.short_name()),
            None => f.write_str(self.short_name()),
        }
    }
}

impl From<Account> for String {
    fn from(account: Account) -> Self {
        account.to_string()
    }
}

impl TryFrom<String> for Account {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.split_once('.') {
            Some(("commands", rule)) => Ok(Self::Command(rule.into())),
            Some(("counters", counter)) => Ok(Self::Counter(counter.into())),
            _ => [Self::Calls, Self::Wall, Self::Cpu, Self::Failures, Self::Repeats]
                .into_iter()
                .chain(Tool::CALLS.map(Self::Tool))
                .find(|account| account.to_string() == name)
                .ok_or_else(|| format!("`{name}` is not a budget")),
        }
    }
}

/// An amount for each of some accounts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Amounts(pub BTreeMap<Account, u64>);

/// The most that may be spent. An account that is missing has no bound.
pub type Budget = Amounts;

impl Amounts {
    pub fn of(&self, account: &Account) -> u64 {
        self.0.get(account).copied().unwrap_or(0)
    }

    fn add(&mut self, account: &Account, amount: u64) {
        self.0.insert(account.clone(), self.of(account).saturating_add(amount));
    }

    /// The smaller of each amount, with the accounts of both.
    pub fn capped(&self, cap: &Self) -> Self {
        let mut capped = self.clone();
        for (account, &most) in &cap.0 {
            capped.0.insert(account.clone(), self.0.get(account).map_or(most, |&own| own.min(most)));
        }
        capped
    }

    /// The account that a person means by `name`, with or without its table.
    pub fn find(&self, name: &str) -> Result<Account> {
        let accounts = || self.0.keys();
        let found = accounts().find(|account| account.to_string() == name);
        found.or_else(|| accounts().find(|account| account.short_name() == name)).cloned().ok_or_else(|| {
            let guess = nearest(name, accounts().map(Account::short_name)).unwrap_or("calls");
            Error::new(format!("this session has no budget named `{name}`; the nearest is `{guess}`"))
                .hint("budgets and counters are set under [budget] in the session's policy")
        })
    }

    pub fn counted_commands(&self) -> Vec<Rule> {
        let rule = |account: &Account| match account {
            Account::Command(text) => Rule::new(text, account.to_string(), None).ok(),
            _ => None,
        };
        self.0.keys().filter_map(rule).collect()
    }

    /// Shaped like the `[budget]` table, with times in seconds.
    pub fn to_table(&self) -> serde_json::Value {
        let mut root = serde_json::json!({});
        for (account, &amount) in &self.0 {
            let table = match account.table() {
                Some(table) => &mut root[table],
                None => &mut root,
            };
            table[account.short_name()] =
                if account.is_time() { (amount as f64 / 1000.0).into() } else { amount.into() };
        }
        root
    }
}

impl Display for Amounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.0.iter().map(|(account, &amount)| format!("{account} {}", account.show_amount(amount)));
        f.write_str(&lines.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The policy's budget with every extension added.
    granted: Budget,
    /// The most that the ceilings allow.
    cap: Budget,
    /// The smaller of those.
    pub budget: Budget,
    pub spent: Amounts,
    /// How often each attempt, a call on one state of the workspace, has failed.
    #[serde(skip)]
    failed_attempts: HashMap<String, u64>,
}

impl Ledger {
    pub fn new(budget: Budget) -> Self {
        Self { granted: budget.clone(), budget, ..Self::default() }
    }

    pub fn set_cap(&mut self, cap: Budget) {
        (self.budget, self.cap) = (self.granted.capped(&cap), cap);
    }

    /// Takes over what a parent was granted and has spent.
    pub fn inherit(&mut self, parent: &Self) {
        (self.granted, self.spent) = (parent.granted.clone(), parent.spent.clone());
        self.budget = self.granted.capped(&self.cap);
    }

    pub fn left_of(&self, account: &Account) -> Option<u64> {
        Some(self.budget.0.get(account)?.saturating_sub(self.spent.of(account)))
    }

    pub fn left(&self) -> Amounts {
        Amounts(self.budget.0.keys().map(|account| (account.clone(), self.left_of(account).unwrap_or(0))).collect())
    }

    /// The account that has nothing left for this call.
    pub fn exhausted_for(&self, tool: Tool, attempt: &str) -> Option<&Account> {
        self.budget.0.iter().find_map(|(account, &most)| {
            let spent = match account {
                Account::Command(_) => return None,
                Account::Tool(other) if *other != if tool == Tool::Agent { Tool::Exec } else { tool } => return None,
                Account::Repeats => self.failed_attempts.get(attempt).copied().unwrap_or(0),
                _ => self.spent.of(account),
            };
            (spent >= most).then_some(account)
        })
    }

    pub fn spend(&mut self, account: &Account, amount: u64) {
        self.spent.add(account, amount);
    }

    pub fn extend(&mut self, account: &Account, amount: u64) {
        // An account that only a ceiling bounds has nothing to add to.
        if self.granted.0.contains_key(account) {
            self.granted.add(account, amount);
        }
        self.budget = self.granted.capped(&self.cap);
    }

    /// Moves a clock forward to `total`.
    pub fn advance(&mut self, account: Account, total: u64) {
        let spent = self.spent.0.entry(account).or_default();
        *spent = total.max(*spent);
    }

    /// Notes how a call ended. `attempt` is `None` where it can't be told from a different call.
    pub fn settle(&mut self, attempt: Option<&str>, failed: bool) {
        let in_a_row = if failed { self.spent.of(&Account::Failures) + 1 } else { 0 };
        self.spent.0.insert(Account::Failures, in_a_row);
        match attempt.filter(|_| self.budget.0.contains_key(&Account::Repeats)) {
            Some(attempt) if failed => *self.failed_attempts.entry(attempt.into()).or_default() += 1,
            Some(attempt) => drop(self.failed_attempts.remove(attempt)),
            None => {}
        }
    }

    /// Explains that `subject` was refused because `account` has nothing left.
    pub fn denial(&self, account: &Account, subject: String, session: &str) -> Denial {
        let most = account.show_amount(self.budget.of(account));
        let reason = match account {
            Account::Failures => format!("the budget of {most} failures in a row is spent"),
            Account::Repeats => {
                format!("the same call has failed {most} times on this workspace, which is the budget for repeats")
            }
            _ => format!("the budget for {account} ({most}) is spent"),
        };
        let denial = Denial::new(DenialKind::Budget, subject, reason).rule(format!("budget.{account}"));
        if self.cap.0.get(account) == Some(&self.budget.of(account)) {
            return denial.hint("a ceiling sets this budget, so it can't be extended");
        }
        let overdraft = self.spent.of(account).saturating_sub(self.budget.of(account));
        let amount = if account.is_time() { "10m".into() } else { overdraft.saturating_add(10).to_string() };
        let more = format!("{}={amount}", account.short_name());
        denial.hint(format!("from outside, `pinfold extend {session} {}` adds to it", quote(more.as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ledger(account: Account, most: u64) -> Ledger {
        Ledger::new(Amounts([(account, most)].into()))
    }

    #[test]
    fn one_tools_budget_leaves_the_others_alone() {
        let mut ledger = ledger(Account::Tool(Tool::Write), 1);
        ledger.spend(&Account::Tool(Tool::Write), 1);
        assert!(ledger.exhausted_for(Tool::Write, "").is_some());
        assert!(ledger.exhausted_for(Tool::Read, "").is_none());
    }

    #[test]
    fn a_success_ends_a_run_of_failures() {
        let mut ledger = ledger(Account::Failures, 2);
        for failed in [true, false, true] {
            ledger.settle(None, failed);
            assert!(ledger.exhausted_for(Tool::Exec, "").is_none());
        }
        ledger.settle(None, true);
        assert_eq!(ledger.exhausted_for(Tool::Exec, ""), Some(&Account::Failures));
    }

    #[test]
    fn only_the_repeated_attempt_is_refused() {
        let mut ledger = ledger(Account::Repeats, 1);
        ledger.settle(Some("a"), true);
        assert_eq!(ledger.exhausted_for(Tool::Exec, "a"), Some(&Account::Repeats));
        assert_eq!(ledger.exhausted_for(Tool::Exec, "b"), None);
    }
}
