// A report's plots of memory against time, from `charts.py`. A click on a point opens its trial.

const NEAR_PIXELS = 14;

async function showTradeOffs(holder) {
  await loadBokeh();
  const panels = JSON.parse(holder.firstElementChild.textContent);
  holder.replaceChildren(holder.firstElementChild);
  return Promise.all(panels.map((panel) => showTradeOff(holder, panel)));
}

async function showTradeOff(holder, { title, x, y, points }) {
  const [plot, pointed] = [
    element("div", { className: "plot" }),
    element("p", { className: "quiet nearby" }, "\u00a0"),
  ];
  holder.append(element("div", {}, element("h3", {}, title), plot, pointed));
  const figure = themedFigure({
    height: 260,
    x_range: x.ends,
    y_range: y.ends,
    x_axis_label: x.name,
    y_axis_label: y.name,
  });
  const placed = (some) => ({ x: some.map((point) => point.x), y: some.map((point) => point.y) });
  const best = points.filter((point) => point.best).sort((a, b) => a.x - b.x);
  figure.step({ ...placed(best), mode: "after", line_color: themeColour("quiet") });
  figure.scatter({ ...placed(points), size: 9, color: themeColour("link"), fill_alpha: 0.35 });
  figure.scatter({
    ...placed(points.filter((point) => point.doubted)),
    marker: "x",
    size: 13,
    color: themeColour("failed"),
  });
  figure.scatter({
    ...placed(points.filter((point) => point.chosen)),
    marker: "star",
    size: 16,
    color: themeColour("ink"),
  });
  const { view, remove } = await showPlot(figure, plot);

  // Trials often share a point, so all that are near are listed as links. The recommended one, or the nearest, is first.
  function near(event) {
    const [place, { width, height }] = [placeIn(view, event), view.frame.bbox];
    const share = (value, [low, high]) => (value - low) / (high - low);
    const distance = (point) =>
      Math.hypot((share(point.x, x.ends) - place.x) * width, (share(point.y, y.ends) - place.y) * height);
    const found = place ? points.filter((point) => distance(point) < NEAR_PIXELS) : [];
    return found.sort((a, b) => distance(a) - distance(b) || b.chosen - a.chosen);
  }
  plot.onpointermove = (event) => {
    const links = near(event).map((point) => element("a", { href: `#trial=${point.trial}` }, point.words));
    plot.style.cursor = links.length ? "pointer" : "";
    if (links.length) pointed.replaceChildren(...links);
  };
  plot.onpointerup = (event) => {
    plot.onpointermove(event);
    if (near(event).length) pointed.firstElementChild.click();
  };
  return { remove };
}
