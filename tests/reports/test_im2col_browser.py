"""The im2col picture in a real browser. Places are read off the screen, not from its data."""

import itertools

import pytest

from layertime.reports.kinds import plot_named, render
from tests.reports.sketches import HOSTILE, sketch

DESKTOP, PHONE = 1280, 360
# 3×3 windows, stride 2, on a 9×13 map padded to 11×15: 5×7 outputs, and so 35 columns.
STRIDED = sketch(2, (9, 13), 6, kernel=3, stride=2, pad=1)
SHAPES = {
    "strided": sketch(3, (227, 227), 96, kernel=11, stride=4),
    "grouped": sketch(96, (27, 27), 256, kernel=5, pad=2, groups=2),
    "1×1": sketch(2048, (7, 7), 512, kernel=1),
    "depthwise": sketch(32, (112, 112), 32, kernel=3, pad=1, groups=32),
    "dilated": sketch(512, (41, 41), 1024, kernel=3, pad=12, dilation=12),
    "huge": sketch(64, (1080, 1920), 64, kernel=3, pad=1),
    "tall": sketch(1, (3000, 1), 1, kernel=1, stride=9),
    "one window": sketch(512, (7, 7), 4096, kernel=7),
    "1-D": sketch(1, (16000,), 80, kernel=251, dilation=2),
}
# Where each part is on the screen. Playwright's own boxes would include the strokes.
ON_SCREEN = """root => {
  const parts = [...root.querySelectorAll("[data-part]")].filter(each => each.checkVisibility());
  return Object.fromEntries(parts.map(part => {
    const {x, y, width, height} = part.getBBox(), {a, d, e, f} = part.getScreenCTM();
    return [part.dataset.part, [a * x + e, d * y + f, a * width, d * height]];
  }));
}"""
LAYOUT_FAULTS = """(boards, key) => boards.map(board => {
  board.dispatchEvent(new KeyboardEvent("keydown", {key}));
  const svg = [...board.querySelectorAll("svg")].find(each => each.checkVisibility());
  const frame = svg.getBoundingClientRect(), scale = svg.getScreenCTM().a, faults = [];
  const texts = [...svg.querySelectorAll("text")], paths = [...svg.querySelectorAll("path")];
  for (const text of texts) {
    const say = fault => faults.push(`${text.textContent}: ${fault}`);
    const box = text.getBoundingClientRect(), own = text.getBBox();
    if (parseFloat(getComputedStyle(text).fontSize) * scale < 11) say("too small");
    if (box.left < frame.left - 1 || box.right > frame.right + 1) say("outside");
    for (const other of texts) {
      const its = other.getBoundingClientRect();
      const across = Math.min(box.right, its.right) - Math.max(box.left, its.left);
      const down = Math.min(box.bottom, its.bottom) - Math.max(box.top, its.top);
      if (other !== text && across > 0 && down > 2) say(`over ${other.textContent}`);
    }
    for (const path of paths) {
      const its = path.getBBox(), y = own.y + own.height / 2;
      if (y < its.y - 1 || y > its.y + its.height + 1) continue;
      const isFilled = path.getAttribute("fill") !== "none";
      for (let x = own.x + 1; x < own.x + own.width - 1; x++) {
        const point = new DOMPoint(x, y);
        if (isFilled ? path.isPointInFill(point) : path.isPointInStroke(point)) say("over a shape");
      }
    }
  }
  return [...new Set(faults)];
})"""


@pytest.fixture
def show(browser):
    pages, problems = [], []

    def open_page(html, width=DESKTOP, **options):
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.set_content(html)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture(scope="module")
def strided_page():
    return render(STRIDED, "html")


def in_cells(facts_of_each):
    """Only the pictures, each in a box of its own, as in a notebook."""
    cells = [f'<div class="layertime">{plot_named(each).html("0")}</div>' for each in facts_of_each]
    return f'<body style="margin: 0 28px; font-family: system-ui, sans-serif">{"".join(cells)}'


def cell_at(part, whole, rows, columns):
    """The row and the column of `whole` in which the centre of `part` lies."""
    (x, y, width, height), (left, top, whole_width, whole_height) = part, whole
    row = (y + height / 2 - top) / whole_height * rows
    return row // 1, (x + width / 2 - left) / whole_width * columns // 1


def centre_of(page, whole, row, column, rows, columns):
    part = page.locator(f'[data-part="{whole}"]:visible')
    part.evaluate("part => part.scrollIntoView({block: 'center'})")
    left, top, width, height = page.locator(".im2col").evaluate(ON_SCREEN)[whole]
    return left + (column + 0.5) * width / columns, top + (row + 0.5) * height / rows


