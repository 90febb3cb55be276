// Sorts and filters the tables. Only some rows are in the document at a time, so thousands stay quick.
"use strict";

const collator = new Intl.Collator(undefined, { numeric: true });

// The figure in a cell such as "warm 1,234.5" or "loop 88%"; NaN where there is none.
function figure(cell) {
  return parseFloat(cell.replaceAll(",", "").match(/-?\d+(\.\d+)?(e[-+]?\d+)?/)?.[0]);
}

function sorted(rows, column, numeric, sign) {
  const keyed = rows.map((row) => [numeric ? figure(row.cells[column]) : row.cells[column], row]);
  // Cells without a figure come last, whichever way it is sorted.
  const byFigure = (a, b) => (isNaN(a) || isNaN(b) ? isNaN(a) - isNaN(b) : sign * (a - b));
  keyed.sort(([a], [b]) => (numeric ? byFigure(a, b) : sign * collator.compare(a, b)));
  return keyed.map(([, row]) => row);
}

function button(text, onClick) {
  const made = Object.assign(document.createElement("button"), { type: "button", textContent: text });
  made.addEventListener("click", onClick);
  return made;
}

// Returns the function that filters this table.
function enliven(box) {
  const step = Number(box.dataset.step);
  const headings = [...box.querySelectorAll("th")];
  let rows = JSON.parse(box.querySelector("script").textContent).map((cells) => ({
    cells,
    text: cells.join("\n").toLowerCase(),
  }));
  let words = [];
  let limit = step;

  function line({ cells }) {
    const made = document.createElement("tr");
    cells.forEach((textContent, column) =>
      Object.assign(made.insertCell(), { textContent, className: headings[column].className }),
    );
    return made;
  }

  function draw() {
    const matching = rows.filter((row) => words.every((word) => row.text.includes(word)));
    const shown = matching.slice(0, limit);
    box.querySelector("tbody").replaceChildren(...shown.map(line));
    const [few, some, all] = [shown, matching, rows].map((list) => list.length.toLocaleString("en"));
    const cut = shown.length < matching.length;
    let count = cut ? `${few} of ${all} rows` : "";
    if (words.length) count = `${some} of ${all} rows match "${words.join(" ")}"${cut ? `; ${few} shown` : ""}`;
    box.querySelector(".count").textContent = count;
    more.hidden = !cut;
  }

  const more = button("Show more", () => {
    limit += 5 * step;
    draw();
  });
  more.className = "more";
  box.append(more);

  headings.forEach((heading, column) => {
    heading.replaceChildren(button(heading.textContent, null));
    heading.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows = sorted(rows, column, heading.classList.contains("number"), sign);
      draw();
    });
  });
  draw();

  return (wanted) => {
    words = wanted;
    limit = step;
    draw();
  };
}

const filters = [...document.querySelectorAll(".table")].map(enliven);
const field = document.getElementById("filter");
if (field) {
  field.parentElement.hidden = false;
  field.addEventListener("input", () => {
    const words = field.value.toLowerCase().split(/\s+/).filter(Boolean);
    filters.forEach((filter) => filter(words));
  });
}

// Paper cannot be clicked, so what is folded is opened for it, unless that would take a ream.
const MOST_UNFOLDED = 60;
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = ["#findings", "#outputs"].flatMap((section) =>
    document.querySelectorAll(`${section} :is(.finding, .output)`).length <= MOST_UNFOLDED
      ? [...document.querySelectorAll(`${section} details:not([open])`)]
      : [],
  );
  unfolded.forEach((details) => (details.open = true));
});
addEventListener("afterprint", () => unfolded.forEach((details) => (details.open = false)));
