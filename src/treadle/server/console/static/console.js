// Every page works without this. It keeps pages fresh, guards decisions, streams replies, and adds shortcuts.
// Text from a model only ever goes into textContent.
"use strict";

const root = document.documentElement;
const POLL = 2000;
const HOLD = 1000; // console.css has the same, for a page without this script
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);

root.classList.add("js");
try {
  if (localStorage.treadleTheme) root.dataset.theme = localStorage.treadleTheme;
} catch {} // storage may be switched off

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.treadleTheme = root.dataset.theme === system ? "" : root.dataset.theme;
}

// Times

function ago(seconds) {
  for (const [length, unit] of [[86400, "d"], [3600, "h"], [60, "m"]]) {
    const amount = Math.floor(Math.abs(seconds) / length);
    if (amount) return seconds > 0 ? `${amount}${unit} ago` : `in ${amount}${unit}`;
  }
  return seconds > -5 ? "just now" : "in under a minute";
}

const local = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

function tellTimes(within = document) {
  for (const time of within.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    time.title = local.format(at);
    const text = "relative" in time.dataset ? ago((Date.now() - at) / 1000) : time.title;
    if (time.textContent !== text) time.textContent = text;
  }
}

// Decisions. The buttons of a card (a request, or a row of a list) are off until it has been in view, in one place,
// for HOLD ms, so that it cannot get a tap or a key that was meant for whatever was there before.

const holds = new Map(); // by card: the button that had the focus
const cards = () => all("[data-hold]:has(form)");
const covered = () => one(":popover-open") !== null;

function hold(card) {
  const buttons = [...card.querySelectorAll("button")];
  const latest = { focused: buttons.find((button) => button === document.activeElement) || holds.get(card)?.focused };
  holds.set(card, latest);
  for (const button of buttons) button.disabled = true;
  // The time runs from the next frame, which is when the card is first seen.
  requestAnimationFrame(() => setTimeout(() => {
    if (holds.get(card) === latest && !document.hidden && !covered()) release(card);
  }, HOLD));
}

function release(card) {
  for (const button of card.querySelectorAll("button")) button.disabled = false;
  if (document.activeElement === document.body) holds.get(card)?.focused?.focus({ preventScroll: true });
  holds.delete(card);
}

function holdAll() {
  cards().forEach(hold);
}

// Make a change to the page, and hold each card that it adds, moves or uncovers.
function holdingMoved(change) {
  const place = (card) => `${Math.round(card.querySelector("form").getBoundingClientRect().top)} ${covered()}`;
  const before = new Map(cards().map((card) => [card, place(card)]));
  change();
  for (const card of cards()) if (before.get(card) !== place(card)) hold(card);
}

// The time starts again, so that no run of taps and no held key outlasts it.
function refuse(card) {
  card.querySelector(".early").textContent = `Too soon: ${card.dataset.hold}.`;
  hold(card);
}

addEventListener("pointerdown", ({ target }) => {
  const card = target.closest("[data-hold]");
  if (holds.has(card) && target.closest(".decide, form") && !target.closest("textarea, summary")) refuse(card);
});

addEventListener("keydown", ({ key, target }) => {
  if ((key !== "Enter" && key !== " ") || !target.matches("body, :disabled")) return;
  for (const [card, { focused }] of holds) if (focused) refuse(card);
});

// The page is shown again, or a part of it opens or closes. These do not all bubble.
for (const type of ["pageshow", "hashchange", "visibilitychange", "toggle"]) addEventListener(type, holdAll, true);
addEventListener("focus", holdAll);

// Only the width, because a phone's height changes as it scrolls.
let width = innerWidth;
addEventListener("resize", () => {
  if (width !== innerWidth) holdAll();
  width = innerWidth;
});

addEventListener("submit", (event) => {
  const form = event.target;
  // A second tap on a decision would only be told that it was already decided.
  if (form.method === "post" && event.timeStamp - form.sentAt < 2000) return event.preventDefault();
  form.sentAt = event.timeStamp;
  form.closest("[data-hold]")?.querySelector(".early").replaceChildren();
  // Before the next page comes, a phone puts its keyboard away, which moves this one.
  cards().filter((card) => !card.contains(form)).forEach(hold);
});

// Staying fresh

// Make `old` like `next` in place, so that focus, typing and what was unfolded all stay.
function morph(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  if (old.matches("[data-stream], .early, :popover-open") || old.isEqualNode(next)) return;
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && name !== "disabled" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const key = (node) => `${node.nodeName} ${node.id || ""}`;
  const spare = new Map();
  for (const child of old.childNodes) spare.set(key(child), [...(spare.get(key(child)) || []), child]);
  const children = [...next.childNodes].map((child) => {
    const kept = spare.get(key(child))?.shift();
    if (kept) morph(kept, child);
    return kept || child;
  });
  for (const gone of [...spare.values()].flat()) gone.remove();
  // Text is what moves, because moving an element would take its focus away.
  let cursor = old.firstElementChild;
  for (const child of children) {
    if (child === cursor) cursor = cursor.nextElementSibling;
    else old.insertBefore(child, cursor);
  }
}

