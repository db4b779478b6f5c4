// What a memory view says of one moment: what is live by kind, the gaps, and the lines that hold memory.

const STEADY_AT_FIRST = 4; // lines

class MomentTables {
  constructor(memory) {
    this.memory = memory;
    this.blocks = memory.blocks;
  }

  show(moment) {
    const { blocks } = this;
    const named = (colour, text) => [element("span", { className: "named" }, swatch(colour), text), " "];
    const kinds = blocks.kinds.flatMap(({ name, colour }, kind) =>
      blocks.sorts.kind.includes(kind) ? named(colour, `${name} ${formatBytes(moment.byKind[kind])}`) : [],
    );
    const free = moment.free ? named("var(--free)", `reserved but free ${formatBytes(moment.free)}`) : [];
    const cap = blocks.cap ? element("span", { className: "named" }, `- - cap ${formatBytes(blocks.cap)}`) : "";
    const mark = moment.request ? `\u2715 A request for ${formatBytes(moment.request)} fails` : "\u25bc The peak is";
    const headline = `${mark} at ${blocks.when(moment.event)}, with ${formatBytes(moment.live)} live: `;
    const byKind = element("span", { className: "by-kind" }, ...kinds);
    const asker = moment.request
      ? element("div", {}, "The request is from ", element("code", {}, moment.requestedAt))
      : "";
    this.memory.part(".kinds").replaceChildren(element("b", {}, headline), byKind, ...free, cap, asker);
    this.showGaps(moment);
    this.showHoldings(moment, false);
  }

  showGaps({ name, live, request, free, gaps }) {
    gaps = gaps.filter((gap, rank) => rank === 0 || gap.bytes >= request / 100);
    const side = (words, block) => element("div", {}, `${words}: ${block?.words ?? "none, the reserved range ends"}`);
    const rows = gaps.map((gap) => {
      const button = element("button", { onclick: () => this.memory.showGap(gap) }, formatBytes(gap.bytes));
      return element(
        "tr",
        {},
        element("td", {}, button),
        element("td", {}, side("above", gap.above), side("below", gap.below)),
      );
    });
    const matter = request > 0 && gaps.length > 0 && this.memory.holder.dataset.verdict === "fragmentation";
    this.memory.part(".gaps").hidden = !matter;
    this.memory.part(".gaps h3").textContent = `The largest gaps at ${name}`;
    const unreserved = this.blocks.cap - live - free;
    const room = unreserved >= UNITS.MiB ? `, and the cap has room for ${formatBytes(unreserved)} more` : "";
    this.memory.part(".gaps p").textContent = [
      `The request needs ${formatBytes(request)} in one piece. ${formatBytes(free)} is reserved but free${room}.`,
      gaps[0]?.bytes >= request ? "A gap that is large enough belongs to another stream or to a private pool." : "",
      this.blocks.hasSegments
        ? ""
        : "This trace has no segments, so its gaps are worked out from the blocks' addresses.",
      "The map marks these gaps in red. Click one to see it, with its neighbours.",
    ].join(" ");
    this.memory.part(".gaps tbody").replaceChildren(...rows);
    this.memory.markGaps(matter ? gaps : []);
  }

  // What comes and goes is listed first, since that is what a change of the job can move.
  showHoldings(moment, isAll) {
    const { blocks } = this;
    const all = blocks.linesAt(moment);
    const [changing, steady] = [false, true].map((isSteady) =>
      all.filter((each) => blocks.steady[each.line] === isSteady),
    );
    const heaviest = changing.reduce((most, each) => Math.max(most, each.weight), 0);
    const matters = (each, rank) => rank < COLOURS.lines.length && each.weight >= heaviest / 1000;
    const rowOf = ({ line, bytes, blocks: count }) => {
      const button = element(
        "button",
        { onclick: () => this.memory.pick(line), ariaPressed: line === this.memory.picked },
        blocks.lines[line],
      );
      button.prepend(swatch(this.memory.lineColour(line)));
      return element(
        "tr",
        {},
        ...[formatBytes(bytes), formatCount(count), button].map((cell) => element("td", {}, cell)),
      );
    };
    const above = (isAll ? changing : changing.filter(matters)).map(rowOf);
    const below = (isAll ? steady : steady.slice(0, STEADY_AT_FIRST)).map(rowOf);
    const between = below.length
      ? [element("tr", {}, element("th", { colSpan: 3 }, "These stay nearly throughout"))]
      : [];
    this.memory.part(".holdings h3").textContent = `The lines that hold memory at ${moment.name}`;
    this.memory.part(".holdings tbody").replaceChildren(...above, ...between, ...below);
    const more = {
      hidden: above.length + below.length === all.length,
      textContent: `Show all ${formatCount(all.length)} lines`,
    };
    Object.assign(this.memory.part(".more"), more, { onclick: () => this.showHoldings(moment, true) });
  }
}
