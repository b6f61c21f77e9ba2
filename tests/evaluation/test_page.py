"""report.html in Chromium, opened as a local file."""

import shutil

import pytest

from tests.commands import on_pair, pair, read, succeed

pytestmark = pytest.mark.slow

HOSTILE = "<script>document.title='run'</script> <img src=x onerror=\"document.title='run'\"> {{ 7 * 7 }} &amp; </dl>"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*_QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


def opened(browser, folder):
    page, trouble = browser.new_page(offline=True, bypass_csp=True), []  # escaping must hold without the policy
    address = (folder / "report.html").as_uri()
    page.on("request", lambda request: request.url == address or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.goto(address)
    assert not trouble
    return page


def test_the_page_shows_the_reports_figures_and_each_round(browser, capsys, tmp_path):
    succeed(capsys, *on_pair(tmp_path))
    page, report = opened(browser, tmp_path), read(tmp_path / "report.json")
    strict = report["systems"]["specdec"]
    assert f"{strict['tokens_per_round']:.2f}" in page.locator("#results tr", has_text="strict").first.inner_text()
    assert page.locator("#differences tbody tr").count() == 2 * 4  # each baseline against the four others

    positions = report["drafting"]["specdec"]["acceptance_by_position"]
    bars = page.locator("#acceptance table").first.locator(".bar").all()
    widths = [bar.bounding_box()["width"] for bar in bars]
    shares = [at["kept"] / at["drafted"] for at in positions]
    assert [width / widths[0] for width in widths] == pytest.approx([share / shares[0] for share in shares], abs=0.01)
    assert all(page.locator(f"#{section} .bar").count() >= 4 for section in ("spread", "lengths", "time"))

    rounds = page.locator("#traces .columns > div:first-child li")
    assert rounds.count() == strict["rounds"] and rounds.locator(".accepted").count() == strict["accepted"]
    assert rounds.locator(".dropped").count() == strict["drafted"] - strict["accepted"]
    assert rounds.locator(".relaxed").count() == 0 < page.locator(".rounds .relaxed").count()

    last = page.locator("details").last
    assert not last.locator("li").first.is_visible()
    last.locator("summary").click()
    assert last.locator("li").first.is_visible()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_users_text_stays_text(browser, capsys, tmp_path):
    for side in ("src", "tgt"):
        (tmp_path / f"test.{side}").write_text(f"{HOSTILE}\n")
    verifier = shutil.copytree(pair() / "verifier", tmp_path / "<i>model")
    arguments = [f"data.root={tmp_path}", f"verifier.path={verifier}", "name=<b>x</b>", "decoding.truncate=true"]
    succeed(capsys, *on_pair(tmp_path), *arguments)
    page = opened(browser, tmp_path)
    assert page.title() == "<b>x</b> · specdec" and page.locator("script, img, b, i").count() == 0
    assert page.locator("summary bdi").inner_text() == page.locator("dd").first.inner_text() == HOSTILE
