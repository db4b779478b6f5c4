// Finds the block at each pixel of a plot. A shape for each block would be too slow for a million of them.
// Each column shows one true moment: the event with the most live among those that the column covers.

const [NOTHING, FREE, LEFT_OUT] = [-1, -2, -3]; // in place of a block

class Columns {
  constructor(blocks, range, most) {
    this.first = Math.min(Math.max(Math.floor(range.start), 0), blocks.events - 1);
    this.last = Math.max(Math.min(Math.ceil(range.end), blocks.events), this.first + 1);
    const length = this.last - this.first;
    this.count = Math.max(Math.min(length, Math.floor(most)), 1);
    this.events = new Int32Array(this.count);
    this.next = new Int32Array(length + 1).fill(this.count); // for each event, the first column that is not before it
    for (let column = 0, event = this.first, filled = 0; column < this.count; column++) {
      let fullest = event;
      for (const stop = this.first + Math.floor(((column + 1) * length) / this.count); event < stop; event++) {
        if (blocks.live[event] > blocks.live[fullest]) fullest = event;
      }
      this.events[column] = fullest;
      this.next.fill(column, filled, (filled = fullest + 1 - this.first));
    }
  }

  from(event) {
    return this.next[Math.min(Math.max(event, this.first), this.last) - this.first];
  }
}

class Raster {
  constructor(columns, rows, lowBytes, highBytes) {
    Object.assign(this, { columns, rows, lowBytes, highBytes });
    this.rowsPerByte = rows / (highBytes - lowBytes);
    this.cells = new Int32Array(columns.count * rows).fill(NOTHING); // column by column, from the bottom
  }

  // The first row whose middle is not below this many bytes.
  rowOf(bytes) {
    return Math.min(Math.max(Math.ceil((bytes - this.lowBytes) * this.rowsPerByte - 0.5), 0), this.rows);
  }

  paint(column, firstRow, lastRow, block) {
    for (let row = firstRow; row < lastRow; row++) this.cells[column * this.rows + row] = block;
  }

  at(event, bytes) {
    const { first, last, count } = this.columns;
    const column = Math.floor(((event - first) * count) / (last - first));
    const row = Math.floor((bytes - this.lowBytes) * this.rowsPerByte);
    return column >= 0 && column < count && row >= 0 && row < this.rows
      ? this.cells[column * this.rows + row]
      : NOTHING;
  }

  // Blocks on top of each other in the given order, in front of what is reserved.
  stack(blocks, order) {
    const { columns } = this;
    const heights = new Float64Array(columns.count);
    let [reserved, next] = [0, 0];
    columns.events.forEach((event, column) => {
      for (; blocks.reserves[next]?.[0] <= event; next++) reserved += blocks.reserves[next][2];
      this.paint(column, 0, this.rowOf(reserved), FREE);
      this.paint(column, 0, this.rowOf(blocks.live[event] + blocks.leftOutAfter(event)), LEFT_OUT);
    });
    for (let index = 0; index < order.length; index++) {
      const block = order[index];
      for (
        let column = columns.from(blocks.made[block]), stop = columns.from(blocks.freed[block]);
        column < stop;
        column++
      ) {
        this.paint(column, this.rowOf(heights[column]), this.rowOf((heights[column] += blocks.bytes[block])), block);
      }
    }
  }

  // Blocks at their addresses, in front of what is reserved.
  place(blocks) {
    const { columns } = this;
    const held = new Int32Array(this.rows).fill(NOTHING);
    let next = 0;
    columns.events.forEach((event, column) => {
      for (; blocks.reserves[next]?.[0] <= event; next++) {
        const [, place, bytes] = blocks.reserves[next];
        held.fill(bytes > 0 ? FREE : NOTHING, this.rowOf(place), this.rowOf(place + Math.abs(bytes)));
      }
      this.cells.set(held, column * this.rows);
    });
    for (let block = 0; block < blocks.count; block++) {
      const [firstRow, lastRow] = [
        this.rowOf(blocks.place[block]),
        this.rowOf(blocks.place[block] + blocks.bytes[block]),
      ];
      const stop = firstRow < lastRow ? columns.from(blocks.freed[block]) : 0;
      for (let column = columns.from(blocks.made[block]); column < stop; column++)
        this.paint(column, firstRow, lastRow, block);
    }
  }

  // RGBA pixels, row by row. A block that is tall enough gets a darker lower edge, which parts it from the next.
  pixels(colourOf) {
    const { cells, rows } = this;
    const width = this.columns.count;
    const image = new Uint32Array(cells.length);
    for (let column = 0; column < width; column++) {
      for (let row = 0, end; row < rows; row = end) {
        const block = cells[column * rows + row];
        for (end = row + 1; end < rows && cells[column * rows + end] === block;) end++;
        const colour = colourOf(block);
        for (let each = row; each < end; each++) image[each * width + column] = colour;
        if (block >= 0 && end - row >= 4) image[row * width + column] = colour - ((colour >>> 2) & 0x3f3f3f);
      }
    }
    return image;
  }
}

// A colour such as "#ff8000", as a pixel.
function pixelOf(colour, alpha = 255) {
  const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  return (red | (green << 8) | (blue << 16) | (alpha << 24)) >>> 0;
}
