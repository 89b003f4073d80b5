//! What another policy would have decided about a recorded session. Nothing is run.

use std::collections::HashMap;

use serde::Serialize;

use super::Evidence;
use crate::error::{Context, Result};
use crate::policy::{Account, CommandRules, Decision, Form, Ledger, Policy, Program, Programs, Tool};
use crate::session::Home;
use crate::text::{Text, command_line};
use crate::trace::{Connection, Outcome, Process, Route, StepView};
use crate::workspace::Filter;

#[derive(Debug, Serialize)]
pub struct Redecision {
    pub step: u64,
    /// `command`, `network`, `path`, `budget` or `limit`.
    pub kind: &'static str,
    pub subject: String,
    pub was: Decision,
    pub now: Decision,
    /// What decides it now. `None` if no rule allows it.
    pub rule: Option<String>,
}

/// Tells `found` of each act that `policy` decides differently.
pub fn decisions(home: &Home, evidence: &Evidence, policy: &Policy, mut found: impl FnMut(Redecision)) -> Result<()> {
    let (session, rules) = (evidence.session(), policy.command_rules());
    let header = session.header()?;
    let source = header.source.as_path();
    let mut judge = Judge {
        policy,
        aliases: aliases(home, policy, &rules),
        rules,
        filter: Filter::new(&policy.workspace, source).context("cannot use the policy's patterns")?,
        ledger: Ledger::new(policy.budget.capped(&policy.budget_cap())),
    };
    for view in session.steps()? {
        let view = view?;
        let mut tell = |kind, subject: String, was, (now, rule)| {
            if was != now {
                found(Redecision { step: view.step.step, kind, subject, was, now, rule })
            }
        };
        if let Some((was, now)) = judge.budget(&view) {
            tell("budget", view.title(), was, now);
        }
        let is_long = view.step.tool == Tool::Exec && view.step.duration_ms > policy.limits.timeout.millis() as f64;
        if is_long && view.step.ending.outcome != Outcome::TimedOut {
            tell("limit", view.title(), Decision::Allow, (Decision::Deny, Some("limits.timeout".into())));
        }
        let (mut counted, mut last) = (HashMap::new(), None);
        for process in &view.processes {
            // A shell that is refused tries the next folder on its PATH.
            if last.replace((process.pid, &process.argv)) != Some((process.pid, &process.argv))
                || process.denial.is_none()
            {
                let was = if process.approval.is_some() { Decision::Ask } else { process.decision };
                tell("command", command_line(&process.argv), was, judge.process(process, &mut counted));
            }
        }
        for connection in view.connections.iter().filter(|connection| connection.route != Route::Published) {
            let was = if connection.denial.is_some() { Decision::Deny } else { Decision::Allow };
            tell("network", connection.target.to_string(), was, judge.connection(connection));
        }
        for change in view.step.changes.iter().filter(|_| view.step.rewind.is_none()) {
            tell("path", change.path.to_string(), Decision::Allow, judge.change(&change.path));
        }
    }
    Ok(())
}

type Decided = (Decision, Option<String>);

struct Judge<'a> {
    policy: &'a Policy,
    rules: CommandRules,
    aliases: HashMap<String, Vec<String>>,
    filter: Filter,
    ledger: Ledger,
}

