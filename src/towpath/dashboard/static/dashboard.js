// Keeps the page up to date, and makes small changes without leaving it. Pages work without this file.
// It is served after patch.js, as one module.

const EVERY = 3000;
const NOTICE_LASTS = 10000; // for a success, which may stop being true. Any other stays, with its time.
const main = document.querySelector("main");
const [toggle, times, notice, stale, holding, catchUp] = ["live", "times", "notice", "stale", "holding", "catch-up"].map(
  (id) => document.getElementById(id),
);
let noticeTimer;
let freshAt = new Date();
let changes = 0; // a refresh that set out before a change must not undo it
let isSending = false;
let wasBusy = false; // another button was pressed while a change was on its way

const asOf = () => `What you see is from ${freshAt.toLocaleTimeString()}.`;
const isLive = () => toggle?.getAttribute("aria-pressed") === "true";

function show(element, text) {
  if (element.textContent !== (text || "")) element.textContent = text || "";
  element.hidden = !text;
}

function say(text, className = "notice") {
  clearTimeout(noticeTimer);
  Object.assign(notice, { className, textContent: text });
  notice.dataset.at = new Date().toLocaleTimeString();
  if (className === "notice") noticeTimer = setTimeout(() => (notice.textContent = ""), NOTICE_LASTS);
}

function withoutNotice(href) {
  const address = new URL(href);
  address.hash = "";
  address.searchParams.delete("done");
  address.searchParams.delete("jobs");
  return address;
}

// Null if no answer came.
async function load(address, options, headers) {
  try {
    const response = await fetch(address, { headers: { Accept: "text/html", ...headers }, ...options });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { response, page, fresh: page.getElementById("main") };
  } catch {
    return null;
  }
}

function adopt({ page, fresh }, cause) {
  const why = update(main, fresh, cause);
  document.title = page.title;
  freshAt = new Date();
  show(stale, null);
  show(holding, why && `Part of this page is holding still ${why}.`);
  catchUp.hidden = !(why && hasFinger);
}

async function refresh(cause = "refresh") {
  const warn = (problem) => show(stale, `${problem}. ${asOf()}`);
  const before = changes;
  const loaded = await load(location.href, { signal: AbortSignal.timeout(70000) });
  if (changes !== before || isSending) return;
  if (!loaded) return warn("The dashboard is not answering");
  const { response, fresh } = loaded;
  if (response.redirected || response.status === 401) return warn("Reload the page to sign in");
  if (!fresh) return warn(`The server answered with status ${response.status}`);
  if (!response.ok && !document.getElementById("refusal")) {
    return warn(fresh.querySelector("h1").textContent);
  }
  adopt(loaded, cause);
}

async function send(form, body) {
  const loaded = await load(form.getAttribute("action"), { method: "POST", body });
  if (loaded?.response.redirected && loaded.response.url.includes("/confirm/") && loaded.response.ok) {
    say("");
    return location.assign(loaded.response.url);
  }
  form.querySelector(".problem")?.remove();
  const problem = loaded?.fresh?.querySelector("#refusal .problem");
  if (problem) {
    say("");
    return form.append(problem);
  }
  const said = loaded?.page.getElementById("notice");
  const failure = loaded?.fresh?.querySelector("#refusal p")?.textContent;
  if (said?.textContent) say(said.textContent, said.className);
  else say(failure ?? "No answer came, so this may or may not have been done.", "notice bad");
  if (!loaded?.response.ok || !loaded.fresh) return;
  if (withoutNotice(loaded.response.url).pathname !== location.pathname) return;
  if (!notice.matches(".bad")) form.reset(); // what was refused stays, to be mended
  adopt(loaded, "change");
}

