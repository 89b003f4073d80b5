//! The page that `report` writes, in a real browser.

use serde_json::{Value, json};

use crate::lab::{Lab, Ran, own_lab};

const DETAIL: &str = "document.querySelector('.detail').innerText";
const ROWS: &str = "[...document.querySelectorAll('.row .number')].map((row) => row.textContent).join()";

fn browse(lab: &Lab, steps: &[&str]) -> Vec<Value> {
    let mut command = lab.command("python3");
    command.args(["-c", include_str!("programs/browser.py"), &format!("file://{}", lab.path("page.html").display())]);
    Ran::of(command.args(steps).spawn().unwrap()).ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_has(shown: &Value, wanted: &[&str]) {
    wanted.iter().for_each(|text| assert!(shown.as_str().unwrap().contains(text), "{text} is not in {shown}"));
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_each_step_and_keeps_recorded_text_as_text() {
    const MARKUP: &str = "</script><!--<img src=x onerror=alert(1)>";
    let lab = own_lab();
    lab.write("notes.txt", "one\n");
    let session = lab.start("");
    session.sh("sed -i s/one/two/ notes.txt; echo needle").ok();
    session.exec(&["sh", "-c", "echo \"$0\" | tee '<b>name'; printf '\\342\\200\\256'", MARKUP]).ok();
    session.sh("git push");
    lab.elsewhere(&["report", &session.export(), "-o", "../page.html"]).ok();
    let background = "getComputedStyle(document.body).backgroundColor";
    let mut steps =
        vec!["document.body.innerText", "key:j", DETAIL, "key:j", DETAIL, "document.querySelectorAll('img, b').length"];
    steps.extend([
        "key:k",
        "key:n",
        DETAIL,
        "key:/",
        "key:N",
        "key:e",
        "key:e",
        ROWS,
        "key:Escape",
        background,
        "key:t",
        background,
    ]);
    steps.push(
        "(search.value = '', filter.value = 'Refused', filter.onchange(), document.querySelector('.tally').innerText)",
    );
    let seen = browse(&lab, &steps);
    assert_has(&seen[0], &["Whole, sealed", "refusal", "calls 3 of 10000", "Not recorded: file reads", "+two"]);
    assert_has(&seen[1], &["sed -i s/one/two/ notes.txt allow", "-one\n+two", "needle", "of CPU"]);
    assert_has(&seen[2], &[MARKUP, "A <b>name", "\\u{202e}"]);
    assert_has(&seen[4], &["Step 3", "git push deny"]);
    assert_eq!([&seen[3], &seen[5], &seen[8]], [&json!(0), &json!("1"), &json!("1 of 3")]);
    assert_ne!(seen[6], seen[7]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_batch_opens_on_an_overview_and_a_broken_record_says_so() {
    let lab = own_lab();
    let task = |id, check| {
        format!(
            "[[task]]\nid = '{id}'\ndir = 'source'\ngoal = 'Goal {id}'\nrun = 'touch {id}'\ncheck = [{{ name = 'unit', run = '{check}' }}]\n"
        )
    };
    lab.write("../tasks.toml", &(task("good", "true") + &task("bad", "echo evidence; false")));
    assert_eq!(lab.pinfold(&["batch", "../tasks.toml"]).code, 1);
    lab.pinfold(&["report", "../tasks.toml", "-o", "../page.html"]).ok();
    let open = "document.querySelectorAll('.overview a')[1].click()";
    let seen = browse(
        &lab,
        &[
            "main.innerText",
            open,
            "0",
            "document.querySelector('.checks').textContent",
            "key:o",
            "0",
            "title.innerText",
        ],
    );
    assert_has(&seen[0], &["good\tpassed\tGoal good", "bad\tfailed"]);
    assert_has(&seen[3], &["failed unit", "evidence"]);
    assert_eq!(seen[5], "2 sessions");

    lab.host("sed -i '4s/\"time\":\"2/\"time\":\"3/' ../state/sessions/good/trace.jsonl");
    lab.pinfold(&["report", "good", "-o", "../page.html"]).fails(1, "fails its audit");
    assert_has(&browse(&lab, &["document.querySelector('#verdict').innerText"])[0], &["Record 3: it was changed"]);
}
