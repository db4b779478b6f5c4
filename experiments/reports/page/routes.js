// What the page shows follows from its address: `#trial=3&beside=5` for trials, and otherwise the sweep.

const [sweep, trials, choices, beside] = ["sweep", "trials", "choices", "beside"].map((id) =>
  document.getElementById(id),
);
const tables = [...document.querySelectorAll("table.sortable")].map((table) => new SortedTable(table));
const isFramed = location.protocol === "blob:"; // as in MLflow
let isHosted = false; // under `alloclab ui`, MLflow's page keeps this frame's address in its own
let shown = Promise.resolve([]); // the plots, each of which has to be removed
let leftSweep = { scroll: 0, focus: null };

function addressState() {
  return new URLSearchParams(location.hash.slice(1));
}

// A frame of MLflow's may not follow even a link to itself, so every move goes through the history.
function setAddress(state, { isStep }) {
  const address = `${location.href.split("#")[0]}#${state}`;
  if (isHosted) parent.postMessage({ alloclab: "moved", address: `${state}`, isStep }, "*");
  if (isStep && !isHosted) history.pushState(null, "", address);
  else history.replaceState(null, "", address);
}

function goTo(state) {
  setAddress(state, { isStep: true });
  follow();
}

function showSweep() {
  const wasAway = sweep.hidden;
  [sweep.hidden, trials.hidden, choices.hidden] = [false, true, true];
  trials.replaceChildren();
  for (const table of tables) table.show(addressState());
  if (wasAway) {
    leftSweep.focus?.focus({ preventScroll: true });
    scrollTo(0, leftSweep.scroll);
  }
}

function showTrials(templates) {
  if (!sweep.hidden) leftSweep = { scroll: scrollY, focus: document.activeElement };
  [sweep.hidden, trials.hidden, choices.hidden] = [true, false, false];
  trials.replaceChildren(...templates.map((template) => template.content.cloneNode(true)));
  beside.value = addressState().get("beside") ?? "";
  // The port that serves the store can differ from the one that did when the report was written.
  for (const link of isFramed ? trials.querySelectorAll(".link pre") : []) {
    link.textContent = link.textContent.replace(/^http:\/\/127\.0\.0\.1:\d+/, new URL(location.href).origin);
  }
  if (document.activeElement !== beside) trials.querySelector("h2").focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function drawPlots() {
  const [holders, frontier] = [[...trials.querySelectorAll(".memory")], document.getElementById("frontier")];
  if (holders.length) return MemoryView.showAll(holders);
  return frontier && !sweep.hidden ? showTradeOffs(frontier) : [];
}

// One at a time, so that a plot is never drawn into a page that has moved on.
function follow() {
  shown = shown.then(async (plots) => {
    document.body.ariaBusy = "true";
    for (const plot of plots) plot.remove();
    if (sweep) {
      const templates = ["trial", "beside"].flatMap(
        (key) => document.getElementById(`trial-${addressState().get(key)}`) ?? [],
      );
      templates.length ? showTrials(templates) : showSweep();
    }
    try {
      return await drawPlots();
    } catch (error) {
      document.body.prepend(element("p", { className: "doubted" }, `This browser could not draw the plots: ${error}`));
      reportError(error);
      return [];
    } finally {
      document.body.ariaBusy = "false";
    }
  });
}

if (beside) {
  beside.onchange = () => {
    const state = addressState();
    beside.value ? state.set("beside", beside.value) : state.delete("beside");
    goTo(state);
  };
}
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || (!isFramed && (event.ctrlKey || event.metaKey || event.shiftKey))) return;
  event.preventDefault();
  if (!sweep.hidden) document.getElementById("back").href = `#${addressState()}`;
  goTo(link.getAttribute("href").slice(1));
});
addEventListener("popstate", follow);
addEventListener("message", ({ source, data }) => {
  if (source !== parent || data?.alloclab !== "go") return;
  isHosted = true;
  if (data.address === location.hash.slice(1)) return;
  history.replaceState(null, "", `${location.href.split("#")[0]}#${data.address}`);
  follow();
});
matchMedia("(prefers-color-scheme: dark)").onchange = follow;
if (isFramed) parent.postMessage({ alloclab: "opened" }, "*");
follow();
