// A notebook runs this once for each report on its page, so it declares nothing global.
(() => {
  const UNITS = {k: 1e3, M: 1e6, G: 1e9, T: 1e12, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40};

  function amount(text) {
    const value = parseFloat(text.replaceAll(",", "")) * (UNITS[text.split(" ")[1]] || 1);
    return Number.isNaN(value) ? -Number.MAX_VALUE : value;
  }

  for (const table of document.querySelectorAll(".layertime .scroll table")) {
    if (table.isSortable) continue;
    table.isSortable = true;
    const body = table.tBodies[0], original = [...body.rows], headers = [...table.tHead.rows[0].cells];
    headers.forEach((header, column) => header.addEventListener("click", () => {
      const words = header.classList.contains("left");
      const cycle = words ? [null, "ascending", "descending"] : [null, "descending", "ascending"];
      const order = cycle[(cycle.indexOf(header.getAttribute("aria-sort")) + 1) % 3];
      headers.forEach(other => other.removeAttribute("aria-sort"));
      const rows = [...original], text = row => row.cells[column].textContent;
      if (order) {
        header.setAttribute("aria-sort", order);
        const sign = order === "ascending" ? 1 : -1;
        rows.sort((a, b) => sign * (words ? text(a).localeCompare(text(b), "en", {numeric: true})
                                          : amount(text(a)) - amount(text(b))));
      }
      rows.forEach(row => body.append(row));
    }));
  }
})();
