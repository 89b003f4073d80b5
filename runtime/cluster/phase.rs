//! What a pod's status means for its task.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};

use super::job::SUPERVISOR;
use crate::session::spending::Spending;

pub enum Phase {
    /// With the cluster's reason, if it gives one.
    Pending(Option<String>),
    /// It waits for a node or for quota, which another task's end may free.
    Crowded(String),
    Unpullable(String),
    Running(Running),
    /// Through no fault of the task's.
    Lost(Loss),
    /// Another pod would do no better.
    Refused(String),
}

pub struct Loss {
    pub reason: String,
    /// The worker's final report, which a pod's status keeps for as long as the pod is listed.
    pub spending: Option<Spending>,
    /// Whether the worker is still running, and so may yet report.
    pub is_stopping: bool,
}

impl Loss {
    /// Of a pod that is no longer listed.
    pub fn gone(reason: String) -> Self {
        Self { reason, spending: None, is_stopping: false }
    }
}

pub struct Running {
    pub pod: String,
    /// For the trace.
    pub place: String,
    /// The variables that the pod's description sets, as the cluster admitted it. `None` if they can't be listed.
    pub injected: Option<Vec<String>>,
    /// Why the container for the work or for the checks has ended, if one has.
    pub mishap: Option<String>,
}

pub fn said(reason: &Option<String>, message: &Option<String>) -> String {
    [reason, message].into_iter().flatten().map(|text| text.trim()).collect::<Vec<_>>().join(": ")
}

impl Phase {
    pub fn of(pod: Pod) -> Self {
        let (name, status) = (pod.metadata.name.unwrap_or_default(), pod.status.unwrap_or_default());
        let condition = |kind: &str, value: &str| {
            let found = status.conditions.iter().flatten().find(|one| one.type_ == kind && one.status == value);
            found.map(|found| said(&found.reason, &found.message))
        };
        let containers = status.container_statuses.as_deref().unwrap_or_default();
        let has_failed = status.phase.as_deref() == Some("Failed") && status.reason.is_some();
        let lost = condition("DisruptionTarget", "True")
            .or(has_failed.then(|| said(&status.reason, &status.message)))
            .or(pod.metadata.deletion_timestamp.map(|_| "it was deleted".into()));
        let end = |one: &ContainerStatus| one.state.as_ref()?.terminated.clone();
        let is_running = |one: &ContainerStatus| one.state.as_ref().is_some_and(|state| state.running.is_some());
        let own = containers.iter().find(|one| one.name == SUPERVISOR);
        let message = own.and_then(end).and_then(|end| end.message);
        let spending: Option<Spending> = message.and_then(|message| serde_json::from_str(&message).ok());
        let has_reported = spending.is_some();
        let loss = |reason| Self::Lost(Loss { reason, spending, is_stopping: own.is_some_and(is_running) });
        if let Some(reason) = lost {
            return loss(format!("the pod {name} was lost: {reason}"));
        }
        let ended = |one: &ContainerStatus, ContainerStateTerminated { exit_code, reason, message, .. }| {
            format!("the pod's container `{}` ended with {exit_code}: {}", one.name, said(&reason, &message))
        };
        if let Some(own) = own {
            match end(own) {
                Some(end) if end.exit_code == 0 => return loss(format!("the pod {name} gave up waiting")),
                Some(_) if has_reported => return loss(format!("the pod {name} was told to stop")),
                Some(end) if end.exit_code > 128 && end.reason.as_deref() == Some("Error") => {
                    return loss(ended(own, end));
                }
                Some(end) if end.reason.as_deref() == Some("StartError") => {
                    return Self::Refused(format!(
                        "the image may lack Pinfold, which `pinfold image build worker` adds; {}",
                        ended(own, end)
                    ));
                }
                Some(end) => return Self::Refused(ended(own, end)),
                None if is_running(own) => {
                    let namespace = pod.metadata.namespace.unwrap_or_default();
                    let place = format!("{namespace}/{name}, {} ({})", own.image, own.image_id);
                    let mishap = containers.iter().find_map(|one| Some(ended(one, end(one)?)));
                    let spec = pod.spec.into_iter().flat_map(|spec| spec.containers).find(|one| one.name == SUPERVISOR);
                    let listed = spec.filter(|spec| spec.env_from.is_none()).map(|spec| spec.env.unwrap_or_default());
                    let injected = listed.map(|variables| variables.into_iter().map(|one| one.name).collect());
                    return Self::Running(Running { pod: name, place, injected, mishap });
                }
                None => {}
            }
        }
        if let Some(reason) = condition("PodScheduled", "False") {
            return Self::Crowded(reason);
        }
        let Some(waiting) = containers.iter().find_map(|one| one.state.as_ref()?.waiting.as_ref()) else {
            return Self::Pending(None);
        };
        let reason = said(&waiting.reason, &waiting.message);
        match waiting.reason.as_deref().unwrap_or_default() {
            "ErrImagePull" | "ImagePullBackOff" => Self::Unpullable(reason),
            "InvalidImageName" | "ErrImageNeverPull" | "CreateContainerConfigError" => Self::Refused(reason),
            _ => Self::Pending(Some(reason)),
        }
    }
}
