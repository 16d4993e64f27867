"use strict";
// Opens and closes the rows of the table of losses.

function showRows(body) {
  let closedAt = Infinity; // the depth of the outermost closed row above
  for (const row of body.rows) {
    const depth = Number(row.dataset.depth);
    row.hidden = depth > closedAt;
    if (!row.hidden) closedAt = row.querySelector("[aria-expanded=false]") ? depth : Infinity;
  }
}

for (const button of document.querySelectorAll(".heat button")) {
  button.onclick = () => {
    button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") === "false");
    showRows(button.closest("tbody"));
  };
}
