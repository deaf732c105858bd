"""A real Chromium without a window."""

import contextlib

from selenium import webdriver

from harness.programs import require_program


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    # Its sandbox refuses to run as root, as in a container. It finds no host but the server's.
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "disable-gpu", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver"))) as browser:
        yield browser


def emulate(browser, width, height, scheme="light", scale=1):
    size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
