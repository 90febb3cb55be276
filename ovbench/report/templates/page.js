// Sorts and filters the page's tables, and opens its folded parts for printing.
// Only some rows of a table are in the document at a time, so thousands stay quick.
"use strict";

const ASCENDING = 1;
const DESCENDING = -1;
// A table starts with one step of rows, which is its data-step. "Show more" adds so many steps.
const STEPS_PER_CLICK = 5;
// A section with more findings or outputs than this stays folded in print.
const MOST_UNFOLDED = 60;
const collator = new Intl.Collator(undefined, { numeric: true });

// Returns the number in a cell such as "warm 1,234.5" or "loop 88%", or NaN if it has none.
function numberIn(cell) {
  const withoutCommas = cell.replaceAll(",", "");
  const match = withoutCommas.match(/-?\d+(\.\d+)?(e[-+]?\d+)?/);
  return match ? parseFloat(match[0]) : NaN;
}

// Cells without a number come last, whichever way the table is sorted.
function compareNumbers(a, b, direction) {
  if (isNaN(a)) return isNaN(b) ? 0 : 1;
  if (isNaN(b)) return -1;
  return direction * (a - b);
}

function sortedRows(rows, column, isNumeric, direction) {
  if (!isNumeric) {
    return [...rows].sort((a, b) => direction * collator.compare(a.cells[column], b.cells[column]));
  }
  const numbered = rows.map((row) => ({ row, number: numberIn(row.cells[column]) }));
  numbered.sort((a, b) => compareNumbers(a.number, b.number, direction));
  return numbered.map((entry) => entry.row);
}

function makeButton(text) {
  const button = document.createElement("button");
  button.type = "button";
  button.textContent = text;
  return button;
}

function makeTableRow(cells, headings) {
  const tableRow = document.createElement("tr");
  for (const [column, text] of cells.entries()) {
    const cell = tableRow.insertCell();
    cell.textContent = text;
    cell.className = headings[column].className;
  }
  return tableRow;
}

// Returns the line under a table, which is empty while every row is shown.
function countInWords(shownRows, matchingRows, allRows, words) {
  const shown = shownRows.length.toLocaleString("en");
  const matching = matchingRows.length.toLocaleString("en");
  const total = allRows.length.toLocaleString("en");
  const isCut = shownRows.length < matchingRows.length;
  if (words.length === 0) {
    return isCut ? `${shown} of ${total} rows` : "";
  }
  const matches = `${matching} of ${total} rows match "${words.join(" ")}"`;
  return isCut ? `${matches}; ${shown} shown` : matches;
}

// Draws the table in this box from the JSON in the box, with headings that sort and a button for more rows.
// Returns a function that takes lower-case words, and shows only the rows that hold them all.
function setUpTable(box) {
  const rowsPerStep = Number(box.dataset.step);
  const headings = [...box.querySelectorAll("th")];
  const cellsByRow = JSON.parse(box.querySelector("script").textContent);
  let rows = cellsByRow.map((cells) => ({ cells, text: cells.join("\n").toLowerCase() }));
  let words = [];
  let mostShown = rowsPerStep;

  const moreButton = makeButton("Show more");
  moreButton.className = "more";
  moreButton.addEventListener("click", showMore);
  box.append(moreButton);

  for (const [column, heading] of headings.entries()) {
    heading.replaceChildren(makeButton(heading.textContent));
    heading.addEventListener("click", () => sortBy(column));
  }

  function draw() {
    const matchingRows = rows.filter((row) => words.every((word) => row.text.includes(word)));
    const shownRows = matchingRows.slice(0, mostShown);
    const tableRows = shownRows.map((row) => makeTableRow(row.cells, headings));
    box.querySelector("tbody").replaceChildren(...tableRows);
    box.querySelector(".count").textContent = countInWords(shownRows, matchingRows, rows, words);
    moreButton.hidden = shownRows.length === matchingRows.length;
  }

  function showMore() {
    mostShown += STEPS_PER_CLICK * rowsPerStep;
    draw();
  }

  function sortBy(column) {
    const heading = headings[column];
    const wasAscending = heading.getAttribute("aria-sort") === "ascending";
    for (const other of headings) {
      other.removeAttribute("aria-sort");
    }
    heading.setAttribute("aria-sort", wasAscending ? "descending" : "ascending");
    const direction = wasAscending ? DESCENDING : ASCENDING;
    rows = sortedRows(rows, column, heading.classList.contains("number"), direction);
    draw();
  }

  function filterBy(wantedWords) {
    words = wantedWords;
    mostShown = rowsPerStep;
    draw();
  }

  draw();
  return filterBy;
}

const tableFilters = [...document.querySelectorAll(".table")].map(setUpTable);
const filterField = document.getElementById("filter");
if (filterField) {
  filterField.parentElement.hidden = false;
  filterField.addEventListener("input", () => {
    const words = filterField.value.toLowerCase().match(/\S+/g) ?? [];
    for (const filterBy of tableFilters) {
      filterBy(words);
    }
  });
}

// Paper cannot be clicked, so what is folded is opened for it, unless that would take too many pages.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [];
  for (const section of ["#findings", "#outputs"]) {
    const entries = document.querySelectorAll(`${section} :is(.finding, .output)`);
    if (entries.length <= MOST_UNFOLDED) {
      unfolded.push(...document.querySelectorAll(`${section} details:not([open])`));
    }
  }
  for (const details of unfolded) {
    details.open = true;
  }
});
addEventListener("afterprint", () => {
  for (const details of unfolded) {
    details.open = false;
  }
});
