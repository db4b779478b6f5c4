// A trial's memory view: live memory over time, the map of addresses, and the tables of one moment.

const CLOSE_UP_EVENTS = 200;
const MARGIN = 1.1; // above the highest mark, for the phases' names

// Colours for the lines that weigh most. Trials side by side share them.
function lineColours(trials) {
  const largest = trials.flatMap((blocks) =>
    blocks.linesAt(blocks.moments.at(-1)).map((each) => ({ ...each, blocks })),
  );
  const [colours, changing] = [new Map(), [...COLOURS.lines]];
  let steady = 0;
  for (const { line, blocks } of largest.sort((a, b) => b.weight - a.weight)) {
    if (colours.has(blocks.lines[line])) continue;
    const colour = blocks.steady[line] ? COLOURS.steady[steady++ % COLOURS.steady.length] : changing.shift();
    colours.set(blocks.lines[line], colour ?? COLOURS.other);
  }
  return colours;
}

class MemoryView {
  // Those in `together` have the same scale of memory, colours and picked line.
  static async showAll(holders) {
    const unpacked = holders.map(async (holder) => new Blocks(JSON.parse(await unpack(holder.firstElementChild))));
    const [trials] = await Promise.all([Promise.all(unpacked), loadBokeh()]);
    const [top, span] = ["top", "span"].map((size) => Math.max(...trials.map((each) => each[size])));
    const together = { views: [], colours: lineColours(trials), top, span };
    together.views = holders.map((holder, index) => new MemoryView(holder, trials[index], together));
    await Promise.all(together.views.flatMap((view) => view.panes.map((pane) => pane.show())));
    return together.views;
  }

  constructor(holder, blocks, together) {
    Object.assign(this, { holder, blocks, together, pointed: NOTHING, marked: new Set(), picked: null });
    holder.replaceChildren(holder.firstElementChild, document.getElementById("memory-view").content.cloneNode(true));
    const stack = (raster) => raster.stack(blocks, this.order);
    const place = (raster) => raster.place(blocks);
    this.live = new Pane(this, this.part(".live"), { name: "live", topBytes: together.top * MARGIN, fill: stack });
    this.map = new Pane(this, this.part(".addresses"), {
      name: "addresses",
      topBytes: together.span * MARGIN,
      fill: place,
    });
    this.panes = [this.live, this.map];
    this.range = this.live.events;
    for (const [from, to] of [this.panes, this.panes.toReversed()]) {
      from.events.change.connect(() => to.events.setv({ start: from.events.start, end: from.events.end }));
    }
    this.map.figure.xaxes[0].axis_label = "allocator events";
    this.part(".sparse").hidden = !blocks.sparse;
    this.tables = new MomentTables(this);
    this.addMarks();
    this.addControls();
    this.colourBy("line");
    this.showMoment(blocks.moments.at(-1));
    this.part(".pointed").append("Point at a block to see its size, its lifetime and the line that made it.");
  }

  part(selector) {
    return this.holder.querySelector(selector);
  }

  remove() {
    for (const pane of this.panes) pane.remove();
  }

  addMarks() {
    const { figure, scale } = this.live;
    const [ink, failed] = [themeColour("ink"), themeColour("failed")];
    if (this.blocks.cap) figure.hspan([this.blocks.cap / scale], { line_color: ink, line_dash: "dashed" });
    for (const { event, live, request } of this.blocks.moments) {
      const [x, low, high] = [[event + 0.5], [live / scale], [(live + request) / scale]];
      if (request) figure.segment({ x0: x, x1: x, y0: low, y1: high, line_color: failed, line_width: 4 });
      const style = request
        ? { marker: "x", line_color: failed, line_width: 3 }
        : { marker: "inverted_triangle", color: ink };
      figure.scatter({ x, y: high, size: 9, ...style });
    }
    this.gapMarks = new Bokeh.ColumnDataSource({ data: { x0: [], y0: [], y1: [] } });
    const [x0, y0, y1] = ["x0", "y0", "y1"].map((field) => ({ field }));
    this.map.figure.segment({ x0, x1: x0, y0, y1, source: this.gapMarks, line_color: failed, line_width: 7 });
  }

  addControls() {
    for (const moment of this.blocks.moments) {
      const name = moment.request ? "Failed request" : "Peak";
      this.part(".jumps").append(element("button", { onclick: () => this.jumpTo(moment) }, name));
    }
    const actions = {
      whole: () => this.showWhole(),
      changing: () => this.showChanging(),
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      ArrowLeft: () => this.move(-0.1),
      ArrowRight: () => this.move(0.1),
      ArrowUp: (pane) => this.step(pane, 1),
      ArrowDown: (pane) => this.step(pane, -1),
      Enter: () => this.pickPointed(),
    };
    for (const button of this.holder.querySelectorAll("[data-do]")) button.onclick = actions[button.dataset.do];
    for (const pane of this.panes) {
      pane.holder.onkeydown = (event) => {
        if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
        event.preventDefault();
        actions[event.key](pane);
      };
    }
    this.part(".colouring").onchange = ({ target }) =>
      this.together.views.forEach((view) => view.colourBy(target.value));
  }

  // Colours.

  lineColour(line) {
    return this.together.colours.get(this.blocks.lines[line]) ?? COLOURS.other;
  }

