//! The cost of a whole run, and of one call.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use crate::bench::{Bench, PINFOLD, Target, medians, row};

const ROUNDS: usize = 200;
/// An OCI bundle with runc's own default settings, whose root is a static busybox.
fn bundle(bench: &Bench, args: &[&str]) -> Option<PathBuf> {
    let script = "mkdir -p bundle/rootfs/bin; cd bundle; for name in true sleep; do cp \"$(command -v busybox)\" rootfs/bin/$name; done
                  runc spec $(test $(id -u) = 0 || echo --rootless)";
    bench.works(&["sh", "-ec", script]).then_some(())?;
    let path = bench.path("bundle/config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    (config["process"]["terminal"], config["process"]["args"]) = (false.into(), args.into());
    std::fs::write(path, config.to_string()).unwrap();
    Some(bench.path("bundle"))
}

fn container_name() -> String {
    format!("pinfold-bench-{}", std::process::id())
}

pub fn run(bench: &Bench) {
    let (source, bundle, name) = (bench.files("source", 20), bundle(bench, &["true"]), container_name());
    let bwrap = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "true"];
    let bundle = bundle.filter(|_| bench.works(&["runc", "run", "--bundle", "bundle", &name]));
    let has_bwrap = bench.works(&bwrap);
    let [ours, runc, bwrap] = medians(
        ROUNDS,
        [
            &mut || bench.time(&source, &[PINFOLD, "run", "--", "true"]),
            &mut || bundle.as_ref().map_or(Duration::ZERO, |bundle| bench.time(bundle, &["runc", "run", &name])),
            &mut || if has_bwrap { bench.time(&source, &bwrap) } else { Duration::ZERO },
        ],
    );
    row("run -- true, 20 files", ours, "runc run", runc, Target::Faster(3.0));
    row("", ours, "bwrap --unshare-all", bwrap, Target::AtMost(2.0));
}

pub fn exec(bench: &Bench) {
    let (source, bundle, name) = (bench.files("source", 20), bundle(bench, &["sleep", "600"]), container_name());
    let session = bench.output(&source, &[PINFOLD, "start"]);
    let has_runc = bundle.is_some_and(|bundle| {
        bench
            .command(&bundle, &["runc", "run", "--detach", &name])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .unwrap()
            .success()
    });
    let has_docker = has_runc
        && bench.works(&[
            "sh",
            "-ec",
            "tar -C bundle/rootfs -c . | docker import - $0; docker run -d --network none --name $0 $0 /bin/sleep 600",
            &name,
        ]);
    let [ours, runc, docker] = medians(
        ROUNDS,
        [
            &mut || bench.time(&source, &[PINFOLD, "exec", &session, "--", "true"]),
            &mut || if has_runc { bench.time(&source, &["runc", "exec", &name, "true"]) } else { Duration::ZERO },
            &mut || {
                if has_docker { bench.time(&source, &["docker", "exec", &name, "/bin/true"]) } else { Duration::ZERO }
            },
        ],
    );
    bench.works(&["sh", "-c", "runc delete --force $0; docker rm --force $0; docker rmi $0", &name]);
    row("exec -- true", ours, "runc exec", runc, Target::Faster(4.0));
    row("", ours, "docker exec", docker, Target::Faster(10.0));
}

/// On an image of one static busybox.
pub fn images(bench: &Bench) {
    let (source, name) = (bench.files("source", 20), container_name());
    let script =
        "tar -C bundle/rootfs -c . | docker import - $0; docker run -d --network none --name $0 $0 /bin/sleep 600";
    if bundle(bench, &[]).is_none() || !bench.works(&["sh", "-ec", script, &name]) {
        return println!("images: there is no Docker engine here");
    }
    let session = bench.output(&source, &[PINFOLD, "start", "--backend", "docker", "--image", &name]);
    let [ours, docker] = medians(
        ROUNDS,
        [&mut || bench.time(&source, &[PINFOLD, "exec", &session, "--", "true"]), &mut || {
            bench.time(&source, &["docker", "exec", &name, "/bin/true"])
        }],
    );
    row("exec -- true, on the Docker backend", ours, "docker exec", docker, Target::Faster(10.0));
    let [native, host, engined, docker] = medians(
        ROUNDS / 5,
        [
            &mut || bench.time(&source, &[PINFOLD, "run", "--image", &name, "--", "true"]),
            &mut || bench.time(&source, &[PINFOLD, "run", "--", "true"]),
            &mut || bench.time(&source, &[PINFOLD, "run", "--backend", "docker", "--image", &name, "--", "true"]),
            &mut || bench.time(&source, &["docker", "run", "--rm", "--network", "none", &name, "/bin/true"]),
        ],
    );
    bench.works(&["sh", "-c", "docker rm --force $0; docker rmi $0", &name]);
    row("run --image -- true", native, "docker run --network none", docker, Target::Faster(20.0));
    row("", native, "the same on the host image", host, Target::None);
    row("the same on the Docker backend", engined, "docker run --network none", docker, Target::None);
}
