//! `batch --on kubernetes`, on the one-node cluster of `tests/cluster/cluster`. That is left up for the next run.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::{Value, json};

use crate::batches::{column, write};
use crate::lab::{Lab, Ran, eventually, own_lab, signal};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const POLICY: &str = "limits = { memory = '256MiB', cpus = 0.5 }\n";

/// The worker's image, on busybox and the binary's own libraries, once the cluster is up and has it.
static IMAGE: LazyLock<String> = LazyLock::new(|| {
    let (lab, image) = (own_lab(), format!("localhost/pinfold-worker:{}", std::process::id()));
    lab.host(&format!(
        "cd ..; mkdir -p root/bin root/etc root/tmp; cp /bin/busybox root/bin; strip -o small $PINFOLD
         for name in $(busybox --list); do test -e root/bin/$name || ln -s busybox root/bin/$name; done
         cp --parents -L $(ldd small | grep -o '/[^ ]*') root; mkdir root/data root/home; touch root/data/file; tar -C root -cf root.tar .
         docker import -c 'ENV OF_IMAGE=yes' root.tar {image}-parent
         ./small image build worker --parent {image}-parent --name {image}"
    ));
    cluster(&["up"]).ok();
    cluster(&["load", &image]).ok();
    lab.host(&format!("docker rmi {image} {image}-parent"));
    image
});

fn cluster(args: &[&str]) -> Ran {
    let mut command = Command::new(format!("{REPOSITORY}/tests/cluster/cluster"));
    let piped = std::process::Stdio::piped;
    Ran::of(command.args(args).stdout(piped()).stderr(piped()).spawn().unwrap())
}

/// A namespace of its own, and a kubeconfig with only the documented role there.
struct Site {
    lab: Lab,
    namespace: String,
}

impl Site {
    fn new(policy: &str, tasks: &str) -> Self {
        LazyLock::force(&IMAGE);
        let site = Self { lab: own_lab(), namespace: format!("test-{:x}", fastrand::u64(..)) };
        let (lab, namespace) = (&site.lab, &site.namespace);
        site.kubectl(&format!("create namespace {namespace}"));
        site.kubectl("create serviceaccount user");
        site.kubectl(&format!("create rolebinding user --role pinfold --serviceaccount {namespace}:user"));
        cluster(&["kubectl", "-n", namespace, "apply", "-f", &format!("{REPOSITORY}/examples/kubernetes/role.yaml")])
            .ok();
        let mut config: Value = serde_json::from_str(&site.kubectl("config view --flatten -o json")).unwrap();
        config["users"][0]["user"] = json!({ "token": site.kubectl("create token user") });
        config["contexts"][0]["context"]["namespace"] = namespace.as_str().into();
        lab.write("../home/.kube/config", &config.to_string());
        lab.write("notes", "first\n");
        lab.commit_all();
        lab.policy(&format!("{POLICY}{policy}"));
        write(lab, &format!("policy = 'policy.toml'\n{tasks}"));
        site
    }

    fn kubectl(&self, words: &str) -> String {
        cluster(&[&["kubectl", "-n", &self.namespace][..], &words.split(' ').collect::<Vec<_>>()].concat()).ok()
    }

    fn command(&self, options: &[&str]) -> Command {
        let mut command = self.lab.pinfold_command(&["batch", "--json", "../tasks.toml", "--on", "kubernetes"]);
        command.args(options).args(if options.contains(&"--image") { vec![] } else { vec!["--image", &IMAGE] });
        command
    }

    fn start(&self, options: &[&str]) -> Child {
        self.command(options).spawn().unwrap()
    }

    /// The task's pod, once its agent has made `~/began` in one that is not `other_than`.
    fn working_pod(&self, client: &mut Child, task: &str, other_than: &str) -> String {
        let mut found = None;
        eventually("the task's pod", || {
            if client.try_wait().unwrap().is_some() {
                let said = std::io::read_to_string(client.stdout.take().unwrap().chain(client.stderr.take().unwrap()));
                panic!("the batch ended first: {}", said.unwrap());
            }
            // Each look starts kubectl, which would take the CPU from the pod.
            std::thread::sleep(Duration::from_millis(500));
            let pods = self.kubectl("get pods -o name");
            let mut own = pods.lines().filter(|pod| pod.contains(&format!("pinfold-{task}-")) && *pod != other_than);
            found = own.find(|pod| self.in_home(pod, task, "ls began").code == 0).map(str::to_owned);
            found.is_some()
        });
        found.unwrap()
    }

