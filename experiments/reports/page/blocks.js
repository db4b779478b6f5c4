// A trial's blocks, from what `memory_data.py` wrote. A block is live just after the events from `made` up to `freed`.

class Blocks {
  constructor(data) {
    Object.assign(this, data);
    const { after, lifetime, sort, place } = data.blocks;
    this.count = after.length;
    [this.made, this.freed, this.line, this.kind] = [0, 0, 0, 0].map(() => new Int32Array(this.count));
    [this.bytes, this.place] = [0, 0].map(() => new Float64Array(this.count));
    [this.lineBytes, this.lineArea] = [0, 0].map(() => new Float64Array(this.lines.length));
    this.live = new Float64Array(this.events + 1); // after each event
    for (let block = 0, event = 0; block < this.count; block++) {
      this.made[block] = event += after[block];
      this.freed[block] = event + lifetime[block];
      this.bytes[block] = data.sorts.bytes[sort[block]];
      this.line[block] = data.sorts.line[sort[block]];
      this.kind[block] = data.sorts.kind[sort[block]];
      this.place[block] = data.places[place[block]];
      this.lineBytes[this.line[block]] += this.bytes[block];
      this.lineArea[this.line[block]] += this.bytes[block] * lifetime[block];
      this.live[event] += this.bytes[block];
      this.live[this.freed[block]] -= this.bytes[block];
    }
    for (let event = 1; event < this.events; event++) this.live[event] += this.live[event - 1];
    this.blocks = null;
  }

  // The order in which they are stacked: by `rankOf`, and then as they were made.
  stacked(rankOf, ranks) {
    const next = new Int32Array(ranks + 1);
    for (let block = 0; block < this.count; block++) next[rankOf(block) + 1]++;
    for (let rank = 1; rank <= ranks; rank++) next[rank] += next[rank - 1];
    const order = new Int32Array(this.count);
    for (let block = 0; block < this.count; block++) order[next[rankOf(block)]++] = block;
    return order;
  }

  // Every line, by what it holds at the moment. One that holds little then can still weigh much over the whole run.
  linesAt(moment) {
    const held = new Set(moment.holdings.map((each) => each.line));
    const idle = [...this.lines.keys()]
      .filter((line) => !held.has(line))
      .map((line) => ({ line, bytes: 0, blocks: 0 }));
    const weighed = (each) => ({ ...each, weight: Math.max(each.bytes, this.lineArea[each.line] / this.events) });
    return [...moment.holdings, ...idle].map(weighed).sort((a, b) => b.bytes - a.bytes || b.weight - a.weight);
  }

  // The lines whose bytes live longest go lowest, where they do not push the others up and down.
  stackedByLine() {
    const lifetime = (line) =>
      (this.steady[line] ? this.events : 0) + (this.lineArea[line] / this.lineBytes[line] || 0);
    const ranks = [];
    [...this.lines.keys()].sort((a, b) => lifetime(b) - lifetime(a)).forEach((line, rank) => (ranks[line] = rank));
    return this.stacked((block) => ranks[this.line[block]], ranks.length);
  }

  // Those that are live just after this event, in the given order.
  liveAfter(event, order) {
    return order.filter((block) => this.made[block] <= event && event < this.freed[block]);
  }

  // The lowest and the highest place of the blocks of at least this size that do not stay.
  changingPlaces(leastBytes) {
    let [low, high] = [Infinity, 0];
    for (let block = 0; block < this.count; block++) {
      if (this.steady[this.line[block]] || this.bytes[block] < leastBytes) continue;
      low = Math.min(low, this.place[block]);
      high = Math.max(high, this.place[block] + this.bytes[block]);
    }
    return [low, high];
  }

  // The highest mark of a moment. A failure is seen against the cap.
  topAt({ live, request }) {
    return request ? Math.max(live + request, Math.min(this.cap, this.top)) : live;
  }

  leftOutAfter(event) {
    return this.leftOut?.[Math.floor((event * this.leftOut.length) / this.events)] ?? 0;
  }

  // Such as "event 1,200, in prefill".
  when(event) {
    const phase = this.phases.findLast(([start]) => start <= event)?.[1];
    return `event ${formatCount(event)}${phase ? `, in ${phase}` : ""}`;
  }

  describe(block) {
    const [made, freed] = [this.made[block], this.freed[block]];
    const start = made < this.startEvents ? "Made before the recording" : `Made at ${this.when(made)}`;
    const end = freed < this.events ? `freed at ${this.when(freed)}` : "still live at the end";
    const lifetime = `${formatCount(freed - made)} event${freed - made === 1 ? "" : "s"}`;
    return [
      element("b", {}, formatBytes(this.bytes[block])),
      ` of ${this.kinds[this.kind[block]].name}, from `,
      element("code", {}, this.lines[this.line[block]]),
      element("br"),
      `${start}; ${end}. It lives for ${lifetime}.`,
    ];
  }
}
