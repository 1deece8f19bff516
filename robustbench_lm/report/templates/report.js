"use strict";

function sortKey(cell) {
  if ("name" in cell.dataset) return cell.dataset.name;
  return "value" in cell.dataset ? Number(cell.dataset.value.replace("inf", "Infinity")) : null;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  const before = heading.getAttribute("aria-sort");
  // Names start from A, and values from the highest.
  const ascending = before ? before === "descending" : column === 0;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [sortKey(first.cells[column]), sortKey(second.cells[column])];
    // A missing value goes last in either direction.
    if (a === null || b === null) return (a === null) - (b === null);
    const order = column === 0 ? a.localeCompare(b, "en", { numeric: true }) : (a > b) - (a < b);
    return ascending ? order : -order;
  });
  body.append(...rows);
}

for (const heading of document.querySelectorAll("table.figures thead th")) {
  heading.addEventListener("click", () => sortBy(heading));
}

// Paper cannot be unfolded.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open])")];
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
});

// On a phone, only the answer starts open.
if (matchMedia("screen and (max-width: 48rem)").matches) {
  for (const section of document.querySelectorAll("details.section")) section.open = false;
}