    fn evict(&self, pod: &str) {
        let (name, namespace) = (pod.trim_start_matches("pod/"), &self.namespace);
        let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name } });
        self.lab.write("../eviction.json", &eviction.to_string());
        let file = self.lab.path("eviction.json");
        self.kubectl(&format!(
            "create --raw /api/v1/namespaces/{namespace}/pods/{name}/eviction -f {}",
            file.display()
        ));
    }

    fn in_home(&self, pod: &str, task: &str, script: &str) -> Ran {
        let script = format!("cd $PINFOLD_HOME/sessions/{task}*/home && {script}");
        cluster(&["kubectl", "-n", &self.namespace, "exec", pod, "-c", "supervisor", "--", "sh", "-c", &script])
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", cluster(&["kubectl", "-n", &self.namespace, "get", "pods,events"]).out);
        }
        cluster(&["kubectl", "delete", "namespace", &self.namespace, "--wait=false"]);
    }
}

fn report(child: Child) -> Value {
    let ran = Ran::of(child);
    println!("{}\n{}", ran.out, ran.err);
    ran.json()
}

/// For an agent that is to be caught at work.
const WAIT: &str = "touch ~/began; until test -e ~/go; do sleep 0.1; done";

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn twenty_tasks_come_out_as_they_do_locally_though_a_pod_is_deleted() {
    let task = |number: usize| {
        let needs = if number > 4 { format!("'t{}', 't{}'", number - 4, number % 3 + 1) } else { String::new() };
        let keys = match number {
            6 => format!("run = 'test -z \"$PAUSE\" || {{ {WAIT}; }}; ls t* >t6'"),
            15 => "run = 'true'".into(),
            16 => "attempts = 2\nrun = 'test $PINFOLD_ATTEMPT = 1 || echo again >>notes; ls t* >t16'\n\
                   check = [{ name = 'second', run = 'grep again notes' }]"
                .into(),
            _ if number.is_multiple_of(2) => {
                "leases = ['db']\nrun = 'ls t* >$PINFOLD_TASK; echo $DB | tr -d 12 >>$PINFOLD_TASK'".into()
            }
            _ => "run = 'ls t* >$PINFOLD_TASK; chmod +x $PINFOLD_TASK'".into(),
        };
        format!("[[task]]\nid = 't{number}'\nneeds = [{needs}]\n{keys}\n")
    };
    let tasks: String = (1..=20).map(task).collect();
    let policy =
        "env.pass = ['PAUSE']\npools.db = { items = [{ DB = 'db1' }, { DB = 'db2' }], reset = 'echo $DB >>~/resets' }";
    let site = Site::new(policy, &format!("check = [{{ name = 'made', run = 'test -e $PINFOLD_TASK' }}]\n{tasks}"));
    let lab = &site.lab;
    let local = lab.elsewhere(&["batch", "--json", "../tasks.toml"]).json();

    let mut client = site.command(&["-j", "4"]).env("PAUSE", "yes").spawn().unwrap();
    let first = site.working_pod(&mut client, "t6", "");
    site.kubectl(&format!("delete {first}"));
    site.in_home(&site.working_pod(&mut client, "t6", &first), "t6", "touch go").ok();
    let remote = report(client);
    let results = column(&remote, "result");
    assert_eq!(results.as_array().unwrap().iter().filter(|result| *result == "passed").count(), 18);
    for key in ["result", "attempts", "reasons", "session"] {
        assert_eq!(column(&remote, key), column(&local, key), "{key}");
    }
    for name in column(&remote, "session").as_array().unwrap().iter().filter_map(Value::as_str) {
        assert_eq!(lab.pinfold(&["diff", name]).ok(), lab.elsewhere(&["diff", name]).ok(), "{name}");
        lab.pinfold(&["audit", name]).ok();
        lab.elsewhere(&["audit", &lab.session(name).export(), "--key", &lab.pinfold(&["key"]).ok()]).ok();
        assert_eq!(lab.session(name).status()["backend"], "kubernetes");
    }
    assert!(lab.pinfold(&["handoff", "t6"]).ok().contains("was deleted"));
    assert_eq!(lab.host("wc -l <~/resets"), "8");
    assert_eq!(site.kubectl("get jobs -o name"), "");

    assert!(
        column(&report(site.start(&[])), "earlier").as_array().unwrap()[..18].iter().all(|earlier| earlier == true)
    );
    lab.pinfold(&["replay", "t1"]).ok();
    lab.pinfold(&["apply", "t1"]).ok();
    lab.host("test -x t1");
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn a_killed_client_takes_up_its_jobs_and_their_leases_stay_out_meanwhile() {
    let tasks = format!(
        "leases = ['db']\ncheck = [{{ name = 'made', run = 'test -e made' }}]\n\
         [[task]]\nid = 'slow'\nrun = '{WAIT}; touch made'"
    );
    let site = Site::new("pools.db.size = 1", &tasks);
    let (lab, mut client) = (&site.lab, site.start(&[]));
    let pod = site.working_pod(&mut client, "slow", "");
    signal(client.id(), rustix::process::Signal::KILL);
    Ran::of(client);
    lab.write("../task.toml", "[[task]]\nid = 'other'\ndir = 'source'\npolicy = 'policy.toml'\nleases = ['db']");
    lab.try_host("timeout 2 $PINFOLD start --task ../task.toml").fails(124, "waiting for the pool db");
    lab.pinfold(&["gc"]).ok();
    for verb in ["verify", "resume", "rm"] {
        lab.pinfold(&[verb, "slow"]).fails(1, "is with the Job pinfold-slow-");
    }
    assert_eq!(column(&lab.pinfold(&["batch", "--json", "../tasks.toml"]).json(), "result"), json!(["blocked"]));
    site.in_home(&pod, "slow", "touch go").ok();

    // One that comes first in the file, and wants the same item, must not keep it from being taken up.
    let tasks = tasks.replace("[[task]]", "[[task]]\nid = 'quick'\nrun = 'touch made'\n[[task]]");
    write(lab, &format!("policy = 'policy.toml'\n{tasks}"));
    assert_eq!(column(&report(site.start(&["-j", "1"])), "result"), json!(["passed", "passed"]));
    let start = lab.trace("slow").into_iter().find(|record| record["type"] == "start").unwrap();
    assert!(start["pod"].as_str().unwrap().contains(pod.trim_start_matches("pod/")), "{start}");
    lab.pinfold(&["start", "--task", "../task.toml"]).ok();
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn rules_limits_secrets_and_ceilings_hold_in_a_pod_without_privilege() {
    let site = Site::new("", "");
    let lab = &site.lab;
    let serve = "mkdir /tmp/w; echo hello >/tmp/w/index.html; echo /:me:s3cret-value >/tmp/conf; exec httpd -f -p 8080 -h /tmp/w -c /tmp/conf";
    cluster(&[
        "kubectl",
        "-n",
        &site.namespace,
        "run",
        "server",
        "--image",
        &IMAGE,
        "--command",
        "--",
        "sh",
        "-c",
        serve,
    ])
    .ok();
    site.kubectl("wait --for=condition=Ready --timeout=100s pod/server");
    let server = site.kubectl("get pod/server -o jsonpath={.status.podIP}");
    lab.host("echo s3cret-value >../token; echo setting >~/.toolrc");
    let ceiling = |text: &str| {
        lab.write(
            "../ceiling.toml",
            &format!("audit.sink = 'cat >{}/$PINFOLD_SESSION.$PINFOLD_EVENT'\n{text}", lab.path("").display()),
        )
    };
    ceiling("");
    lab.policy(&format!(
        "{POLICY}commands = {{ allow = ['wget', 'nc'], deny = ['md5sum'] }}\nbudget.calls = 30\nfilesystem.home = ['.toolrc']\n\
         secrets.TOKEN = {{ file = 'token', hosts = ['{server}:8080'] }}\nworkspace.protect = ['notes']"
    ));
    lab.write(
        "probe.sh",
        &format!(
            "try() {{ if (eval \"$2\") >/dev/null 2>&1; then echo $1 yes; else echo $1 no; fi; }}
             try allowed '/bin/sha1sum notes'; try denied '/bin/md5sum notes'; try protected 'echo >>notes'; try home 'grep setting ~/.toolrc'
             try secret 'wget -qO- http://me:$TOKEN@{server}:8080/'; try value 'env | grep s3cret'
             try port 'wget -qO- http://me:$TOKEN@{server}:8081/'; try direct 'nc -w1 {server} 8080'
             try state 'ls /run/pinfold-worker'; try slot 'ls /proc/1/root/'; try guest 'kill -9 2'
             try memory 'head -c 400000000 /dev/zero | tail -n1'
             try image 'test -e /data/file -a $OF_IMAGE = yes'; try cluster 'env | grep KUBERNETES'
             try inside 'pinfold note hello'; {WAIT}; sh -c '/bin/sha1sum notes' || echo tightened"
        ),
    );
    write(
        lab,
        "policy = 'policy.toml'
         [[task]]
         id = 'probe'
         run = 'sh probe.sh >seen; pinfold verify >verified'
         check = [{ name = 'apart', run = 'test ! -e ~/began && echo kept >log.txt', artifacts = ['log.txt'] }]
         [[task]]
         id = 'greedy'
         run = 'while :; do sh -c true; done'
         check = [{ name = 'never', run = 'false' }]",
    );
    let mut client = site.command(&[]).env("PINFOLD_CEILING", lab.path("ceiling.toml")).spawn().unwrap();
    let pod = site.working_pod(&mut client, "probe", "");
    let spec = serde_json::from_str::<Value>(&site.kubectl(&format!("get {pod} -o json"))).unwrap()["spec"].take();
    assert!(spec["volumes"].as_array().unwrap().iter().all(|volume| volume["emptyDir"].is_object()), "{spec}");
    assert!(!spec.to_string().contains("s3cret") && !spec.to_string().contains("\"privileged\""));
    assert_eq!(spec["containers"][1]["resources"]["limits"], json!({ "cpu": "500m", "memory": "268435456" }));
    ceiling("commands.deny = ['sha1sum']");
    eventually("the new ceiling", || {
        site.in_home(&pod, "probe", "grep -q sha1sum /run/pinfold-private/Ceilings.json").code == 0
    });
    site.in_home(&pod, "probe", "touch go").ok();
    assert_eq!(column(&report(client), "result"), json!(["passed", "failed"]));

    let [probe, greedy] = ["probe", "greedy"].map(|name| lab.session(name));
    assert_eq!(greedy.log().iter().filter(|step| step["tool"] == "exec" && step["outcome"] == "exited").count(), 30);
    assert_eq!(probe.status()["enforcement"]["memory"].as_str().map(|by| by.starts_with("cgroup")), Some(true));
    assert_eq!(lab.host("cat ../state/sessions/probe/artifacts/*/*/log.txt | uniq"), "kept");
    assert!(!lab.state_contains("s3cret-value"));
    lab.elsewhere(&["audit", "../probe.bundle"]).ok();
    // It goes on here, as a local session would.
    probe.ask("resume", &[]).ok();
    assert_eq!(
        probe.sh("echo $(cat seen)").ok(),
        "allowed yes denied no protected no home yes secret yes value no port no direct no state no slot no guest no \
         memory no image yes cluster no inside yes tightened"
    );
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn an_evicted_pod_is_tried_again_and_an_approved_plan_goes_on_in_a_new_one() {
    let run = format!("if echo done >made; then true; else {WAIT}; pinfold plan guess; fi");
    let tasks = format!(
        "[[task]]\nid = 'plan'\nplan = 'approved'\nrun = '{run}'\ncheck = [{{ name = 'made', run = 'test -e made' }}]"
    );
    let site = Site::new("", &tasks);
    let (lab, mut client) = (&site.lab, site.start(&[]));
    let first = site.working_pod(&mut client, "plan", "");
    site.evict(&first);
    site.in_home(&site.working_pod(&mut client, "plan", &first), "plan", "touch go").ok();
    assert_eq!(column(&report(client), "result"), json!(["blocked"]));
    assert!(lab.pinfold(&["handoff", "plan"]).ok().contains("EvictionByEvictionAPI"));
    lab.pinfold(&["approve", "plan:plan"]).ok();
    assert_eq!(column(&report(site.start(&["--apply"])), "applied"), json!([true]));
    assert_eq!(lab.host("cat made"), "done");
    assert_eq!(lab.pinfold(&["audit", "plan", "--json"]).json()["signers"].as_array().unwrap().len(), 5);
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn a_changed_task_gets_a_new_job_and_a_clean_lease_and_a_deleted_job_is_not_replaced() {
    let tasks = |last| format!("[[task]]\nid = 'slow'\nleases = ['db']\nrun = '{WAIT}; {last}'");
    let site = Site::new("pools.db = { size = 1, reset = 'echo >>~/resets' }", &tasks("true"));
    let (lab, mut client) = (&site.lab, site.start(&[]));
    let first = site.working_pod(&mut client, "slow", "");
    signal(client.id(), rustix::process::Signal::KILL);
    Ran::of(client);
    write(lab, &format!("policy = 'policy.toml'\n{}", tasks("false")));
    let mut client = site.start(&[]);
    site.working_pod(&mut client, "slow", &first);
    assert_eq!(lab.host("wc -l <~/resets"), "2");
    site.kubectl("delete jobs --all");
    assert!(column(&report(client), "reasons").to_string().contains("was deleted"));
    assert_eq!(lab.host("find ../state -path '*/away/*' -o -name '*.away'"), "");
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn a_pod_that_cannot_start_is_reported_with_the_clusters_reason() {
    let site = Site::new("", "run = 'true'\n[[task]]\nid = 'a'\n[[task]]\nid = 'b'");
    let blocked = |options: &[&str], reason: &str| {
        let report = report(site.start(options));
        assert_eq!(column(&report, "result"), json!(["blocked", "blocked"]));
        assert!(report["tasks"].as_array().unwrap().iter().all(|task| task["reasons"].to_string().contains(reason)));
        assert_eq!(site.kubectl("get jobs -o name"), "");
    };
    blocked(&["--image", "localhost/absent:1", "--start-timeout", "15s"], "localhost/absent:1");
    site.lab.policy("limits.memory = '900000GiB'");
    blocked(&["--start-timeout", "5s"], "Insufficient memory");
    site.lab.policy(POLICY);
    site.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=baseline", site.namespace));
    blocked(&[], "violates PodSecurity");
    Ran::of(site.start(&["--namespace", "default"])).fails(125, "cannot list resource \"jobs\"");
}

/// A task whose first attempt fails. Its second waits, in a way that makes no calls, until it is told to go on, and
/// then runs the counted command for as long as it may.
fn spending_site() -> Site {
    let policy = "budget = { calls = 40, commands.sha1sum = 7, wall = '1h', cpu = '1h', counters.pages = 10 }";
    let run = "sh -c '/bin/sha1sum notes'; test $PINFOLD_ATTEMPT = 1 && exit 1
               /bin/mkfifo ~/go; : >~/began; read line <~/go
               while /bin/sha1sum notes; do echo attempt $PINFOLD_ATTEMPT >>made; done; true";
    let check = "check = [{ name = 'made', run = 'test -e made' }]";
    Site::new(policy, &format!("[[task]]\nid = 'spend'\nattempts = 2\nrun = '''{run}'''\n{check}"))
}

/// Charges the pod's session a counter, and returns what the pod says that it has spent.
fn spent_in(site: &Site, pod: &str) -> Value {
    site.in_home(pod, "spend", "pinfold charge spend pages=4").ok();
    let spent = site.in_home(pod, "spend", "pinfold status spend --json").json()["spent"].take();
    assert_eq!([&spent["calls"], &spent["commands"]["sha1sum"]], [2, 2]);
    spent
}

/// The first pod ran the counted command twice, and the second ran it once before it waited.
fn check_replacement(site: &Site, mut client: Child, first: &str, spent: &Value) {
    let second = site.working_pod(&mut client, "spend", first);
    let charged = site.lab.session("spend").status()["spent"].take();
    site.in_home(&second, "spend", "echo >go").ok();
    let outcome = report(client);
    assert_eq!((column(&outcome, "result"), column(&outcome, "attempts")), (json!(["passed"]), json!([2])));
    assert_eq!(site.lab.pinfold(&["diff", "spend"]).ok().matches("+attempt 2").count(), 4);
    let at_end = site.lab.session("spend").status();
    assert_eq!([&at_end["budget_left"]["calls"], &at_end["budget_left"]["counters"]["pages"]], [37, 6]);
    for clock in ["wall", "cpu"] {
        let totals = [spent, &charged, &at_end["spent"]].map(|spent| spent[clock].as_f64().unwrap());
        assert!(totals[0] > 0.0 && totals.is_sorted(), "{clock}: {totals:?}");
    }
    site.lab.pinfold(&["audit", "spend"]).ok();
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn an_evicted_pods_replacement_gets_what_is_left_of_the_budget() {
    let site = spending_site();
    let mut client = site.start(&[]);
    let first = site.working_pod(&mut client, "spend", "");
    let spent = spent_in(&site, &first);
    site.evict(&first);
    check_replacement(&site, client, &first, &spent);
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn what_a_pod_spent_after_its_batch_was_killed_is_read_from_its_status() {
    let site = spending_site();
    let mut client = site.start(&[]);
    let first = site.working_pod(&mut client, "spend", "");
    signal(client.id(), rustix::process::Signal::KILL);
    Ran::of(client);
    let spent = spent_in(&site, &first);
    // As when its node is short of memory, the pod is stopped and stays listed.
    site.in_home(&first, "spend", "kill 1");
    site.kubectl(&format!("wait --for=jsonpath={{.status.phase}}=Failed --timeout=100s {first}"));
    check_replacement(&site, site.start(&[]), &first, &spent);
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn a_pod_that_went_unheard_is_charged_the_most_that_it_can_have_spent() {
    let site = spending_site();
    let (lab, mut client) = (&site.lab, site.start(&[]));
    let first = site.working_pod(&mut client, "spend", "");
    let spent = spent_in(&site, &first);
    eventually("the pod's report", || lab.host("cat ../state/away/spend").contains("\"counters.pages\":4"));
    signal(client.id(), rustix::process::Signal::KILL);
    Ran::of(client);
    site.kubectl(&format!("delete {first}"));

    // A second run must not start afresh either.
    for _ in 0..2 {
        assert_ne!(column(&report(site.start(&[])), "result"), json!(["passed"]));
        let left = lab.session("spend").status()["budget_left"].take();
        assert_eq!([&left["calls"], &left["commands"]["sha1sum"], &left["counters"]["pages"]], [0, 0, 0]);
        assert_eq!(site.kubectl("get jobs -o name"), "");
    }
    let handoff = lab.pinfold(&["handoff", "spend"]).ok();
    let extend = handoff.split('`').find_map(|quoted| quoted.strip_prefix("pinfold extend spend calls="));
    lab.host(&format!("$PINFOLD extend spend calls={}", extend.expect(&handoff)));
    check_replacement(&site, site.start(&[]), &first, &spent);
}

/// `programs/api_proxy.py`, through which a site's kubeconfig then leads.
struct Proxy(Child);

impl Proxy {
    fn start(lab: &Lab) -> Self {
        let mut config: Value = serde_json::from_str(&lab.host("cat ~/.kube/config")).unwrap();
        let cluster = &mut config["clusters"][0]["cluster"];
        let mut command = lab.command("python3");
        command.args(["-c", include_str!("programs/api_proxy.py")]).current_dir(lab.path(""));
        command.args(["server", "certificate-authority-data"].map(|key| cluster[key].as_str().unwrap()));
        let (mut proxy, mut port) = (Self(command.stderr(std::process::Stdio::null()).spawn().unwrap()), String::new());
        BufReader::new(proxy.0.stdout.take().unwrap()).read_line(&mut port).unwrap();
        *cluster = json!({ "server": format!("http://127.0.0.1:{}", port.trim()) });
        lab.write("../home/.kube/config", &config.to_string());
        proxy
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs Docker, to run a Kubernetes cluster in"]
fn tasks_go_on_through_a_full_quota_and_a_proxy_that_refuses_requests_and_cuts_streams() {
    let tasks = format!(
        "check = [{{ name = 'made', run = 'test -s made' }}]\n\
         [[task]]\nid = 'quiet'\nrun = '{WAIT}; head -c 700000 /dev/urandom >made; sha1sum <made >sum'\n\
         [[task]]\nid = 'other'\nrun = 'echo done >made'"
    );
    let site = Site::new("", &tasks);
    let lab = &site.lab;
    lab.host("head -c 300000 /dev/urandom >ballast");
    site.kubectl("create quota room --hard=count/jobs.batch=1");
    let _proxy = Proxy::start(lab);
    let mut client = site.start(&["-j", "2"]);
    let pod = site.working_pod(&mut client, "quiet", "");
    let log = || std::fs::read_to_string(lab.path("proxy.log")).unwrap();
    eventually("a stream that outlasts the proxy's limit on idle ones", || log().contains("lasting watch"));
    site.in_home(&pod, "quiet", "touch go").ok();
    assert_eq!(column(&report(client), "result"), json!(["passed", "passed"]));
    for event in ["refused create 409", "refused take 502", "cut take", "cut watch", "cut give"] {
        assert!(log().contains(event), "{event}: {}", log());
    }
    assert!(!lab.pinfold(&["handoff", "quiet"]).ok().contains("lost"));
    lab.pinfold(&["apply", "quiet"]).ok();
    assert_eq!(lab.host("sha1sum <made"), lab.host("cat sum"));
}
