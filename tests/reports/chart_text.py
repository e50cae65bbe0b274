"""Measures the text of a page's drawings as a browser shows it."""

from itertools import combinations

MEASURE = """() => [...document.querySelectorAll("figure svg")]
  .filter(svg => svg.checkVisibility())
  .map(svg => ({
    box: svg.getBoundingClientRect().toJSON(),
    texts: [...svg.querySelectorAll("text")].filter(text => text.textContent.trim()).map(text => {
      const {a, b} = text.getScreenCTM();
      const px = parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
      return {words: text.textContent, px, box: text.getBoundingClientRect().toJSON()};
    }),
  }))"""


def problems_in(drawings):
    problems = []
    for drawing in drawings:
        frame = drawing["box"]
        for text in drawing["texts"]:
            box = text["box"]
            if text["px"] < 10:
                problems.append(f"{text['words']} is {text['px']:.1f} px")
            if any(box[side] < frame[side] - 1 for side in ("left", "top")) or any(
                box[side] > frame[side] + 1 for side in ("right", "bottom")
            ):
                problems.append(f"{text['words']} is cut off")
        for one, other in combinations(drawing["texts"], 2):
            a, b = one["box"], other["box"]
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            # A text's box is taller than its letters.
            if across > 0 and down > 0.3 * one["px"]:
                problems.append(f"{one['words']} overlaps {other['words']}")
    return problems
