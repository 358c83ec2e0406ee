// Everything here improves on a link or a form that works without it.

// The cookie is for a secret path. Storage, unlike a cookie, is this port's own, so it can keep that
// path and lead a plain address to it.
function keepSecretPath() {
  const root = new URL(document.currentScript.src).pathname.replace(/\/viewer\.js$/, "");
  const mount = root.replace(/\/~[0-9a-f]+$/, "");
  const name = `turnledger ${mount}`;
  if (root !== mount) return localStorage.setItem(name, root);
  const known = localStorage.getItem(name);
  const page = location.pathname.slice(mount.length);
  if (known && document.querySelector("[name=token]") && !page.startsWith("/~")) {
    location.replace(known + page + location.search + location.hash);
  }
}

try {
  keepSecretPath();
} catch {
  // Storage is switched off, so a plain address asks for the token.
}

async function fetchPart(url) {
  const address = new URL(url, location.href);
  address.searchParams.set("part", "1");
  const response = await fetch(address);
  if (!response.ok) throw new Error(`${response.status}`);
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  return template.content;
}

async function fill(panel) {
  if (panel.ariaBusy) return;
  panel.ariaBusy = "true";
  try {
    const url = panel.firstElementChild.href;
    panel.replaceChildren(await fetchPart(url));
    // This page was drawn before the damage was known, and may show what comes after it.
    if (panel.querySelector(".verdict.bad")) location.replace(url);
    markChart();
    moveChart();
  } catch {
    // The link stays, and its page says what went wrong.
  }
  delete panel.dataset.panel;
  panel.ariaBusy = null;
}

function fillShown(root) {
  for (const panel of root.querySelectorAll("[data-panel=now]")) {
    if (!panel.closest("details:not([open])")) fill(panel);
  }
}

document.addEventListener("toggle", (event) => fillShown(event.target), true);
document.addEventListener("click", (event) => {
  const link = event.target.closest("[data-panel] > a");
  if (link && !isModified(event)) {
    event.preventDefault();
    fill(link.parentElement);
  }
});

const travel = document.querySelector("form.travel");
const slider = travel?.querySelector("[type=range]");
let shown = Number(slider?.value);
let loading = false;
let charting = false;

function isModified(event) {
  return event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
}

function markChart() {
  const chart = document.querySelector(".chart");
  if (!chart || !slider) return;
  const { first, last, width } = chart.dataset;
  const share = (slider.value - first) / Math.max(last - first, 1);
  const line = chart.querySelector(".now");
  line.setAttribute("x1", `${share * width}%`);
  line.setAttribute("x2", `${share * width}%`);
  line.setAttribute("visibility", share < 0 || share > 1 ? "hidden" : "visible");
}

// A long session is charted a stretch at a time, and the slider can leave that stretch.
async function moveChart() {
  const chart = document.querySelector(".chart");
  if (!chart || !slider || charting) return;
  const version = shown;
  if (version >= Number(chart.dataset.first) && version <= Number(chart.dataset.last)) return;
  charting = true;
  try {
    chart.replaceWith(await fetchPart(`${travel.dataset.chart}?around=${version}`));
  } catch {
    // The old stretch stays, and its axis says which it is.
  }
  charting = false;
  markChart();
  if (version !== shown) moveChart();
}

function addressOf(version) {
  return `${travel.action}/${Math.min(Math.max(version, 1), slider.max)}`;
}

// One request at a time, and then the latest that is wanted, so that a drag cannot pile them up.
async function goTo(version) {
  slider.value = version;
  travel.elements.version.value = slider.value;
  markChart();
  if (loading) return;
  loading = true;
  const moment = document.getElementById("moment");
  while (shown !== slider.valueAsNumber) {
    shown = slider.valueAsNumber;
    try {
      moment.replaceChildren(await fetchPart(addressOf(shown)));
    } catch {
      location.assign(addressOf(shown));
      break;
    }
  }
  loading = false;
  travel.querySelector("[rel=prev]").href = addressOf(shown - 1);
  travel.querySelector("[rel=next]").href = addressOf(shown + 1);
  travel.querySelector("[role=status]").textContent = moment.querySelector("h2").textContent;
  history.replaceState(null, "", addressOf(shown));
  moveChart();
}

if (travel) {
  for (const control of travel.querySelectorAll("[hidden]")) control.hidden = false;
  slider.addEventListener("input", () => goTo(slider.value));
  travel.addEventListener("click", (event) => {
    const step = { prev: -1, next: 1 }[event.target.rel];
    if (step && !isModified(event)) {
      event.preventDefault();
      goTo(slider.valueAsNumber + step);
    }
  });
  document.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step && !isModified(event) && !event.target.closest("input, select, pre, table")) {
      event.preventDefault();
      goTo(slider.valueAsNumber + step);
    }
  });
  markChart();
}
fillShown(document);
