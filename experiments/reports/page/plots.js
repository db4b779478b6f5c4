// Bokeh, loaded when the first plot needs it, and a figure in the page's colours.

let bokehLoaded;

function loadBokeh() {
  bokehLoaded ??= unpack(document.getElementById("library")).then((text) => {
    document.head.append(element("script", { text }));
    Bokeh.set_log_level("warn");
  });
  return bokehLoaded;
}

function themedFigure(options) {
  const [ink, rule] = [themeColour("quiet"), themeColour("rule")];
  const figure = Bokeh.Plotting.figure({
    sizing_mode: "stretch_width",
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: rule,
    toolbar_location: null,
    context_menu: null,
    tools: [],
    ...options,
  });
  for (const axis of [...figure.xaxes, ...figure.yaxes]) {
    axis.setv({ axis_line_color: rule, major_tick_line_color: rule, minor_tick_line_color: null });
    axis.setv({ axis_label_text_color: ink, major_label_text_color: ink, axis_label_text_font_style: "normal" });
    axis.setv({ axis_label_text_font_size: "12px", axis_label_standoff: 4 });
    axis.setv({ axis_label_text_font: "sans-serif", major_label_text_font: "sans-serif" });
    axis.formatter = new Bokeh.NumeralTickFormatter({ format: "0,0.[000000]" });
  }
  for (const grid of [...figure.xgrids, ...figure.ygrids]) grid.grid_line_color = null;
  return figure;
}

// Gives the figure's view, and a way to remove it. Bokeh would otherwise keep it, and with it all of a trial's blocks.
async function showPlot(figure, holder) {
  const ofBokeh = new Bokeh.Document({ roots: [figure] });
  const views = await Bokeh.embed.add_document_standalone(ofBokeh, holder);
  await views.get_one(figure).ready;
  const remove = () => {
    views.clear();
    Bokeh.documents.splice(Bokeh.documents.indexOf(ofBokeh), 1);
  };
  return { view: views.get_one(figure), remove };
}

// Where a pointer's event is within a plot's frame, from 0 to 1 rightwards and upwards. Null if it is outside.
function placeIn(view, event) {
  const outer = view.el.getBoundingClientRect();
  const { left, bottom, width, height } = view.frame.bbox;
  const [x, y] = [(event.clientX - outer.left - left) / width, (outer.top + bottom - event.clientY) / height];
  return x >= 0 && x < 1 && y >= 0 && y < 1 ? { x, y } : null;
}
