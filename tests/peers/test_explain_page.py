"""The kernel report in headless Chromium: its tabs open, and a click links source and code."""

import html
import json
import os
import re
import subprocess

import numpy as np

from tests.kernel_files import load_module
from tests.tools.test_explain import STRIDED

ALARM = "<script>let alerts = 0; alert = () => alerts++; onerror = () => alerts++</script>"
USER = """<script>
  [...document.querySelectorAll("aside div")].find(x => x.textContent.includes("bl.load")).click();
  [...document.querySelectorAll("nav button")].find(x => x.textContent === "ptx").click();
  const open = [...document.querySelectorAll("section")].filter(x => x.offsetHeight);
  const chosen = [...open[0].querySelectorAll(".chosen")].map(x => x.textContent).join("");
  document.title = JSON.stringify({alerts, open: open.length, chosen});
</script>"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)


def test_a_click_on_a_source_line_marks_its_ptx(tmp_path):
    x, out = np.ones(512 * 8, np.float32), np.zeros(512, np.float32)
    page = load_module(tmp_path, STRIDED).k.explain(x, out, 8, target="sm_80")
    assert re.search(r"Registers</dt><dd>\d+ in each thread", page)
    path = tmp_path / "page.html"
    path.write_text(page.replace("<body>", "<body>" + ALARM).replace("</body>", USER + "</body>"))
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert (seen["alerts"], seen["open"]) == (0, 1)
    assert "ld.global" in seen["chosen"]
    assert "st.global" not in seen["chosen"]
