//! The Job that a task gets.

use std::time::Duration;

use serde_json::{Value, json};

use super::worker::WORKER;
use crate::policy::Limits;
use crate::sandbox::slot::SLOT;
use crate::sys::pod;

pub const SUPERVISOR: &str = "supervisor";
/// The label for the state folder that a Job reports to.
pub const OWNER: &str = "pinfold/owner";
/// The annotation for what a Job was made for.
pub const IDENTITY: &str = "pinfold/identity";

/// The longest that a pod which is being removed may take to report what it has spent. It ends as soon as it has.
pub const GRACE: Duration = Duration::from_secs(10);

const USER: u32 = 65_527;
const MIB: u64 = 1 << 20;
/// Limits are for the worst moment, so a pod reserves this share of them, unless the policy is strict.
const RESERVED: f64 = 1.0 / 8.0;
/// The source is in a pod as objects, as a base, and in a plain folder's view for the work and for the checks.
const COPIES: u64 = 4;
/// Only a Job whose client never came back is left for this long.
const KEPT_SECONDS: u32 = 3600;

pub fn job(name: &str, owner: &str, task: &str, identity: &str, pod: &Value) -> Value {
    let labels = json!({ "app.kubernetes.io/managed-by": "pinfold", OWNER: owner });
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": name, "labels": labels, "annotations": { "pinfold/task": task, IDENTITY: identity } },
        "spec": {
            // A new pod needs the task sent again and its leases reset, so it is the client that tries again.
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "template": { "metadata": { "labels": labels }, "spec": pod },
        },
    })
}

pub fn pod(image: &str, limits: &Limits, source_bytes: u64) -> Value {
    let share = if limits.strict { 1.0 } else { RESERVED };
    let amounts = |share: f64| {
        let (memory, cpu) = ((limits.memory.0 as f64 * share) as u64, (limits.cpus * share * 1000.0) as u64);
        json!({ "memory": memory.to_string(), "cpu": format!("{}m", cpu.max(1)) })
    };
    let container = |name: &str, arguments: [&str; 2], resources: Value| {
        let shared = json!({ "name": "shared", "mountPath": pod::SHARED });
        let private = (name == SUPERVISOR).then(|| json!({ "name": "private", "mountPath": pod::PRIVATE }));
        json!({
            "name": name,
            "image": image,
            "command": ["pinfold"],
            "args": arguments,
            "env": [{ "name": "PINFOLD_HOME", "value": format!("{}/state", pod::SHARED) }],
            "resources": resources,
            "volumeMounts": Vec::from_iter([shared].into_iter().chain(private)),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
            },
        })
    };
    let slot = |name, is_for_checks, requests| {
        let resources = json!({ "limits": amounts(1.0), "requests": requests });
        container(name, [SLOT, &pod::slot(is_for_checks).to_string_lossy()], resources)
    };
    let files = (COPIES * source_bytes).next_multiple_of(64 * MIB);
    let own = json!({
        "limits": { "cpu": "1", "memory": "2Gi" },
        "requests": { "cpu": "10m", "memory": "64Mi", "ephemeral-storage": files.to_string() },
    });
    json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": GRACE.as_secs(),
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": USER,
            "runAsGroup": USER,
            // The usual profiles refuse to make a user namespace, and to mount in one.
            "seccompProfile": { "type": "Unconfined" },
            "appArmorProfile": { "type": "Unconfined" },
        },
        "containers": [
            container(SUPERVISOR, [WORKER, "keep"], own),
            slot("work", false, amounts(share)),
            // The agent mostly waits while checks run, so they use what it has reserved.
            slot("checks", true, json!({ "cpu": "1m", "memory": "4Mi" })),
        ],
        "volumes": [{ "name": "shared", "emptyDir": {} }, { "name": "private", "emptyDir": { "medium": "Memory" } }],
    })
}