// A change to many jobs can outlast the dashboard or the database. Once they are back, it asks how far it got.
async function sendBulk(form, body) {
  const post = () => load(form.getAttribute("action"), { method: "POST", body }, { "Towpath-Peek": "yes" });
  let loaded = await post();
  body.delete("confirmed");
  body.set("take_stock", "yes");
  while (!loaded?.fresh || loaded.response.status >= 500) {
    say("No answer came, so some of this may have been done. This page says how much as soon as it can.", "notice bad");
    await new Promise((resolve) => setTimeout(resolve, 1000));
    loaded = await post();
  }
  if (loaded.response.redirected) return location.replace(loaded.response.url);
  say("");
  document.title = loaded.page.title;
  main.replaceChildren(...loaded.fresh.childNodes);
  main.focus();
}

// A key that is held down must not press whatever comes under the focus.
addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) event.preventDefault();
});

// By the second click of a double click, another button may be in the first one's place. A press with a key
// has no place, and counts 0.
addEventListener("click", (event) => {
  const button = event.target.closest(BUTTONS);
  if (button && (event.detail > 1 || button.ariaDisabled === "true")) {
    event.preventDefault();
  } else if (button && event.detail && isSettling(button)) {
    event.preventDefault();
    say("That button had just moved or changed, so nothing was done. Look, and press again.", "notice warn");
  }
  if (event.target === notice && getSelection().isCollapsed) say("");
});

addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  if (isSending) {
    event.preventDefault();
    wasBusy = true;
    return say("The last change has no answer yet, so this one was not sent.", "notice warn");
  }
  [isSending, wasBusy] = [true, false];
  if ("leaves" in form.dataset) {
    setTimeout(() => (isSending = false), 2000); // in case the visitor stops it
    return;
  }
  event.preventDefault();
  changes += 1;
  const working = setTimeout(() => wasBusy || notice.matches(".bad") || say("Working…", "notice quiet"), 500);
  say("");
  const body = new URLSearchParams(new FormData(form, event.submitter));
  await ("bulk" in form.dataset ? sendBulk : send)(form, body).finally(() => (isSending = false));
  clearTimeout(working);
  if (wasBusy) say(`${notice.textContent} What you pressed meanwhile was not sent.`, "notice warn");
});

// After Back, a browser may bring the page back as it was left, with what was typed into it since.
addEventListener("pageshow", (event) => {
  isSending = false;
  setTimeout(() => document.querySelectorAll("form#filters").forEach((form) => event.persisted && form.reset()));
  if (!event.persisted) return;
  say("");
  if (toggle) refresh();
});

// A notice is shown once, and not again on a reload. A form that came back refused gets the address
// that it was first read from, so that Back can return to it.
const refused = document.querySelector("[data-address]")?.dataset.address;
if (refused || new URL(location.href).searchParams.has("done")) {
  history.replaceState(null, "", refused ?? withoutNotice(location.href));
}

if (notice.textContent) say(notice.textContent, notice.className);
catchUp.addEventListener("click", () => refresh("request"));

function setLive(live) {
  toggle.setAttribute("aria-pressed", live);
  sessionStorage.setItem("towpath-live", live);
  show(holding, !live && `Live is off. ${asOf()}`);
}

if (toggle) {
  setLive(sessionStorage.getItem("towpath-live") !== "false");
  toggle.hidden = times.hidden = false;
  times.addEventListener("click", () => {
    const isExact = times.ariaPressed !== "true";
    times.ariaPressed = isExact;
    const path = new URL(document.querySelector(".brand").href).pathname.replace(/(.)\/$/, "$1");
    document.cookie = `towpath-times=${isExact ? "exact" : ""}; path=${path}; max-age=31536000; samesite=strict`;
    refresh("request");
  });
  toggle.addEventListener("click", () => setLive(!isLive()));
  // One at a time, and a slow page seldom, so that the database spends little of its time on it.
  const [arrival] = performance.getEntriesByType("navigation");
  let took = arrival ? arrival.responseStart - arrival.requestStart : 0;
  for (;;) {
    const pause = stale.hidden ? Math.max(EVERY, 5 * took) : EVERY;
    if (pause > 3 * EVERY && isLive()) show(holding, `This page is slow to read, so it refreshes seldom. ${asOf()}`);
    await new Promise((resolve) => setTimeout(resolve, pause));
    const began = performance.now();
    if (isLive() && !document.hidden) await refresh();
    took = performance.now() - began;
  }
}
