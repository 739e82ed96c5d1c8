// Lets advice be copied, the picture be walked, and the table be sorted.

for (const snippet of navigator.clipboard ? document.querySelectorAll(".st-snippet") : []) {
  const button = snippet.appendChild(make("button", "", "Copy"));
  button.addEventListener("click", () =>
    navigator.clipboard.writeText(snippet.querySelector("code").textContent).then(
      () => (button.textContent = "Copied"),
      () => getSelection().selectAllChildren(snippet.querySelector("code")),
    ),
  );
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}

// The picture is one stop for Tab, however many cards it has.
function picture(frame) {
  const cards = [...frame.querySelectorAll("[data-stage]")];
  const first = frame.querySelector(".st-hot") ?? cards[0];
  cards.forEach((card, index) => {
    const open = () => document.querySelector(`tr[data-stage="${card.dataset.stage}"]`).focus();
    card.tabIndex = card === first ? 0 : -1;
    card.setAttribute("role", "link");
    card.addEventListener("click", open);
    card.addEventListener("focus", () => cards.forEach((other) => (other.tabIndex = other === card ? 0 : -1)));
    onKey(card, (key) => {
      const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[key];
      if (step) cards[index + step]?.focus();
      if (key === "Enter") open();
      return step || key === "Enter";
    });
  });
}

function table(frame) {
  const body = frame.querySelector("tbody");
  const rows = [...body.rows];
  const titles = [...frame.querySelectorAll("thead th")];
  for (const row of rows) row.tabIndex = -1;
  titles.forEach((title, column) => {
    const button = make("button");
    button.append(...title.childNodes);
    title.append(button);
    button.addEventListener("click", () => {
      const sign = title.getAttribute("aria-sort") === "descending" ? 1 : -1;
      const value = (row) => Number(row.cells[column].dataset.value);
      for (const other of titles) other.removeAttribute("aria-sort");
      title.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      body.append(...[...rows].sort((a, b) => sign * (value(a) - value(b))));
    });
  });
}

// Scrolls a long picture or table to its bottleneck, and leaves the page where it is.
function reveal(frame) {
  const hot = frame.querySelector(".st-hot")?.getBoundingClientRect();
  const { left, top, right, bottom, width, height } = frame.getBoundingClientRect();
  if (hot?.bottom > bottom) frame.scrollTop = hot.top - top - (height - hot.height) / 2;
  if (hot?.right > right && hot.width < width) frame.scrollLeft = hot.left - left - (width - hot.width) / 2;
}

document.querySelectorAll(".st-picture").forEach(picture);
document.querySelectorAll(".st-table").forEach(table);
document.querySelectorAll(".st-scroll").forEach(reveal);
