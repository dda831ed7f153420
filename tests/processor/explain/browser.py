"""Headless Chromium, driven over its debugging pipe."""

import json
import os
import select
import signal
import subprocess
import sys

from tests.support.waiting import wait_until

OPTIONS = ["--headless", "--no-sandbox", "--remote-debugging-pipe", "--disable-background-networking"]
OPTIONS += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1400,900"]
# Chromium wants its commands on descriptor 3, and answers on 4.
WITH_PIPES = "import os, sys; os.dup2(0, 3); os.dup2(1, 4); os.dup2(2, 1); os.execvp(sys.argv[1], sys.argv[1:])"


class Browser:
    def __init__(self, folder):
        command = [sys.executable, "-c", WITH_PIPES, "chromium", *OPTIONS, f"--user-data-dir={folder}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, bufsize=0, process_group=0, **pipes)
        self._unread, self._session, self.events = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        while "id" not in (message := self._receive()):
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 60)[0], "Chromium does not answer"
            more = self._process.stdout.read(1 << 16)
            assert more, "Chromium has gone"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, path, fragment=""):
        self.call("Page.navigate", url="about:blank")
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri() + fragment)
        wait_until(lambda: self.evaluate("location.protocol == 'file:' && document.readyState == 'complete'"), 60)

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(one => one.textContent)")

    def click(self, selector, text=""):
        self.evaluate(
            f"[...document.querySelectorAll({selector!r})].find(e => e.textContent.includes({text!r})).click()"
        )

    def type(self, selector, text):
        self.evaluate(f"document.querySelector({selector!r}).select()")
        self.call("Input.insertText", text=text)

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
