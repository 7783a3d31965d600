// Changes the page to match a fresh copy, touching only what differs, so that a selection, the focus,
// typed text and an open traceback all stay. Whatever it leaves untrue, it reports.

const RESTING = 5000; // a pointer that has not moved for this long is no longer aiming at anything
const SETTLING = 1000; // for which a button that has moved, or has a new meaning, ignores presses
const BUTTONS = "form[method=post] button";
let aimedAt = -Infinity;
let hasFinger = matchMedia("(hover: none)").matches;
let heldBecause;
let cause; // of the update under way: a "refresh", the visitor's own "change", or a "request" to catch up

for (const kind of ["pointermove", "pointerdown"]) {
  addEventListener(kind, (event) => {
    hasFinger = event.pointerType !== "mouse";
    aimedAt = event.target.closest?.("tbody") ? event.timeStamp : -Infinity;
  });
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// Rows stay put under the pointer, or a click could land on another job's button. So do the lists above.
// Nothing shows where a finger is aiming, so on a touch screen rows with buttons wait until they are asked for.
function whyHeld(element) {
  if (isSelected(element)) return "while text is selected";
  if (cause === "request" || !element.matches("section, tbody, ul")) return null;
  if (hasFinger && element.matches("tbody") && element.querySelector(BUTTONS)) return "for your finger";
  const isOnButton = !hasFinger && document.querySelector("td button:hover");
  return (performance.now() - aimedAt < RESTING || isOnButton) && "under the pointer";
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (isSelected(old)) heldBecause = "while text is selected";
    else old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("select:focus, textarea")) return;
  const isUntouched = old.matches("input") && old.value === old.defaultValue;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || (name === "tabindex" && value === null) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (isUntouched) old.value = old.defaultValue;
  if (old.matches("select")) {
    const chosen = old.value;
    old.replaceChildren(...fresh.childNodes);
    old.value = chosen;
  } else {
    patchChildren(old, fresh);
  }
}

// Pairs each fresh node with the old one that has its id, or else with the next of its kind that has none.
function pair(have, want) {
  const byId = new Map(have.filter((node) => node.id).map((node) => [node.id, node]));
  const unnamed = have.filter((node) => !node.id);
  return want.map((node) => {
    if (node.id) return byId.get(node.id)?.nodeName === node.nodeName ? byId.get(node.id) : null;
    const place = unnamed.findIndex((old) => old.nodeName === node.nodeName);
    return place < 0 ? null : unnamed.splice(0, place + 1).pop();
  });
}

function patchChildren(old, fresh) {
  const have = [...old.childNodes].filter((node) => !node.matches?.(".problem"));
  const want = [...fresh.childNodes];
  const twins = pair(have, want);
  twins.forEach((twin, place) => twin && patch(twin, want[place]));
  const children = twins.map((twin, place) => twin ?? want[place]);
  const elements = (nodes) => nodes.filter((node) => node.nodeType === Node.ELEMENT_NODE);
  const [before, after] = [elements(have), elements(children)];
  const moves = before.length !== after.length || before.some((node, at) => node !== after[at]);
  const gone = have.filter((node) => !twins.includes(node));
  const why = moves && whyHeld(old);
  if (why) {
    heldBecause = why;
    for (const node of elements(gone)) [node, ...node.querySelectorAll("tbody tr")].forEach(markGone);
    return;
  }
  // The row that has the keyboard's focus stays until the focus leaves it, so that the keyboard keeps its place.
  const kept = cause === "refresh" && gone.find((node) => node.matches?.("tr, li") && node.matches(":focus-visible, :has(:focus-visible)"));
  if (kept) {
    const next = have.slice(have.indexOf(kept)).find((node) => node.id && children.includes(node));
    children.splice(next ? children.indexOf(next) : children.length, 0, kept);
    markGone(kept);
  }
  gone.filter((node) => node !== kept).forEach((node) => node.remove());
  // From the front, so that a node which is in order already is never moved, and keeps the focus.
  children.forEach((node, place) => {
    if (old.childNodes[place] !== node) old.insertBefore(node, old.childNodes[place] ?? null);
  });
}

// It keeps its room, but nothing is known of it any more.
function markGone(row) {
  if (!row.matches("tr")) return;
  row.classList.add("gone");
  row.querySelectorAll("button").forEach((button) => button.setAttribute("aria-disabled", "true"));
  const badge = row.querySelector("td .badge");
  if (badge) Object.assign(badge, { className: "badge", textContent: "moved on" });
}

// What each button does, and where on the screen it is.
function survey(main) {
  const describe = (button) => {
    const path = button.form.getAttribute("action").split("?")[0];
    const { x, y } = button.getBoundingClientRect();
    return { meaning: [path, button.name, button.value].join(" "), x, y };
  };
  return new Map([...main.querySelectorAll(BUTTONS)].map((button) => [button, describe(button)]));
}

const settlingUntil = new WeakMap();
const isSettling = (button) => performance.now() < (settlingUntil.get(button) ?? 0);

// Returns why some of the page is held as it was, if it is.
function update(main, fresh, why) {
  const focused = document.activeElement;
  const row = focused.closest("tr");
  const near = [row, row?.nextElementSibling, row?.previousElementSibling];
  for (let node = focused.parentElement; node; node = node.parentElement) if (node.id) near.push(node);
  const [before, { top }] = [survey(main), focused.getBoundingClientRect()];
  [heldBecause, cause] = [null, why];
  main.className = fresh.className;
  patchChildren(main, fresh);

  const isOnScreen = focused !== main && main.contains(focused) && top >= 0 && top < innerHeight;
  if (isOnScreen && focused.matches(":focus-visible")) scrollBy(0, focused.getBoundingClientRect().top - top);
  const after = survey(main);
  for (const [button, now] of after) {
    const was = before.get(button);
    const hasMoved = !was || Math.abs(was.x - now.x) + Math.abs(was.y - now.y) > 4;
    const isNew = was?.meaning !== now.meaning;
    if (why !== "request" && (hasMoved || isNew)) settlingUntil.set(button, performance.now() + SETTLING);
  }
  if (focused === document.body) return heldBecause;
  if (focused.isConnected && before.get(focused)?.meaning === after.get(focused)?.meaning) {
    focused.focus({ preventScroll: true });
  } else {
    // Never onto a button, which a second Enter would press.
    const target = near.find((node) => node?.isConnected) ?? main;
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
  }
  return heldBecause;
}
