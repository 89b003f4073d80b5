"""Opens a page in headless Chromium, and prints the value of each expression as a line of JSON.

Usage: browser.py URL [EXPRESSION | key:KEY | shot:FILE]...
"""

import base64
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from typing import Any


class Browser:
    def __init__(self, profile: str) -> None:
        (their_input, self.requests), (self.replies, their_output) = os.pipe(), os.pipe()
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (their_input, their_output)]
        command = f'exec chromium "$@" 3<&{ends[0]} 4>&{ends[1]}'
        flags = ["--headless", "--no-sandbox", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        self.process = subprocess.Popen(["bash", "-c", command, "-", *flags], pass_fds=ends, stderr=subprocess.DEVNULL)
        for end in (*ends, their_input, their_output):
            os.close(end)
        self.unread, self.last, self.session = b"", 0, ""
        self.events: list[dict[str, Any]] = []

    def receive(self) -> dict[str, Any]:
        while b"\0" not in self.unread:
            self.unread += os.read(self.replies, 1 << 20) or sys.exit("Chromium has gone")
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def ask(self, method: str, **params: Any) -> Any:
        self.last += 1
        request = {"id": self.last, "method": method, "params": params, "sessionId": self.session}
        os.write(self.requests, json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.last:
            pass
        return reply["result"]

    def open(self, url: str) -> None:
        target = self.ask("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.ask("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.ask(f"{domain}.enable")
        self.ask("Emulation.setDeviceMetricsOverride", width=1280, height=800, deviceScaleFactor=1, mobile=False)
        self.ask("Page.navigate", url=url)
        while self.evaluate("location.protocol + document.readyState") != "file:complete":
            pass

    def evaluate(self, expression: str) -> Any:
        settled = f"new Promise(requestAnimationFrame).then(() => ({expression}))"
        return self.ask("Runtime.evaluate", expression=settled, awaitPromise=True, returnByValue=True)["result"].get(
            "value"
        )


def main(url: str, *steps: str) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        browser = Browser(profile)
        try:
            browser.open(url)
            for step in steps:
                kind, _, rest = step.partition(":")
                if kind == "key":
                    browser.ask("Input.dispatchKeyEvent", type="keyDown", key=rest, text=rest if len(rest) == 1 else "")
                elif kind == "shot":
                    with open(rest, "wb") as picture:
                        picture.write(base64.b64decode(browser.ask("Page.captureScreenshot")["data"]))
                else:
                    print(json.dumps(browser.evaluate(step)))
        finally:
            browser.process.terminate()
            browser.process.wait()
    for event in browser.events:
        is_request = (
            event.get("method") == "Network.requestWillBeSent"
            and event["params"]["request"]["url"] != url.split("#")[0]
        )
        if is_request or event.get("method") in (
            "Runtime.exceptionThrown",
            "Log.entryAdded",
            "Page.javascriptDialogOpening",
        ):
            sys.exit(f"the page did something that it should not: {event}")


if __name__ == "__main__":
    main(*sys.argv[1:])
