"""The page in Firefox. Playwright drives only its own build of it, so this speaks WebDriver BiDi."""

import json
import re
import subprocess
from itertools import count

import pytest
from websockets.sync.client import connect

from analyze.render.charts import CHARTS
from analyze.render.html import page
from tests.render.conftest import program
from tests.render.made import filled_tables, report_of

PATIENCE_S = 120
UNTIL_BUILT = """new Promise(function look(done) {
  if (document.getElementById("status")) setTimeout(() => look(done), 20);
  else done(true);
})"""


class Firefox:
    def __init__(self, socket):
        self._socket, self._ids, self.complaints = socket, count(1), []
        self._ask("session.new", capabilities={})
        self._ask("session.subscribe", events=["log.entryAdded"])
        self._tab = self._ask("browsingContext.create", type="tab")["context"]

    def _ask(self, method, **params):
        own = next(self._ids)
        self._socket.send(json.dumps({"id": own, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE_S))).get("id") != own:
            if message["params"]["source"].get("context") == self._tab:
                self.complaints.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, path):
        self._ask("browsingContext.navigate", context=self._tab, url=path.as_uri(), wait="complete")
        self.evaluate(UNTIL_BUILT)

    def evaluate(self, expression):
        answer = self._ask("script.evaluate", expression=expression, target={"context": self._tab}, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def count(self, selector):
        return self.evaluate(f"document.querySelectorAll({selector!r}).length")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path, profile = program("FIREFOX", "firefox", "firefox-esr"), tmp_path_factory.mktemp("firefox")
    command = [path, "--headless", "--no-remote", "--offline", "--profile", profile, "--remote-debugging-port", "0"]
    with (profile / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=subprocess.PIPE) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(rb"ws://\S+", line)))
            with connect(f"{address.decode()}/session", max_size=None, proxy=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


def test_every_kind_of_page_is_drawn_and_answers(firefox, samples, tmp_path):
    for kind in reversed(CHARTS):  # so that the page of a trace is the one that stays open
        (tmp_path / f"{kind}.html").write_bytes(page(report_of(samples[kind])))
        firefox.open(tmp_path / f"{kind}.html")
        assert firefox.count(".drawing > svg") == len(set(samples[kind].plots) - {"timeline"})
        assert firefox.count(".table") == len(filled_tables(samples[kind]))

    inked = "(c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean))"
    assert firefox.evaluate(f"{inked}(document.querySelector('canvas'))")
    assert firefox.count(".tree tbody tr") > 1 and firefox.count(".flame div") > 1
    assert firefox.evaluate("getComputedStyle(document.querySelector('#plot-classes rect')).fill") != "rgb(28, 35, 48)"
    follow = "new Promise((done) => (onhashchange = done, document.querySelector('.findings a').click()))"
    firefox.evaluate(f"{follow}.then(() => true)")
    assert firefox.count("#table-op_shapes tbody tr") == 3  # the head's forward product, and the two of its backward
    assert firefox.complaints == []