function show(page) {
  const following = one("#drafts") && scrollY > 0 && innerHeight + scrollY > root.scrollHeight - 80;
  tellTimes(page);
  for (const id of ["side", "main"]) morph(one(`#${id}`), page.getElementById(id));
  document.title = page.title;
  document.body.dataset.version = page.body.dataset.version;
  if (following) scrollTo(0, root.scrollHeight);
}

let timer, fetching = false, again = false;

async function refresh() {
  clearTimeout(timer);
  if (fetching) return void (again = true);
  listen();
  if (document.hidden) return;
  [fetching, again] = [true, false];
  const replied = all(".draft.replied"), began = performance.now();
  try {
    const response = await fetch(location.href, { headers: { "if-none-match": document.body.dataset.version } });
    if (response.status === 401) return location.reload();
    const page = response.ok && new DOMParser().parseFromString(await response.text(), "text/html");
    holdingMoved(() => {
      if (page) show(page);
      for (const draft of replied) draft.remove();
    });
    one("#lost").hidden = response.status < 500;
  } catch {
    one("#lost").hidden = false;
  }
  listen();
  // Rest for longer than the page took, so that watching a busy run does not slow it.
  await new Promise((resolve) => setTimeout(resolve, Math.max(200, 2 * (performance.now() - began))));
  fetching = false;
  timer = setTimeout(refresh, again ? 0 : POLL);
}

// The reply as it arrives

let stream = null;

// A browser has few connections to a host, so a hidden tab gives its own up.
function listen() {
  const drafts = document.hidden ? null : one("#drafts");
  if (drafts && !stream) {
    stream = new EventSource(drafts.dataset.stream);
    stream.onmessage = ({ data }) => holdingMoved(() => hear(...JSON.parse(data)));
  } else if (!drafts && stream) {
    stream.close();
    stream = null;
    one("#drafts")?.replaceChildren();
  }
}

function add(parent, className) {
  return parent.appendChild(Object.assign(document.createElement("p"), { className }));
}

function hear(kind, text) {
  const drafts = one("#drafts");
  if (!drafts) return;
  let draft = one(".draft:not(.replied)");
  if (kind !== "changed") one(".drafts .status")?.remove();
  if (kind === "replied") draft?.classList.add("replied");
  if (kind === "replied" || kind === "changed") return refresh();
  if (kind === "asking" || kind === "retrying") draft?.remove();
  if (kind === "retrying" || kind === "progress") add(drafts, "status quiet").textContent = text;
  if (kind === "text" || kind === "thought") {
    const span = Object.assign(document.createElement("span"), { className: kind, textContent: text });
    (draft || add(drafts, "draft")).append(span);
  }
}

// The keyboard. No shortcut decides anything: that takes a button.

function step(by) {
  const items = all("[data-item]");
  const at = items.findLastIndex((item) => item.contains(document.activeElement));
  items[Math.max(0, Math.min(items.length - 1, at + by))]?.focus();
}

let previous = "";

addEventListener("keydown", (event) => {
  const { key, target } = event, before = previous;
  const modified = event.ctrlKey || event.metaKey;
  previous = "";
  if (key === "Enter" && modified && target.matches("textarea:not([data-no-shortcut])")) {
    // Whoever has written an answer in a card has read it.
    if (target.value && target.closest("[data-hold]")) release(target.closest("[data-hold]"));
    return target.form?.querySelector(".primary")?.click();
  }
  if (modified || event.altKey || target.matches("input, textarea, select")) return;
  previous = key;
  if (before === "g") all("[data-go]").find((link) => link.dataset.go === key)?.click();
  else if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
  else if (key === "?") one("#keys").togglePopover();
  else if (key === "/") one("#search") ? one("#search").focus() : (location = `${one("[data-go=r]").href}#search`);
  else return;
  event.preventDefault();
});

addEventListener("click", ({ target }) => target.closest("[data-theme-switch]") && switchTheme());

addEventListener("DOMContentLoaded", () => {
  const address = new URL(location);
  if (address.searchParams.has("did")) {
    address.searchParams.delete("did");
    history.replaceState(null, "", address);
  }
  if (!address.hash) one(`.turn[id$="-${Number(address.searchParams.get("turn"))}"]`)?.scrollIntoView();
  tellTimes();
  setInterval(holdingMoved, 20000, tellTimes);
  holdAll();
  root.classList.add("holding");
  if (!document.body.dataset.version) return;
  listen();
  timer = setTimeout(refresh, 500);
  document.addEventListener("visibilitychange", refresh);
});