impl Judge<'_> {
    fn budget(&mut self, view: &StepView) -> Option<(Decision, Decided)> {
        let call = view.request.as_ref().filter(|call| call.tool != Tool::Agent)?;
        let spent = self.ledger.exhausted_for(call.tool, &call.attempt).map(|account| format!("budget.{account}"));
        if spent.is_none() {
            [Account::Calls, Account::Tool(call.tool)].iter().for_each(|account| self.ledger.spend(account, 1));
            self.ledger.settle(Some(&call.attempt), call.counted && view.step.ending.failed());
        }
        self.ledger.advance(Account::Wall, view.step.meters.wall_ms);
        self.ledger.advance(Account::Cpu, view.step.meters.cpu_ms);
        let decision = |is_allowed| if is_allowed { Decision::Allow } else { Decision::Deny };
        Some((decision(call.counted), (decision(spent.is_none()), spent)))
    }

    /// `counted` has what each process has paid for, since a shim and its program are one command.
    fn process(&mut self, process: &Process, counted: &mut HashMap<(i32, String), Text>) -> Decided {
        let (mut programs, mut bystanders) = (Vec::new(), Vec::new());
        for identity in &process.identity {
            let mut program = identity.program(&process.argv);
            let args = program.forms.first().map(|form| form.args.clone()).unwrap_or_default();
            let names = self.aliases.get(&program.path).into_iter().flatten().filter(|_| !program.writable);
            program.forms.extend(names.map(|name| Form { name: name.clone(), args: args.clone() }).collect::<Vec<_>>());
            if identity.bystander { &mut bystanders } else { &mut programs }.push(program);
        }
        if programs.is_empty() && process.denial.is_none() || process.identity.is_empty() {
            programs
                .push(Program::named(&process.argv.iter().map(|word| word.lossy().into_owned()).collect::<Vec<_>>()));
        }
        let Some((verdict, _)) = self.rules.decide(&programs, &bystanders) else { return (Decision::Deny, None) };
        let matches = |rule: &&_| programs.iter().chain(&bystanders).any(|program| program.is_counted_by(rule));
        for rule in self.rules.counted.iter().filter(matches).filter(|_| verdict.decision() != Decision::Deny) {
            let account = Account::Command(rule.text().into());
            let paid_as = counted.insert((process.pid, rule.text().into()), process.exe.clone());
            if paid_as.is_none_or(|exe| exe == process.exe) {
                if self.ledger.left_of(&account) == Some(0) {
                    return (Decision::Deny, Some(format!("budget.{account}")));
                }
                self.ledger.spend(&account, 1);
            }
        }
        (verdict.decision(), verdict.rule())
    }

    fn connection(&self, connection: &Connection) -> Decided {
        let (policy, target) = (self.policy, &connection.target);
        if connection.route == Route::Forward {
            let is_listed = policy.network.forward.iter().any(|forward| forward.to == *target);
            return (if is_listed { Decision::Allow } else { Decision::Deny }, Some("network.forward".into()));
        }
        let address = connection.address.as_ref().and_then(|address| address.parse::<std::net::SocketAddr>().ok());
        let address = target.address().or(address.filter(|at| at.port() == target.port).map(|at| at.ip()));
        let allowed = policy.admit_host(target).and_then(|rule| {
            address.map(|address| policy.admit_address(target, address)).transpose().map(|_| rule.to_string())
        });
        allowed.map_or_else(|denial| (Decision::Deny, denial.rule), |rule| (Decision::Allow, Some(rule)))
    }

    fn change(&self, path: &Text) -> Decided {
        let rules = [
            (self.policy.workspace.readonly, "workspace.readonly"),
            (path.is_plain_relative() && self.filter.protect.protect(path, false), "workspace.protect"),
            (path.is_plain_relative() && self.filter.hides(path, false), "workspace.hide"),
        ];
        let rule = rules.into_iter().find(|(holds, _)| *holds);
        rule.map_or((Decision::Allow, None), |(_, rule)| (Decision::Deny, Some(rule.into())))
    }
}

/// The names in the rules, by the file that each is on this machine. The gate looks up only the names that
/// its own rules need, so a record may not know a program by the one that a new rule uses.
fn aliases(home: &Home, policy: &Policy, rules: &CommandRules) -> HashMap<String, Vec<String>> {
    let (mut aliases, Ok(explainer)) = (HashMap::<_, Vec<_>>::new(), home.explainer(policy)) else {
        return HashMap::new();
    };
    let listed = rules.sets().flat_map(|(_, set)| set.allow.iter().chain(&set.ask).chain(&set.deny));
    for name in listed.chain(&rules.counted).map(|rule| rule.program()) {
        let file = explainer.find(&name.into()).and_then(|found| found.as_path().canonicalize().ok()).map(Text::from);
        let acts_as_many = |file: &Text| {
            file.file_name() == b"git"
                || Programs::known().multi_call.iter().any(|own| own.as_bytes() == file.file_name())
        };
        if let Some(file) = file.filter(|file| !acts_as_many(file)) {
            aliases.entry(file.lossy().into_owned()).or_default().push(name.to_owned());
        }
    }
    aliases
}