  colourBy(what) {
    const { blocks } = this;
    const colours =
      what === "kind" ? blocks.kinds.map((kind) => kind.colour) : blocks.lines.map((_, line) => this.lineColour(line));
    this.part(".colouring").value = this.holder.dataset.colouring = what;
    this.groups = blocks[what];
    this.order =
      what === "kind" ? blocks.stacked((block) => blocks.kind[block], blocks.kinds.length) : blocks.stackedByLine();
    [this.full, this.faint] = [255, 45].map((alpha) => colours.map((colour) => pixelOf(colour, alpha)));
    this.others = { [NOTHING]: 0, [FREE]: pixelOf(themeColour("free")), [LEFT_OUT]: pixelOf(themeColour("rule")) };
    this.ink = pixelOf(themeColour("ink"));
    for (const pane of this.panes) if (pane.view) pane.redraw();
  }

  pixelOf(block) {
    if (block < 0) return this.others[block];
    if (block === this.pointed || this.marked.has(this.blocks.made[block])) return this.ink;
    const isFaint = this.picked !== null && this.blocks.line[block] !== this.picked;
    return (isFaint ? this.faint : this.full)[this.groups[block]];
  }

  recolour() {
    for (const pane of this.panes) pane.recolour();
  }

  // Pointing and picking.

  point(block) {
    if (block === null || block === NOTHING || block === this.pointed) return;
    const words = {
      [FREE]: ["Reserved by the allocator, but free."],
      [LEFT_OUT]: ["Blocks that this view leaves out."],
    };
    this.part(".pointed").replaceChildren(...(words[block] ?? this.blocks.describe(block)));
    this.pointed = block;
    this.recolour();
  }

  // To the next block above or below, at the moment if that is in view, and otherwise in the middle of the plot.
  step(pane, direction) {
    const { blocks, range, moment } = this;
    const isInView = range.start <= moment.event && moment.event < range.end;
    const live = blocks.liveAfter(isInView ? moment.event : Math.floor((range.start + range.end) / 2), this.order);
    if (pane === this.map) live.sort((a, b) => blocks.place[a] - blocks.place[b]);
    const at = live.indexOf(this.pointed);
    this.point((at < 0 ? live.at(direction > 0 ? 0 : -1) : live[at + direction]) ?? null);
  }

  pickPointed() {
    if (this.pointed >= 0) this.pick(this.blocks.line[this.pointed]);
  }

  // Or lets it go, if it is picked already.
  pick(line) {
    const name = line === this.picked ? null : this.blocks.lines[line];
    for (const view of this.together.views) {
      view.picked = name === null ? null : view.blocks.lines.indexOf(name);
      for (const button of view.holder.querySelectorAll(".holdings td button"))
        button.ariaPressed = button.textContent === name;
      view.recolour();
    }
  }

  // Zooming.

  showEvents(middle, length) {
    const end = this.range.bounds[1];
    length = Math.min(Math.max(length, this.range.min_interval), end);
    const start = Math.min(Math.max(middle - length / 2, 0), end - length);
    this.range.setv({ start, end: start + length });
  }

  showWhole() {
    this.marked.clear();
    this.recolour();
    this.showEvents(0, Infinity);
    for (const pane of this.panes) pane.zoomTo(0, Infinity);
  }

  showChanging() {
    const floor = this.moment.holdings.reduce((sum, each) => sum + (this.blocks.steady[each.line] ? each.bytes : 0), 0);
    const top = Math.max(...this.blocks.moments.map((moment) => this.blocks.topAt(moment)));
    this.showWhole();
    this.zoomLive(floor, top);
    const [low, high] = this.blocks.changingPlaces((top - floor) / 100);
    if (low < high) this.map.zoomTo(low, high + (MARGIN - 1) * (high - low));
  }

  zoomLive(floor, top) {
    const margin = 0.15 * Math.max(top - floor, top / 100);
    this.live.zoomTo(floor - margin, top + margin);
  }

  // About the moment if that is in view, so that it stays there.
  zoom(factor) {
    const { start, end } = this.range;
    const about = start <= this.moment.event && this.moment.event < end ? this.moment.event : (start + end) / 2;
    this.showEvents(about + ((start + end) / 2 - about) * factor, (end - start) * factor);
  }

  move(share) {
    const { start, end } = this.range;
    this.showEvents((start + end) / 2 + share * (end - start), end - start);
  }

  // A close-up, without the blocks at the bottom of the stack that stay as they are throughout it.
  jumpTo(moment) {
    const { blocks, range } = this;
    this.showEvents(moment.event, Math.min(CLOSE_UP_EVENTS, blocks.events / 3));
    range.setv({ end: Math.min(range.end, blocks.events + 0.03 * (range.end - range.start)) });
    let floor = 0;
    for (const block of blocks.liveAfter(moment.event, this.order)) {
      if (blocks.made[block] > range.start || blocks.freed[block] < Math.min(range.end, moment.event + 1)) break;
      floor += blocks.bytes[block];
    }
    this.zoomLive(floor, blocks.topAt(moment));
    this.map.zoomTo(0, Infinity);
    this.showMoment(moment);
  }

  showMoment(moment) {
    this.moment = moment;
    this.tables.show(moment);
  }

  markGaps(gaps) {
    this.gapMarks.data = {
      x0: gaps.map(() => this.moment.event + 0.5),
      y0: gaps.map((gap) => gap.place / this.map.scale),
      y1: gaps.map((gap) => (gap.place + gap.bytes) / this.map.scale),
    };
  }

  showGap({ place, bytes, below, above }) {
    this.marked = new Set([below?.made, above?.made]);
    this.showEvents(0, Infinity);
    this.map.zoomTo(place - bytes, place + 2 * bytes);
    this.map.holder.scrollIntoView({ block: "nearest" });
    this.recolour();
  }
}