def assert_lit(page, row, column, index, nth=0):
    """In `STRIDED`, where a window's centre is on pixel (2 × row, 2 × column)."""
    picture = page.locator(".im2col").nth(nth)
    parts = picture.evaluate(ON_SCREEN)
    assert cell_at(parts["window"], parts["input"], 9, 13) == (2 * row, 2 * column)
    assert cell_at(parts["lit-column"], parts["columns"], 1, 35) == (0, index)
    assert cell_at(parts["lit-product"], parts["product"], 1, 35) == (0, index)
    assert cell_at(parts["lit-pixel"], parts["output"], 5, 7) == (row, column)
    assert picture.locator("[aria-live]").inner_text() == (
        f"This window → column {index} of 35 → output ({row}, {column}) of 6 filters"
    )


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_pointer_moves_the_window(show, strided_page, width):
    page = show(strided_page, width)
    page.mouse.move(*centre_of(page, "input", 6, 4, 9, 13))
    assert_lit(page, 3, 2, 23)
    page.mouse.move(*centre_of(page, "columns", 0, 12, 1, 35))
    assert_lit(page, 1, 5, 12)
    page.mouse.move(*centre_of(page, "output", 4, 1, 5, 7))
    assert_lit(page, 4, 1, 29)
    x, y = centre_of(page, "input", 4, 6, 9, 13)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(width - 1, y)  # a drag beyond the map stops at its edge
    assert_lit(page, 2, 6, 20)


def test_a_tap_moves_the_window(show, strided_page):
    page = show(strided_page, PHONE, has_touch=True)
    page.touchscreen.tap(*centre_of(page, "input", 8, 10, 9, 13))
    assert_lit(page, 4, 5, 33)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_keys_move_the_window_and_nothing_else(show, strided_page):
    page = show(strided_page)
    board = page.get_by_role("application")
    page.keyboard.press("Tab")
    assert (
        board.evaluate("e => e === document.activeElement && getComputedStyle(e).outlineStyle")
        == "solid"
    )
    page.evaluate("""() => {
      window.heard = [];
      document.addEventListener("keydown", event => heard.push(event.key));
    }""")
    scrolled = page.evaluate("scrollY")
    for key, lit in [
        ("Home", (0, 0, 0)),
        ("ArrowUp", (0, 0, 0)),
        ("ArrowRight", (0, 1, 1)),
        ("ArrowDown", (1, 1, 8)),
        ("End", (4, 6, 34)),
        ("ArrowRight", (4, 6, 34)),
        ("ArrowLeft", (4, 5, 33)),
        ("ArrowUp", (3, 5, 26)),
        ("Shift+ArrowLeft", (3, 0, 21)),
    ]:
        page.keyboard.press(key)
        assert_lit(page, *lit)
        assert page.evaluate("scrollY") == scrolled
    assert page.evaluate("heard") == ["Shift"]


def test_pictures_on_one_page_move_apart(show):
    page = show(in_cells([STRIDED, STRIDED]))
    first, second = page.get_by_role("application").all()  # both scripts have seen the first
    first.press("ArrowDown")
    second.press("ArrowLeft")
    assert_lit(page, 2, 3, 17)
    assert_lit(page, 1, 2, 9, nth=1)
    assert page.locator("[id]").count() == 0


def test_without_scripts_it_shows_one_window(show, strided_page):
    page = show(strided_page, java_script_enabled=False)
    assert_lit(page, 1, 3, 10)
    assert "arrow keys" not in page.locator(".im2col").inner_text()


def test_text_is_legible_and_clear_of_everything(show):
    page = show(in_cells(SHAPES.values()))
    for width, key in itertools.product((PHONE, 850), ("Home", "End")):
        page.set_viewport_size({"width": width, "height": 900})
        faults = page.get_by_role("application").evaluate_all(LAYOUT_FAULTS, key)
        assert dict(zip(SHAPES, faults, strict=True)) == {name: [] for name in SHAPES}, (width, key)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_names_stay_text_and_the_window_still_moves(show):
    facts = sketch(2, (9, 13), 6, kernel=3, stride=2, pad=1)
    facts.layer.name = facts.layer.engine = "</script><b>x"
    facts.layer.forward.stage_samples_ms = {name: [1.0] for name in HOSTILE}
    page = show(in_cells([facts]))
    assert {"</script>", "<b>x</b>"} <= set(page.locator(".im2col text").all_text_contents())
    page.get_by_role("application").press("End")
    assert_lit(page, 4, 6, 34)
