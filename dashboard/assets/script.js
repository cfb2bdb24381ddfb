// Every page works without this file.
"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];

document.addEventListener("change", ({ target }) => {
  if (target.dataset.all) {
    all(`input[type=checkbox][name=${target.dataset.all}]`).forEach((box) => (box.checked = target.checked));
  }
});

// Fields that are left blank stay out of the URL.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method === "get") {
    [...formData].filter(([, value]) => value === "").forEach(([name]) => formData.delete(name));
  }
});

// A link that is there to be copied shows its whole address, which only the browser knows for sure.
all("a[data-address]").forEach((link) => (link.textContent = link.href));

// The second half of a double click, or of a key's bounce, must not send a form that the first half has just brought up
// or has sent. A new page needs no script for that: none of its forms has the focus, and the style sheet holds clicks off.
const SETTLE_MS = 600;
let lastChange = -Infinity;
const unsettle = () => (lastChange = performance.now());
window.addEventListener("pageshow", ({ persisted }) => persisted && unsettle());
// Someone who types into a form has seen it.
document.addEventListener("input", () => (lastChange = -Infinity));
document.addEventListener("click", (event) => {
  if (event.target.closest("summary")) unsettle();
  if (event.detail > 1 && event.target.closest("[data-acts] button")) event.preventDefault();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat && !event.target.matches("textarea")) event.preventDefault();
});
document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-acts]")) return;
  if (performance.now() - lastChange < SETTLE_MS) event.preventDefault();
  unsettle();
});

document.addEventListener("toggle", ({ target }) => {
  if (target.open && target.matches(".unfold")) target.querySelector("textarea, select, input:not([type=hidden])")?.focus();
}, true);

let goingTo = false;
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const unfolded = target.closest("details[open]");
  if (key === "Escape" && unfolded) {
    unfolded.open = false;
    unfolded.querySelector("summary").focus();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("textarea, select, input:not([type=checkbox])")) return;

  const items = all("[data-item]");
  const current = target.closest("[data-item]");
  if (goingTo) {
    all("[data-go]").find((link) => link.dataset.go === key)?.click();
  } else if (key === "j" || key === "k") {
    items[items.indexOf(current) + (key === "j" ? 1 : -1)]?.querySelector("a, summary")?.focus();
  } else if (key === "x") {
    current?.querySelector("input[type=checkbox]")?.click();
  } else if (key === "/" && all("input[type=search]").length) {
    event.preventDefault();
    all("input[type=search]")[0].focus();
  }
  goingTo = !goingTo && key === "g";
});

// A page that shows something under way keeps itself current, unless someone is using it.
const inUse = () =>
  document.hidden ||
  document.querySelector("details[open], [data-live] :focus, [data-live] button:hover") ||
  all("textarea").some((field) => field.value) ||
  String(getSelection());

setInterval(async () => {
  if (!document.querySelector("[data-live]") || inUse()) return;
  const response = await fetch(location.href).catch(() => null);
  document.body.classList.toggle("stale", !response?.ok);
  if (!response?.ok) return;
  if (response.redirected) return location.reload();
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (inUse()) return;
  for (const part of ["main", "header nav"]) document.querySelector(part).replaceChildren(...fresh.querySelector(part).childNodes);
}, 3000);
