"""Drives a real Chromium over its DevTools pipe, with no driver to install.

Controls are found as a screen reader finds them, by role and name, and worked with real input events.
"""

import base64
import fcntl
import itertools
import json
import os
import select
import shutil
import subprocess
import time
from contextlib import contextmanager

from tests.support.waiting import PATIENCE_S

BOX = "box.test"
"""A name for loopback that browsers do not trust, so pages get only what plain HTTP gets at home."""
PHONE, LAPTOP = (360, 740), (1280, 800)

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--blink-settings=primaryPointerType=4,primaryHoverType=2",  # a mouse
    f"--host-resolver-rules=MAP {BOX} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36, "a": 65, "v": 86}
_MODIFIERS = {"Control": 2, "Shift": 8}


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class BrowserError(Exception):
    pass


class Browser:
    def __init__(self, folder):
        (commands_in, self._commands), (self._answers, answers_out) = os.pipe(), os.pipe()
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (commands_in, answers_out)]
        as_root = ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium reads descriptor 3 and writes 4.
        redirect = ["bash", "-c", f'exec "$@" 3<&{ends[0]} 4>&{ends[1]}', "-"]
        self._log = folder / "chromium.log"
        with self._log.open("wb") as log:
            command = [*redirect, find_chromium(), *_FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}"]
            self._process = subprocess.Popen(command, pass_fds=ends, stdout=log, stderr=log)
        for end in (*ends, commands_in, answers_out):
            os.close(end)
        self._numbers, self._unread = itertools.count(1), b""
        self.events = []

    def call(self, method, session=None, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params}
        with open(self._commands, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(message | ({"sessionId": session} if session else {})).encode() + b"\0")
        while (answer := self._read()).get("id") != number:
            self.events.append(answer)
        if "error" in answer:
            raise BrowserError(f"{method}: {answer['error']['message']}")
        return answer["result"]

    @contextmanager
    def profile(self, downloads):
        """Somebody's browser, with storage of its own. Gives a function that opens a tab in it."""
        context = self.call("Target.createBrowserContext")
        self.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads), **context)
        try:
            yield lambda *arguments, **options: Tab(self, context, *arguments, **options)
        finally:
            self.call("Target.disposeBrowserContext", **context)

    def close(self):
        os.close(self._commands)  # which ends it
        try:
            self._process.wait(PATIENCE_S)
        finally:
            self._process.kill()
            os.close(self._answers)

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._answers], [], [], PATIENCE_S)[0], "Chromium does not answer"
            data = os.read(self._answers, 1 << 20)
            assert data, f"Chromium has ended:\n{self._log.read_text()}"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


class Tab:
    def __init__(self, browser, context, url, size=LAPTOP, *, dark=False, scale=1, first=""):
        """`first` is a script that runs before the page's own."""
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank", newWindow=True, **context)
        self._session = browser.call("Target.attachToTarget", flatten=True, **self._target)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.call("Page.addScriptToEvaluateOnNewDocument", source=first)
        self.resize(size, scale)
        self.set_dark(dark)
        self._loading("Page.navigate", url=url)

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def events(self, method):
        wanted = (method, self._session)
        return [e["params"] for e in self._browser.events if (e.get("method"), e.get("sessionId")) == wanted]

    def faults(self):
        """Uncaught exceptions, and whatever the content security policy had to stop."""
        thrown = [event["exceptionDetails"] for event in self.events("Runtime.exceptionThrown")]
        logged = [event["entry"] for event in self.events("Log.entryAdded")]
        return thrown + [entry for entry in logged if entry["source"] == "security"]

    def resize(self, size, scale=1):
        is_phone = size[0] < size[1]
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": scale, "mobile": is_phone}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.call("Emulation.setTouchEmulationEnabled", enabled=is_phone)

    def set_dark(self, dark):
        wishes = {"prefers-color-scheme": "dark" if dark else "light", "prefers-reduced-motion": "reduce"}
        self.call("Emulation.setEmulatedMedia", features=[{"name": n, "value": v} for n, v in wishes.items()])

    def set_offline(self, offline):
        speeds = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self.call("Network.emulateNetworkConditions", offline=offline, **speeds)

    def reload(self):
        self._loading("Page.reload")

    def close(self):
        self._browser.call("Target.closeTarget", **self._target)

    def run(self, script):
        answer = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        if "exceptionDetails" in answer:
            raise BrowserError(answer["result"].get("description"))
        return answer["result"].get("value")

    def wait_for(self, condition):
        """A function, or a script. Gives its first true value."""
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition() if callable(condition) else self.run(condition)):
            assert time.monotonic() < deadline, f"still waiting for {condition}:\n{self.text()[-2000:]}"
            time.sleep(0.03)
        return value

    def text(self, selector="body"):
        return self.run(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def texts(self, selector):
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def wait_for_text(self, text, selector="main"):
        self.wait_for(lambda: text in self.text(selector))

    def outline(self):
        """The accessibility tree, as (role, name, node)."""
        nodes = (node for node in self.call("Accessibility.getFullAXTree")["nodes"] if not node["ignored"])
        return [(node["role"]["value"], node.get("name", {}).get("value", ""), node) for node in nodes]

    def find(self, name, role="button"):
        return [node for *found, node in self.outline() if found == [role, name]]

    def focused(self):
        """The role and the name of what has the keyboard."""
        has_focus = {"name": "focused", "value": {"type": "booleanOrUndefined", "value": True}}
        return [(role, name) for role, name, node in self.outline() if has_focus in node["properties"]][-1]

    def click(self, name, role="button", index=0):
        node = {"backendNodeId": self.wait_for(lambda: self.find(name, role))[index]["backendDOMNodeId"]}
        self.call("DOM.scrollIntoViewIfNeeded", **node)
        quad = self.call("DOM.getContentQuads", **node)["quads"][0]
        place = {"x": sum(quad[::2]) / 4, "y": sum(quad[1::2]) / 4, "button": "left", "clickCount": 1}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, **place)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, *chords):
        for chord in chords:
            *held, key = chord.split("+")
            modifiers = sum(_MODIFIERS[name] for name in held)
            event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key], "modifiers": modifiers}
            self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def choose_file(self, button, path):
        self.call("Page.setInterceptFileChooserDialog", enabled=True)
        before = len(self.events("Page.fileChooserOpened"))
        self.click(button)
        chooser = self._next_event("Page.fileChooserOpened", before)
        self.call("DOM.setFileInputFiles", files=[str(path)], backendNodeId=chooser["backendNodeId"])

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def _loading(self, method, **params):
        before = len(self.events("Page.loadEventFired"))
        self.call(method, **params)
        self._next_event("Page.loadEventFired", before)

    def _next_event(self, method, before):
        # Events are read only while some answer is awaited.
        return self.wait_for(
            lambda: self._browser.call("Browser.getVersion") and self.events(method)[before:]
        )[0]
