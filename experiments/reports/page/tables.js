// Sorting and filtering. A table's state is in the page's address, so it outlasts Back and a reload.

const FEWEST_FILTERED = 2; // rows

// A number with or without a unit, or else the text. So "8 GiB or more" comes after every number.
function sortKey(text) {
  const [, number, unit] = text.match(/^(-?[\d,]*\.?\d+) ?([KMGT]iB)?(?: uncapped)?$/) ?? [];
  return number === undefined ? text : Number(number.replaceAll(",", "")) * (UNITS[unit] ?? 1);
}

function compareKeys(a, b) {
  if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
  return typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true });
}

// KEY=VALUE must be one of the row's settings. Any other word may stand anywhere in the row.
function matches(row, word) {
  if (word.includes("=")) return ` ${row.dataset.settings} `.toLowerCase().includes(` ${word} `);
  return [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(word));
}

class SortedTable {
  constructor(table) {
    this.table = table;
    this.rows = [...table.tBodies[0].rows];
    this.heads = [...table.tHead.rows[0].cells];
    this.heads.forEach((head, column) => {
      const sort = () => this.change("sort", head.ariaSort === "ascending" ? -column - 1 : column + 1);
      head.replaceChildren(element("button", { onclick: sort }, head.textContent));
    });
    this.input = element("input", { type: "search", placeholder: "words, such as fits, OOM or KEY=VALUE" });
    this.input.oninput = () => this.change("filter", this.input.value);
    this.count = element("span", { className: "quiet", ariaLive: "polite" });
    if (table.matches(".trials") && this.rows.length >= FEWEST_FILTERED) {
      table.parentElement.before(
        element("p", { className: "filter" }, element("label", {}, "Filter ", this.input), " ", this.count),
      );
    }
    table.onclick = ({ target }) => {
      if (!target.closest("a") && getSelection().isCollapsed) target.closest("tbody tr")?.querySelector("a")?.click();
    };
  }

  change(what, value) {
    const state = addressState();
    state.set(`${this.table.id}.${what}`, value);
    setAddress(state, { isStep: false });
    this.show(state);
  }

  show(state) {
    const [sort, filter] = [Number(state.get(`${this.table.id}.sort`)), state.get(`${this.table.id}.filter`) ?? ""];
    const column = Math.abs(sort) - 1;
    this.heads.forEach(
      (head, index) => (head.ariaSort = index !== column ? null : sort > 0 ? "ascending" : "descending"),
    );
    const keyed = this.rows.map((row) => ({ row, key: sortKey(row.cells[column]?.textContent.trim() ?? "") }));
    keyed.sort((a, b) => (a.key === "") - (b.key === "") || Math.sign(sort) * compareKeys(a.key, b.key));
    const order = keyed.map(({ row }) => row);
    if (order.some((row, index) => row.sectionRowIndex !== index)) this.table.tBodies[0].append(...order);
    const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of this.rows) row.hidden = !words.every((word) => matches(row, word));
    this.input.value = filter;
    this.count.textContent = words.length
      ? `${this.rows.filter((row) => !row.hidden).length} of ${this.rows.length}`
      : "";
  }
}
