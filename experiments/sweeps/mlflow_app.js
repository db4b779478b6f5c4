// What `alloclab ui` adds to MLflow's page. It stores nothing, so a user's own choices and views stay as they are.
(() => {
  const query = () => new URLSearchParams(location.hash.split("?")[1]);

  // Until the user chooses otherwise: the pages for runs, and no assistant, whose panel would push a run's description
  // below the first screen.
  const DEFAULTS = new Map([
    ["mlflow.workflowType_v1", '"machine_learning"'],
    ["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true"],
  ]);

  // A description wraps even a long path, and a trial's shows its answer before "Show more".
  const style = document.head.appendChild(document.createElement("style"));
  style.textContent = `
    .note-editor-preview-content { overflow-wrap: anywhere; }
    :not(.note-view-outer-container):has(> .note-view-outer-container hr) { min-height: 17em; }`;

  // MLflow applies a shared view once, and then writes its filter into the address. After Back or a reload it takes the
  // columns from the browser's storage instead. So while the address names one of our views, the storage answers with
  // that. A click that reads the storage is one that discards the view.
  const stored = Storage.prototype.getItem;
  Storage.prototype.getItem = function (key) {
    const [, experiment] = String(key).match(/-ExperimentPage-\["(\w+)"\]-ReactComponentState$/) ?? [];
    const name = query().get("viewStateShareKey");
    const isOurs =
      experiment && query().has("searchFilter") && /^[0-9a-f]{32}$/.test(name) && window.event?.type !== "click";
    return (isOurs && viewOf(experiment, name)) || (stored.call(this, key) ?? DEFAULTS.get(key) ?? null);
  };

  function viewOf(experiment, name) {
    const request = new XMLHttpRequest();
    request.open("GET", `ajax-api/2.0/mlflow/experiments/get?experiment_id=${experiment}`, false); // storage cannot wait
    request.send();
    const tags = request.status === 200 ? JSON.parse(request.responseText).experiment.tags : [];
    return tags?.find((tag) => tag.key === `mlflow.sharedViewState.${name}`)?.value;
  }

  // A report is shown in a frame, whose address is lost in a reload and cannot be shared. This one keeps it as `at`.
  const frame = () => document.querySelector("iframe")?.contentWindow;
  const tellFrame = () => frame()?.postMessage({ alloclab: "go", address: query().get("at") ?? "" }, "*");
  addEventListener("popstate", tellFrame);
  addEventListener("message", ({ source, data }) => {
    if (source !== frame()) return;
    if (data?.alloclab === "opened") tellFrame();
    if (data?.alloclab !== "moved") return;
    const state = query();
    data.address ? state.set("at", data.address) : state.delete("at");
    history[data.isStep ? "pushState" : "replaceState"](history.state, "", `${location.hash.split("?")[0]}?${state}`);
  });
})();
