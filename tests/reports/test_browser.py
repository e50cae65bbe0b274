import pytest

from tests.helpers import DATA


@pytest.mark.parametrize(
    ("kind", "column"), [("result", "forward ms"), ("comparison", "ms"), ("sweep", "iteration ms")]
)
def test_a_report_opens_offline_and_sorts(browser, cli, tmp_path, kind, column):
    assert cli("report -output page.html", DATA / f"{kind}-v1.json").status == 0
    page, problems, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requests.append(request.url))
    address = (tmp_path / "page.html").as_uri()
    page.goto(address)
    table = page.locator("table").first
    place = table.locator("th").all_inner_texts().index(column) + 1

    def values():
        cells = table.locator(f"tbody td:nth-child({place})").all_inner_texts()
        return [float(text.replace("–", "-1")) for text in cells]

    def after_a_click():
        table.locator(f"th:nth-child({place})").click()
        return values()

    original = values()
    assert after_a_click() == sorted(original, reverse=True)
    assert after_a_click() == sorted(original) != sorted(original, reverse=True)
    assert after_a_click() == original
    assert page.locator("figure svg:visible").count() >= 2
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert problems == [] and requests == [address]
