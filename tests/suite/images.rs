//! Images from archives, on whichever backend the suite is run for.

use serde_json::json;
use tar::EntryType::{self, Directory, Link, Regular, Symlink};

use crate::bundles::tar_header;
use crate::lab::{Lab, as_each_user, own_lab};

/// A name, a kind, and the content or the target.
pub type Member<'a> = (&'a str, EntryType, &'a [u8]);

pub fn tar(members: &[Member]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(name, kind, bytes) in members {
        let content = if kind == Regular { bytes } else { &[] };
        let mut header = tar_header(name, kind, content.len() as u64);
        (kind != Regular).then(|| header.set_link_name_literal(bytes).unwrap());
        header.set_cksum();
        archive.append(&header, content).unwrap();
    }
    archive.into_inner().unwrap()
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Busybox and a few of its names, with no C library.
pub fn busybox() -> Vec<u8> {
    let program = std::fs::read("/bin/busybox").expect("busybox-static is installed");
    let names =
        ["sh", "cat", "ls", "echo", "true", "touch", "sed", "rm", "sleep", "grep"].map(|name| format!("bin/{name}"));
    let links = names.iter().map(|name| (name.as_str(), Link, &b"bin/busybox"[..]));
    tar(&[("bin/busybox", Regular, &program[..])].into_iter().chain(links).collect::<Vec<_>>())
}

/// An OCI archive with packed layers. Its configuration names `claimed`, which are usually the same.
pub fn oci(layers: &[Vec<u8>], claimed: &[Vec<u8>]) -> Vec<u8> {
    let ids: Vec<_> = claimed.iter().map(|layer| format!("sha256:{}", sha256(layer))).collect();
    let config =
        json!({ "config": { "Env": ["PATH=/bin", "FROM_IMAGE=yes"] }, "rootfs": { "diff_ids": ids } }).to_string();
    let mut blobs: Vec<_> = layers.iter().map(|layer| zstd::encode_all(&layer[..], 1).unwrap()).collect();
    let describe = |blob: &[u8]| json!({ "digest": format!("sha256:{}", sha256(blob)) });
    let manifest = json!({ "config": describe(config.as_bytes()), "layers": blobs.iter().map(|blob| describe(blob)).collect::<Vec<_>>() });
    let index = json!({ "manifests": [describe(manifest.to_string().as_bytes())] }).to_string();
    blobs.extend([config.into(), manifest.to_string().into()]);
    let names: Vec<_> = blobs.iter().map(|blob| format!("blobs/sha256/{}", sha256(blob))).collect();
    let members = names.iter().zip(&blobs).map(|(name, blob)| (name.as_str(), Regular, &blob[..]));
    tar(&members
        .chain([("oci-layout", Regular, &b"{}"[..]), ("index.json", Regular, index.as_bytes())])
        .collect::<Vec<_>>())
}

pub fn import(lab: &Lab, archive: &[u8], name: &str) -> crate::lab::Ran {
    std::fs::write(lab.path("image.tar"), archive).unwrap();
    lab.pinfold(&["image", "import", "../image.tar", "--name", name, "--json"])
}

#[test]
#[ignore = "needs busybox-static"]
fn a_session_sees_the_layers_of_its_image_and_nothing_of_the_host() {
    as_each_user(|lab| {
        let first = tar(&[
            ("usr/d/old", Regular, b"1"),
            ("usr/gone", Regular, b"1"),
            ("usr/kept", Regular, b"1"),
            ("lib", Symlink, b"usr"),
        ]);
        let second = tar(&[
            ("usr/d/new", Regular, b"2"),
            ("usr/d/.wh..wh..opq", Regular, b""),
            ("usr/.wh.gone", Regular, b""),
            ("lib/through", Regular, b"2"),
        ]);
        let layers = [busybox(), first, second];
        let digest = import(lab, &oci(&layers, &layers), "small").json()["digest"].clone();
        lab.write("notes", "one\n");
        let policy = lab.policy("commands.deny = ['rm']");
        let session = lab.session(lab.pinfold(&["start", "--image", "small", "--policy", &policy]).ok());
        assert_eq!(
            session.sh("echo $FROM_IMAGE $PATH /usr/* /usr/d/*").ok(),
            "yes /bin /usr/d /usr/kept /usr/through /usr/d/new"
        );
        assert_eq!(lab.trace(&session.name)[0]["image"]["digest"], digest);
        session.exec(&["touch", "/usr/kept"]).fails(1, "Read-only");
        session.exec(&["python3"]).fails(127, "not found");
        session.exec(&["busybox", "rm", "notes"]).fails(126, "refused");
        session.sh("echo two >>notes; echo kept >~/file").ok();
        let fork = lab.session(session.ask("fork", &[]).ok());
        assert_eq!(fork.sh("cat notes /usr/kept").ok(), "one\ntwo\n1");

        // A session keeps its image when the name moves on, and a replay asks for that one.
        import(lab, &busybox(), "small").ok();
        let bundle = session.export();
        session.ask("resume", &[]).ok();
        assert_eq!(session.sh("cat ~/file /usr/kept").ok(), "kept\n1");
        lab.elsewhere(&["replay", &bundle]).fails(125, digest.as_str().unwrap());
        std::fs::write(lab.path("image.tar"), oci(&layers, &layers)).unwrap();
        lab.elsewhere(&["image", "import", "../image.tar", "--name", "any"]).ok();
        lab.elsewhere(&["replay", &bundle]).ok();

        lab.pinfold(&["image", "rm", "--force", digest.as_str().unwrap()]).fails(1, "has that image");
        lab.pinfold(&["image", "rm", "small"]).ok();
        assert_eq!(lab.pinfold(&["image", "ls", "--json"]).json().as_array().unwrap().len(), 1);
        session.ask("apply", &[]).ok();
        assert_eq!(lab.host("find notes -user $(id -u) | xargs cat"), "one\ntwo");
    });
}

#[test]
#[ignore = "needs busybox-static"]
fn an_image_needs_no_shell_and_can_bring_the_source() {
    as_each_user(|lab| {
        let program = std::fs::read("/bin/busybox").unwrap();
        let members = [
            ("bin/cat", Regular, &program[..]),
            ("opt/repo/file", Regular, b"one\n"),
            ("testbed", Symlink, b"/opt/repo"),
        ];
        import(lab, &tar(&members), "bare").ok();
        let session = lab.session(lab.pinfold(&["start", "--image", "bare", "--image-dir", "/testbed"]).ok());
        session.ask("edit", &["file", "--old", "one", "--new", "two"]).ok();
        assert_eq!(session.exec(&["cat", "/testbed/file"]).ok(), "two");
        assert!(session.ask("diff", &[]).ok().ends_with("-one\n+two"));
        session.ask("apply", &[]).fails(125, "no source here");
        lab.pinfold(&["start", "--image", "bare", "--image-dir", "/missing"]).fails(125, "has no folder /missing");

        lab.commit_all();
        let pointer = format!("gitdir: {}/.git", lab.source().display());
        import(lab, &tar(&[("repo/.git", Regular, pointer.as_bytes())]), "sly").ok();
        lab.pinfold(&["start", "--image", "sly", "--image-dir", "/repo"]).fails(125, "leads elsewhere");

        let members = [
            ("repo/.git/HEAD", Regular, &b"ref: ../../../../../key"[..]),
            ("repo/.git/objects", Directory, b""),
            ("repo/.git/index", Symlink, b"/dev/zero"),
            ("repo/.env", Regular, b""),
        ];
        import(lab, &tar(&members), "nosy").ok();
        let name = lab.pinfold(&["start", "--image", "nosy", "--image-dir", "/repo"]).ok();
        assert_eq!(lab.trace(&name)[0]["commit"], json!(null));

        let mut header = tar_header("././@LongLink", EntryType::GNULongName, 4 << 20);
        header.set_cksum();
        let layer = [header.as_bytes(), &vec![b'a'; 4 << 20][..], &busybox()].concat();
        import(lab, &oci(std::slice::from_ref(&layer), std::slice::from_ref(&layer)), "wordy")
            .fails(125, "header is too long");
    });
}

#[test]
#[ignore = "needs busybox-static"]
fn a_task_in_an_image_with_no_c_library_can_ask_for_its_checks() {
    as_each_user(|lab| {
        import(lab, &busybox(), "small").ok();
        let task =
            "[[task]]\nid = 't'\ndir = 'source'\ngoal = 'g'\nrun = 'touch made; pinfold verify && touch asked'\n";
        lab.write("../tasks.toml", &format!("{task}check = [{{ name = 'c', run = 'test -e made -a ! -e /usr/bin' }}]"));
        lab.pinfold(&["batch", "../tasks.toml", "--image", "small"]).ok();
        assert_eq!(lab.session("t").changed(), "A asked, A made");
    });
}

#[test]
fn a_hostile_layer_is_refused() {
    let lab = own_lab();
    lab.write("../outside/victim", "whole");
    let outside = lab.path("outside").display().to_string();
    let (good, climb) = (tar(&[("file", Regular, b"good")]), "../../../../outside");
    let hostile: [&[Member]; 7] = [
        &[("../../../../outside/new", Regular, b"x")],
        &[("link", Symlink, outside.as_bytes()), ("link/new", Regular, b"x")],
        &[("link", Symlink, climb.as_bytes()), ("link/deeper/new", Directory, b"")],
        &[("link", Symlink, outside.as_bytes()), ("link/.wh.victim", Regular, b"")],
        &[("link", Symlink, outside.as_bytes()), ("twin", Link, b"link/victim")],
        &[("twin", Link, b"../../../../outside/victim")],
        &[(".wh...", Regular, b"")],
    ];
    for members in hostile {
        let layers = [good.clone(), tar(members)];
        import(&lab, &oci(&layers, &layers), "bad").fails(125, "leads out of the image");
        import(&lab, &layers[1], "bad").fails(125, "leads out of the image");
    }
    import(&lab, &oci(&[tar(&[("file", Regular, b"evil")])], std::slice::from_ref(&good)), "bad")
        .fails(125, "wrong digest");
    import(&lab, b"no archive", "bad").fails(125, "not a whole tar archive");
    assert_eq!(
        lab.host("cd ..; ls outside state/images; cat outside/victim"),
        "outside:\nvictim\n\nstate/images:\nlock\nwhole"
    );

    // A file takes a link's place, and is not written through it.
    let victim = format!("{outside}/victim");
    import(&lab, &tar(&[("link", Symlink, victim.as_bytes()), ("link", Regular, b"x")]), "fine").ok();
    assert_eq!(lab.host("cat ../outside/victim"), "whole");
}

#[test]
fn input_that_has_no_end_is_refused_before_it_fills_the_disk() {
    let lab = own_lab();
    std::fs::write(lab.path("small.tar"), tar(&[("f", Regular, b"x")])).unwrap();
    std::fs::write(lab.path("huge.tar"), tar_header("f", Regular, 65 << 30).as_bytes()).unwrap();
    // The limit on a file's size keeps a regression from filling the disk.
    let import =
        |input: &str| lab.try_host(&format!("ulimit -f 65536; {input} | $PINFOLD image import /dev/stdin --name x"));
    lab.try_host("ulimit -f 65536; $PINFOLD image import /dev/zero --name x").fails(125, "not a whole tar archive");
    import("yes").fails(125, "not a whole tar archive");
    import("gzip </dev/zero").fails(125, "not a whole tar archive");
    import("cat ../small.tar /dev/zero").fails(125, "after the archive's end");
    import("cat ../huge.tar /dev/zero").fails(125, "larger than 64");
    assert_eq!(
        import("gzip <../small.tar").ok(),
        lab.pinfold(&["image", "import", "../small.tar", "--name", "x"]).ok()
    );
}
