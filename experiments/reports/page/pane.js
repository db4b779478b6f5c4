// One of a memory view's two plots. Bokeh has the axes, the zooming and the marks, and shows the raster as an image.

const REDRAW_AFTER_MS = 60; // until then a zoom only stretches the last image
const PHASE_PIXELS = 7; // for each letter of a phase's name

class Pane {
  // `fill` paints a raster. The memory view hears of the pointer.
  constructor(memory, holder, { name, topBytes, fill }) {
    Object.assign(this, { memory, holder, topBytes, fill });
    this.unit = topBytes >= UNITS.GiB ? "GiB" : "MiB";
    this.scale = UNITS[this.unit];
    const top = topBytes / this.scale;
    this.range = new Bokeh.Range1d({ start: 0, end: top, bounds: [0, top], min_interval: 4096 / this.scale });
    const end = memory.blocks.events * 1.02; // the failed request is the last event, and its mark needs room
    this.events = new Bokeh.Range1d({ start: 0, end, bounds: [0, end], min_interval: Math.min(10, end) });
    this.figure = themedFigure({
      height: innerHeight > 800 && innerWidth > 700 ? 290 : 225,
      min_border_left: 58,
      x_range: this.events,
      y_range: this.range,
      y_axis_label: `${name}, ${this.unit}`,
    });
    // On a touch screen a drag has to scroll the page.
    if (!matchMedia("(pointer: coarse)").matches) {
      const box = new Bokeh.BoxZoomTool({ dimensions: "auto" });
      const wheel = new Bokeh.WheelZoomTool({ dimensions: "width", maintain_focus: false, speed: 1 / 300 });
      this.figure.add_tools(box, wheel);
      this.figure.toolbar.setv({ active_drag: box, active_scroll: wheel });
    }
    const fields = (...names) => Object.fromEntries(names.map((field) => [field, { field }]));
    this.image = new Bokeh.ColumnDataSource({ data: { image: [], x: [], y: [], dw: [], dh: [] } });
    this.figure.image_rgba({ ...fields("image", "x", "y", "dw", "dh"), source: this.image });
    this.phases = new Bokeh.ColumnDataSource({ data: { x: [], y: [], text: [] } });
    const ink = themeColour("ink");
    this.edges = new Bokeh.ColumnDataSource({ data: { x: [] } });
    this.figure.vspan({ field: "x" }, { source: this.edges, line_color: ink, line_dash: "dotted", line_alpha: 0.6 });
    const style = {
      text_color: ink,
      text_font: "sans-serif",
      text_font_size: "11px",
      text_baseline: "top",
      x_offset: 3,
      y_offset: 1,
    };
    this.figure.text({ ...fields("x", "y", "text"), source: this.phases, ...style });
  }

  async show() {
    this.shown = await showPlot(this.figure, this.holder);
    this.view = this.shown.view;
    const later = () => {
      clearTimeout(this.timer);
      this.holder.ariaBusy = "true";
      this.timer = setTimeout(() => this.redraw(), REDRAW_AFTER_MS);
    };
    for (const changing of [this.range, this.events, this.figure.properties.inner_width]) {
      changing.change.connect(later);
    }
    let pressed;
    this.holder.onpointerdown = (event) => (pressed = event);
    this.holder.onpointermove = (event) => event.buttons || this.memory.point(this.blockAt(event));
    this.holder.onpointerup = (event) => {
      if (!pressed || Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY) > 4) return;
      const block = this.blockAt(event);
      this.memory.point(block);
      if (block === this.memory.pointed) this.memory.pickPointed();
    };
    this.redraw();
  }

  remove() {
    clearTimeout(this.timer);
    this.shown.remove();
  }

  zoomTo(lowBytes, highBytes) {
    this.range.setv({
      start: Math.max(lowBytes, 0) / this.scale,
      end: Math.min(highBytes, this.topBytes) / this.scale,
    });
  }

  blockAt(event) {
    const place = placeIn(this.view, event);
    const within = (range, share) => range.start + share * (range.end - range.start);
    return place ? this.raster.at(within(this.events, place.x), within(this.range, place.y) * this.scale) : null;
  }

  redraw() {
    const { width, height } = this.view.frame.bbox;
    const columns = new Columns(this.memory.blocks, this.events, width);
    const rows = Math.max(Math.round(height), 1);
    this.raster = new Raster(columns, rows, this.range.start * this.scale, this.range.end * this.scale);
    this.fill(this.raster);
    this.recolour();
    this.namePhases(width);
    this.holder.ariaBusy = "false";
  }

  recolour() {
    if (!this.raster) return;
    const { columns, rows, lowBytes, highBytes } = this.raster;
    const pixels = this.raster.pixels((block) => this.memory.pixelOf(block));
    this.image.data = {
      image: [Bokeh.require("core/util/ndarray").ndarray(pixels, { dtype: "uint32", shape: [rows, columns.count] })],
      x: [columns.first],
      dw: [columns.last - columns.first],
      y: [lowBytes / this.scale],
      dh: [(highBytes - lowBytes) / this.scale],
    };
  }

  // The longest in view first, and then each that there is room for.
  namePhases(width) {
    const { start, end } = this.events;
    const inView = this.memory.blocks.phases.flatMap(([first, name], index, all) => {
      const [from, to, text] = [Math.max(first, start), Math.min(all[index + 1]?.[0] ?? end, end), name.slice(0, 24)];
      return from < to
        ? { from, to, text, textEnd: from + ((text.length + 1) * PHASE_PIXELS * (end - start)) / width }
        : [];
    });
    const named = [];
    for (const phase of inView.sort((a, b) => b.to - b.from - (a.to - a.from))) {
      const isClear = named.every((other) => other.textEnd <= phase.from || phase.textEnd <= other.from);
      if (isClear && phase.textEnd <= end) named.push(phase);
    }
    this.edges.data = { x: named.flatMap((each) => [each.from, each.to]).filter((x) => start < x && x < end) };
    this.phases.data = {
      x: named.map((each) => each.from),
      y: named.map(() => this.range.end),
      text: named.map((each) => each.text),
    };
  }
}
