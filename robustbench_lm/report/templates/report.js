"use strict";

// A number, a text, or null for a missing value.
function sortKey(cell) {
  if ("name" in cell.dataset) return cell.dataset.name;
  if (cell.closest(".figures")) return "value" in cell.dataset ? Number(cell.dataset.value.replace("inf", "Infinity")) : null;
  const text = cell.textContent.trim();
  const number = text.replaceAll(",", "").replace("\u2212", "-").match(/^(?:✓ |k = |σ = )?([-+]?[\d.]+(?:e[-+]?\d+)?)(?![\w.])/);
  return number ? Number(number[1]) : text;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  const before = heading.getAttribute("aria-sort");
  // Names start from A, and values from the highest.
  const ascending = before ? before === "descending" : typeof sortKey(body.rows[0].cells[column]) === "string";
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [sortKey(first.cells[column]), sortKey(second.cells[column])];
    // A missing value goes last in either direction.
    if (a === null || b === null) return (a === null) - (b === null);
    const order = typeof a === "number" && typeof b === "number" ? (a > b) - (a < b) : `${a}`.localeCompare(`${b}`, "en", { numeric: true });
    return ascending ? order : -order;
  });
  body.append(...rows);
}

for (const heading of document.querySelectorAll(":is(.figures, .listing) thead th")) {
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

// A link opens the section that it leads to.
function openTarget(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let at = target; at; at = at.parentElement) if (at.tagName === "DETAILS") at.open = true;
  target?.scrollIntoView();
}
openTarget(location.hash);
addEventListener("hashchange", () => openTarget(location.hash));
for (const link of document.querySelectorAll('a[href^="#"]')) link.addEventListener("click", () => openTarget(link.hash));

// A table that is too wide starts at its main column, and says on which sides it goes on.
for (const box of document.querySelectorAll(".frame > .scroll")) {
  const mark = () => {
    box.parentElement.classList.toggle("cut-left", box.scrollLeft > 1);
    box.parentElement.classList.toggle("cut-right", box.scrollLeft + box.clientWidth < box.scrollWidth - 1);
  };
  box.addEventListener("scroll", mark);
  new ResizeObserver(() => {
    const hidden = box.querySelector("th.main")?.getBoundingClientRect().right - box.getBoundingClientRect().right;
    if (hidden > 0) box.scrollLeft += hidden;
    mark();
  }).observe(box);
}
