//! A session's life, over HTTP.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::access::SERVED;
use super::api::{Answer, Asked, Failure, Nothing};
use crate::error::Result;
use crate::session::{ApplyOptions, StartOptions, Started, Status};
use crate::text::some_of;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Start {
    name: Option<String>,
    /// Where commands start, in one of the server's sources. A relative path is from the first, which is also the default.
    dir: Option<String>,
    /// One of the server's. The default is the first.
    policy: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    name: Option<String>,
    /// The default is the last step.
    at: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    /// Discard changes that were not applied.
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    /// Make this git branch, and leave the checkout alone.
    branch: Option<String>,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Charge {
    counters: BTreeMap<String, u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct Granted {
    /// It can make this session's calls, and nothing else.
    token: String,
    #[serde(flatten)]
    status: Status,
}

impl Asked {
    fn options(&self, name: Option<String>) -> Result<StartOptions> {
        Ok(StartOptions { name: name.map(|name| name.parse()).transpose()?, ..(self.server.settings.options)() })
    }

    fn grant(&self, started: Started) -> Result<Granted> {
        Ok(Granted { token: self.server.token_for(&started.header), status: started.session.status()? })
    }
}

pub async fn start(asked: Asked, mut start: Start) -> Answer<Json<Granted>> {
    let (settings, forbidden) = (&asked.server.settings, |why: String| Failure::new(StatusCode::FORBIDDEN, why));
    let names = || some_of(&settings.policies.iter().map(|served| &served.name).collect::<Vec<_>>());
    let served =
        settings.policies.iter().find(|served| start.policy.as_ref().is_none_or(|wanted| *wanted == served.name));
    let served = served.ok_or_else(|| forbidden(format!("this server's policies are: {}", names())))?;
    let dir = settings.sources[0].join(start.dir.unwrap_or_default()).canonicalize().ok();
    // Not the repository that holds it: the policy's patterns are from the root that the operator named.
    let source = settings.sources.iter().filter(|named| dir.as_ref().is_some_and(|dir| dir.starts_with(named))).max();
    let source =
        source.cloned().ok_or_else(|| forbidden("`dir` is not a folder in one of this server's sources".into()))?;
    start.labels.retain(|key, _| !key.starts_with("pinfold."));
    start.labels.insert(SERVED.into(), served.origin.clone());
    let (source, loaded_policy) = (Some(source), Some(served.policy.clone()));
    let work = move |asked: Asked| {
        let options = StartOptions { dir, source, loaded_policy, labels: start.labels, ..asked.options(start.name)? };
        asked.grant(asked.server.settings.home.start(&options)?)
    };
    asked.json(work).await
}

pub async fn list(asked: Asked, _: Nothing) -> Answer<Json<Vec<Granted>>> {
    let work = |asked: Asked| {
        let server = asked.server;
        let own =
            server.settings.home.sessions().into_iter().filter_map(|session| server.find(session.name().as_str()));
        Ok(own.filter_map(|(session, token)| Some(Granted { token, status: session.status().ok()? })).collect())
    };
    asked.json(work).await
}

pub async fn status(asked: Asked, _: Nothing) -> Answer<Json<Status>> {
    asked.json(|asked| asked.session().status()).await
}

pub async fn stop(asked: Asked, _: Nothing) -> Answer<Json<Status>> {
    asked.json(|asked| asked.session().stop().and_then(|()| asked.session().status())).await
}

pub async fn resume(asked: Asked, _: Nothing) -> Answer<Json<Status>> {
    asked.json(|asked| asked.session().resume(&asked.options(None)?).and_then(|_| asked.session().status())).await
}

pub async fn remove(asked: Asked, Remove { force }: Remove) -> Answer<Json<Value>> {
    asked
        .json(move |asked| {
            asked.session().remove(force).map(|()| json!({ "removed": asked.session().name().as_str() }))
        })
        .await
}

pub async fn fork(asked: Asked, Fork { name, at }: Fork) -> Answer<Json<Granted>> {
    asked.json(move |asked| asked.grant(asked.session().fork(at, &asked.options(name)?)?)).await
}

pub async fn apply(asked: Asked, Apply { branch, dry_run }: Apply) -> Answer<Json<Value>> {
    let work = move |asked: Asked| {
        let (session, start) = (asked.session(), asked.options(None)?);
        let options = ApplyOptions { dry_run, via: start.via.clone(), ..ApplyOptions::default() };
        Ok(json!(match branch {
            Some(branch) => session.apply_to_branch(&branch, &options, &start)?,
            None => session.apply(&options, &start)?,
        }))
    };
    asked.json(work).await
}

pub async fn charge(asked: Asked, Charge { counters }: Charge) -> Answer<Json<Status>> {
    let amounts: Vec<_> = counters.into_iter().map(|(name, amount)| (name, amount.to_string())).collect();
    asked.json(move |asked| asked.session().post(false, &amounts, "http").and_then(|_| asked.session().status())).await
}
