// The one tooltip, and what the other scripts share. They are joined into one module. Data only ever becomes text.

function make(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const dataOf = (chart) => JSON.parse(chart.querySelector("script").textContent);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const tip = document.body.appendChild(make("div", "st-tip"));
tip.setAttribute("role", "status");
tip.hidden = true;
let follow = () => {}; // keeps it beside its element when something scrolls

// Shows `lines` beside an element, at the pointer if there is an event.
function showTip(lines, anchor, event) {
  tip.replaceChildren(...lines.filter(Boolean).map((line) => make("div", "", line)));
  tip.hidden = false;
  follow = () => placeTip(anchor, event);
  follow();
}

function placeTip(anchor, event) {
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const below = bottom + 8 + tip.offsetHeight < innerHeight;
  tip.style.left = `${clamp(event?.clientX ?? left, 8, document.documentElement.clientWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${below ? bottom + 8 : Math.max(top - 8 - tip.offsetHeight, 8)}px`;
}

function hideTip() {
  tip.hidden = true;
}

// Calls `act` with each key that is pressed alone. It returns whether the key meant anything.
function onKey(element, act) {
  element.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey && !event.altKey && act(event.key)) event.preventDefault();
  });
}

// A browser shows a title late, and never for the keyboard or a finger.
for (const element of document.querySelectorAll("main [title]")) {
  const lines = element.title.split("\n");
  element.setAttribute("aria-description", element.title);
  element.removeAttribute("title");
  element.addEventListener("pointerenter", () => showTip(lines, element));
  element.addEventListener("focusin", () => showTip(lines, element));
  element.addEventListener("pointerleave", hideTip);
}
addEventListener("focusout", hideTip);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("scroll", () => tip.hidden || follow(), true);
