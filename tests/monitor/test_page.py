"""The page, in Chromium."""

import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from scaler import Client
from scaler.protocol.status import ButlerCallStatus
from scaler.protocol.values import Failure, FailureKind, Value
from tests.monitor.browser import launch_chromium
from tests.monitor.support import FakeCluster, serve_dashboard
from tests.support import get_free_port

pytestmark = pytest.mark.servers

TIMEOUT_MILLISECONDS = 60_000
MARKUP = "<img/src=x/onerror=alert(1)>"
# The fraction of saturated pixels in the timeline's right half. Spans are saturated, and the background is not.
SATURATED_FRACTION_SCRIPT = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(canvas.width / 2, 0, canvas.width / 2, canvas.height);
    let saturatedCount = 0;
    for (let index = 0; index < data.length; index += 4) {
        saturatedCount += Math.abs(data[index] - data[index + 2]) > 60;
    }
    return saturatedCount / (data.length / 4);
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Yield a page, and check that it had no script errors, policy violations or external requests."""
    with closing(browser.new_page(viewport={"width": 1300, "height": 900})) as page:
        errors, urls = [], []
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert [
        error for error in errors if not error.startswith("Failed to load resource")
    ] == []  # while the scheduler is down
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []


def look_up_rate(currency):
    return {"USD": 1}[currency]


@pytest.mark.filterwarnings("ignore:tasks cannot start")
def test_a_real_cluster_is_shown_live(page):
    with Client(dashboard=True) as client:
        page.goto(client.dashboard_link)
        expect(page.locator("#functions")).to_have_text("No task has been submitted.")
        client.map(look_up_rate, ["USD"] * 1200)
        client.submit(look_up_rate, "CHF")
        client.options(tags=["fpga"]).submit(time.sleep, 0)
        expect(page.locator("#functions")).to_contain_text("1,200 / 1,201")
        expect(page.locator("#queues")).to_contain_text("no worker has the tag 'fpga'")
        expect(page.locator("#timeline-legend")).to_contain_text("look_up_rate")
        expect(page.locator("#events")).to_contain_text("running")

        page.click("#failures summary")
        client.submit(look_up_rate, "JPY")
        expect(page.locator("#failures pre")).to_contain_text("""{"USD": 1}[currency]\nKeyError: 'JPY'""")
        expect(page.locator("#failures pre")).to_be_visible()  # an update does not close it
    expect(page.locator("#connection")).to_have_text("offline")


def test_user_text_is_not_parsed_as_html(page):
    cluster = FakeCluster(butler_urls=[MARKUP])
    cluster.add_worker(id=MARKUP, tags=[MARKUP])
    cluster.advance_time(60)
    failure = Value(failure=Failure(FailureKind.EXCEPTION, MARKUP, MARKUP))
    cluster.finish(cluster.submit(name=MARKUP), failure, seconds=60)
    cluster.submit(tags=[f"other{MARKUP}"])
    cluster.core.autoscaler.recent_calls.append(ButlerCallStatus(0, 1, MARKUP, "/request", MARKUP, False, MARKUP))
    with serve_dashboard(cluster) as url:
        page.goto(url)
        for panel in "functions", "queues", "timeline-legend", "groups", "events", "failures", "calls", "butlers":
            expect(page.locator(f"#{panel}")).to_contain_text(MARKUP)
        page.hover("#timeline", position={"x": 600, "y": 9})
        expect(page.locator("#tooltip")).to_contain_text(f"{MARKUP}\n1 task in 60 s, 1 failed")
        assert page.locator("img").count() == 1  # the logo


def test_a_thousand_workers_fit_one_screen_in_light_and_dark(page, fake_cluster):
    for index in range(250):
        fake_cluster.add_group(4, id=f"node-{index}", tags=["gpu"] if index < 2 else [])
    fake_cluster.submit_many(1000)
    fake_cluster.advance_time(40)
    fake_cluster.finish_all(seconds=40)
    with serve_dashboard(fake_cluster) as url:
        page.goto(url)
        expect(page.locator("#timeline-legend")).to_contain_text("1,000 workers")
        expect(page.locator("#groups")).to_contain_text("and 50 more")
        assert page.locator("#timeline").bounding_box()["height"] < 600
        for scheme, background in ("dark", "rgb(14, 17, 23)"), ("light", "rgb(244, 245, 248)"):
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("body")).to_have_css("background-color", background)
            assert page.locator("#timeline").evaluate(SATURATED_FRACTION_SCRIPT) > 0.9

        page.fill("#filter", "GPU")
        expect(page.locator("#timeline-legend")).to_contain_text("8 workers")
        expect(page.locator("#groups tbody tr")).to_have_count(2)


def test_page_requires_the_credential_and_resets_after_a_restart(page):
    port, first, second = str(get_free_port()), FakeCluster(), FakeCluster()
    for cluster, name, seconds in (first, "before", 10), (second, "after", 1):
        cluster.add_worker()
        cluster.advance_time(seconds)
        cluster.finish(cluster.submit(name=name))
    with serve_dashboard(first, port) as url:
        page.goto(url.partition("#")[0])
        expect(page.locator("#notice")).to_contain_text("needs the complete URL")
        expect(page.locator("main")).to_be_hidden()
        page.goto(url)
        expect(page.locator("#timeline-legend")).to_contain_text("before")
    with serve_dashboard(second, port):
        expect(page.locator("#timeline-legend")).to_contain_text("after")
        expect(page.locator("#timeline-legend")).not_to_contain_text("before")
