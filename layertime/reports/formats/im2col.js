// A notebook runs this once for each picture on its page, so it declares nothing global.
// A point is [x, y, x per row, x per column, y per row], as in picture/scene.py.
(() => {
  const ARROWS = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]};
  const SHIFTED_STEP = 10;

  const nearestIndex = (value, count) => Math.min(Math.max(Math.round(value), 0), count - 1);

  function bringToLife(picture) {
    const rows = Number(picture.dataset.rows), columns = Number(picture.dataset.columns);
    let row = Number(picture.dataset.row), column = Number(picture.dataset.column);
    const readout = picture.querySelector("[aria-live]");
    const board = picture.querySelector(".im2col-board");
    const tracks = [...picture.querySelectorAll("[data-track]")]
      .map(path => [path, JSON.parse(path.dataset.track)]);

    function place([x, y, xPerRow, xPerColumn, yPerRow]) {
      return `${x + row * xPerRow + column * xPerColumn},${y + row * yPerRow}`;
    }

    function moveTo(wantedRow, wantedColumn) {
      const newRow = nearestIndex(wantedRow, rows), newColumn = nearestIndex(wantedColumn, columns);
      if (newRow === row && newColumn === column) return;
      row = picture.dataset.row = newRow;
      column = picture.dataset.column = newColumn;
      for (const [path, outlines] of tracks) {
        path.setAttribute("d", outlines.map(points => `M${points.map(place).join(" ")}`).join(""));
      }
      const fields = {row, column, index: row * columns + column};
      readout.textContent = picture.dataset.readout
        .replace(/\{(\w+)\}/g, (_, name) => fields[name].toLocaleString("en"));
    }

    function follow(event) {
      const target = event.currentTarget, svg = target.parentNode.querySelector("svg");
      const frame = svg.getBoundingClientRect(), scale = svg.viewBox.baseVal.width / frame.width;
      const [x, y, , xPerColumn, yPerRow] = JSON.parse(target.dataset.mark);
      const across = ((event.clientX - frame.left) * scale - x) / xPerColumn;
      if (target.dataset.kind === "matrix") {
        const index = nearestIndex(across, rows * columns);
        moveTo(Math.floor(index / columns), index % columns);
      } else {
        moveTo(((event.clientY - frame.top) * scale - y) / yPerRow, across);
      }
    }

    function onKey(event) {
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      if (event.key in ARROWS) {
        const [down, across] = ARROWS[event.key], step = event.shiftKey ? SHIFTED_STEP : 1;
        moveTo(row + down * step, column + across * step);
      } else if (event.key === "Home") {
        moveTo(0, 0);
      } else if (event.key === "End") {
        moveTo(rows - 1, columns - 1);
      } else {
        return;
      }
      event.preventDefault();
      event.stopPropagation();
    }

    for (const target of picture.querySelectorAll(".im2col-target")) {
      target.addEventListener("pointermove", follow);
      target.addEventListener("pointerdown", event => {
        target.setPointerCapture(event.pointerId);  // a drag may leave the map
        follow(event);
      });
    }
    board.addEventListener("keydown", onKey);
    picture.classList.add("im2col-live");
  }

  for (const picture of document.querySelectorAll(".layertime .im2col")) {
    if (picture.isLive) continue;
    picture.isLive = true;
    bringToLife(picture);
  }
})();
