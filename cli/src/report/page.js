"use strict";
// Zooming and searching. The page is complete without this, and its text is only ever read and set as text.

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const tools = document.getElementById("tools");
const search = tools.querySelector("input");
const matches = (text) => search.value !== "" && text.toLowerCase().includes(search.value.toLowerCase());

function size(amount) {
  const bytes = Math.max(amount, 0);
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${(bytes / 1024 ** power).toFixed(power > 0 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// With enough digits to tell apart two times that differ by `step`.
function duration(seconds, step) {
  const units = [[86400, "days"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${(seconds / length).toFixed(clamp(Math.ceil(-Math.log10(step / length / 4)), 0, 4))} ${unit}`;
}

// Charts over time. Their shapes lie in a square of this side, and all of them show the same part of it.
const SIDE = 1000;
const NARROWEST = 5;
const CAPTION = 0.1;
const view = { from: 0, width: SIDE };
const marks = all("#marks data").map((mark) => ({ seconds: Number(mark.value), label: mark.textContent }));

function shape(name, className, attributes = {}) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries({ class: className, ...attributes }).forEach(([key, value]) => made.setAttribute(key, value));
  return made;
}

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.svg = figure.querySelector("svg");
    this.seconds = Number(figure.dataset.seconds);
    this.bytes = Number(figure.dataset.bytes);
    this.keys = all("li", figure.nextElementSibling);
    // In the legend's order. A layer is drawn from its top edge down to the floor, under the next one.
    this.series = [...all("polyline", figure), ...all("polygon", figure)];
    this.edges = this.series.map((series) => {
      const points = Array.from(series.points, ({ x, y }) => ({ x, bytes: (1 - y / SIDE) * this.bytes }));
      return series.tagName === "polygon" ? points.slice(1, -1) : points;
    });
    this.peaks = this.keys.map((key) => key.querySelector("data").textContent);
    all(".strip, .mark", figure).forEach((fixed) => fixed.remove());
    this.marks = this.svg.appendChild(shape("g", ""));
    this.cursor = this.svg.appendChild(shape("rect", "cursor", { height: SIDE, width: 0 }));
    this.listen();
  }

  listen() {
    const share = (event) => {
      const box = this.svg.getBoundingClientRect();
      return clamp((event.clientX - box.left) / box.width, 0, 1);
    };
    let start = null;
    this.svg.addEventListener("pointerdown", (event) => {
      start = event.button === 0 ? share(event) : null;
      if (event.isTrusted) this.svg.setPointerCapture(event.pointerId);
    });
    this.svg.addEventListener("pointermove", (event) => this.point(share(event), start ?? share(event)));
    this.svg.addEventListener("pointerup", (event) => {
      const [left, right] = [start ?? share(event), share(event)].sort((a, b) => a - b);
      start = null;
      if (right - left > 0.01) zoom(view.from + left * view.width, (right - left) * view.width);
    });
    this.svg.addEventListener("pointercancel", () => (start = null));
    this.svg.addEventListener("pointerleave", () => this.leave());
    this.svg.addEventListener("dblclick", () => zoom(0, SIDE));
  }

  // Puts the values at the pointer in the legend.
  point(share, draggedFrom) {
    this.cursor.setAttribute("x", SIDE * Math.min(share, draggedFrom));
    this.cursor.setAttribute("width", Math.max(2, SIDE * Math.abs(share - draggedFrom)));
    const [x, times] = [view.from + share * view.width, this.edges[0] ?? []];
    if (times.length === 0) return;
    const index = times.reduce((best, at, index) => (Math.abs(at.x - x) < Math.abs(times[best].x - x) ? index : best), 0);
    const time = duration((times[index].x / SIDE) * this.seconds, ((view.width / SIDE) * this.seconds) / 50);
    this.keys.forEach((key, place) => {
      const below = this.series[place].tagName === "polygon" ? (this.edges[place + 1]?.[index].bytes ?? 0) : 0;
      key.querySelector("data").textContent = `${size(this.edges[place][index].bytes - below)} at ${time}`;
    });
  }

  leave() {
    this.cursor.setAttribute("width", 0);
    this.keys.forEach((key, place) => (key.querySelector("data").textContent = this.peaks[place]));
  }

  // The share of the view that lies before a time.
  share(seconds) {
    return (clamp(seconds / this.seconds, 0, 1) * SIDE - view.from) / view.width;
  }

  // A round size above all that is in view, with the lines that lead out of it.
  top(events) {
    const isInView = (at, index, edge) =>
      (edge[index + 1] ?? at).x >= view.from && (edge[index - 1] ?? at).x <= view.from + view.width;
    const heights = this.edges.flatMap((edge) => edge.filter(isInView)).map((at) => at.bytes);
    const most = Math.max(4096, ...heights, ...events.map((event) => Number(event.dataset.bytes)));
    const power = 2 ** Math.floor(Math.log2(most));
    return Math.min(this.bytes, [1, 1.25, 1.5, 2].find((factor) => factor * power >= most) * power);
  }

  draw() {
    const events = all(".events div", this.figure);
    for (const event of events) {
      const share = this.share(Number(event.dataset.seconds));
      const side = share < 0.5 ? `margin-left: ${100 * share}%` : `margin-right: ${100 - 100 * share}%; text-align: right`;
      event.style.cssText = share < 0 || share > 1.001 ? "visibility: hidden" : side;
    }
    const top = view.width < SIDE ? this.top(events.filter((event) => !event.style.visibility)) : this.bytes;
    const [wider, taller] = [SIDE / view.width, this.bytes / top];
    const matrix = [wider, 0, 0, taller, -view.from * wider, SIDE * (1 - taller)];
    this.figure.querySelector(".shapes").setAttribute("transform", `matrix(${matrix})`);
    this.svg.style.overflow = view.width < SIDE ? "hidden" : "";

    all(".sizes span", this.figure).forEach((label, index, { length }) => {
      label.textContent = size(top * (1 - index / (length - 1)));
    });
    all(".times span", this.figure).forEach((label, index, { length }) => {
      const step = ((view.width / SIDE) * this.seconds) / (length - 1);
      label.textContent = duration((view.from / SIDE) * this.seconds + index * step, step);
    });

    const found = this.keys.map((key) => matches(key.querySelector("span").textContent));
    this.keys.forEach((key, place) => key.classList.toggle("found", found[place]));
    this.series.forEach((series, place) => series.classList.toggle("faded", found.includes(true) && !found[place]));
    this.drawMarks();
  }

  // As many as there is room for. Those that are searched for displace the others.
  drawMarks() {
    const found = marks.filter((mark) => matches(mark.label));
    const placed = (found.length > 0 ? found : marks).map((mark) => ({ ...mark, share: this.share(mark.seconds) }));
    const apart = (gap, end) => {
      let last = -Infinity;
      return placed.filter(({ share }) => share >= 0 && share <= end && share - last >= gap && (last = share) >= 0);
    };
    const line = ({ share }) =>
      shape("line", found.length > 0 ? "mark found" : "mark", { x1: SIDE * share, x2: SIDE * share, y2: SIDE });
    const caption = ({ share, label }) => {
      const span = Object.assign(document.createElement("span"), { textContent: label, title: label });
      span.style.cssText = `left: ${100 * Math.min(share, 1 - CAPTION / 2)}%; max-width: ${100 * Math.min(CAPTION, Math.max(1 - share, CAPTION / 2))}%`;
      return span;
    };
    this.marks.replaceChildren(...apart(1 / 64, 1).map(line));
    this.figure.querySelector(".marks")?.replaceChildren(...apart(CAPTION, 1).map(caption));
  }
}

// A process's chart is taken over only once it is opened, since there may be many.
const charts = new Map();

function drawCharts() {
  for (const figure of all("figure").filter((figure) => !figure.closest("details:not([open])"))) {
    if (!charts.has(figure)) charts.set(figure, new Chart(figure));
    charts.get(figure).draw();
  }
}

function zoom(from, width) {
  view.width = clamp(width, NARROWEST, SIDE);
  view.from = clamp(from + (width - view.width) / 2, 0, SIDE - view.width);
  charts.forEach((chart) => chart.leave());
  drawCharts();
}

// Flame graphs. Each frame knows where it starts and how wide it is, in KiB.
const CHARACTER_WIDTH = 7.6;

class Flame {
  constructor(element) {
    this.width = element.querySelector("svg").width.baseVal.value;
    this.frames = all("g", element).map((group) => {
      const [box, text] = [group.querySelector("rect"), group.querySelector("text")];
      const [start, kib, row] = ["fg:x", "fg:w", "y"].map((name) => Number(box.getAttribute(name)));
      const name = group.querySelector("title").textContent.replace(/ \([^(]*\)$/, "");
      return { group, box, text, start, kib, row, name };
    });
    this.root = this.frames.reduce((root, frame) => (frame.row < root.row ? frame : root));
    this.share = element.insertAdjacentElement("afterend", document.createElement("p"));
    this.share.className = "aside matched";
    for (const frame of this.frames) {
      frame.group.tabIndex = 0;
      frame.group.addEventListener("click", () => this.zoom(frame));
      frame.group.addEventListener("keydown", ({ key }) => key === "Enter" && this.zoom(frame));
    }
  }

  zoom(chosen) {
    for (const frame of this.frames) {
      const [left, right] = [frame.start, frame.start + frame.kib].map((at) => clamp((at - chosen.start) / chosen.kib, 0, 1));
      const room = Math.floor(((right - left) * this.width - 6) / CHARACTER_WIDTH);
      frame.group.style.display = right > left ? "" : "none";
      frame.group.classList.toggle("above", frame.row < chosen.row);
      frame.box.setAttribute("x", left * this.width);
      frame.box.setAttribute("width", (right - left) * this.width);
      frame.text.setAttribute("x", left * this.width + 3);
      frame.text.textContent = frame.name.length <= room ? frame.name : room < 3 ? "" : `${frame.name.slice(0, room - 2)}..`;
    }
  }

  // Returns how many frames match. Bytes under several of them count once.
  search() {
    const isFound = (frame) => frame !== this.root && matches(frame.name);
    this.frames.forEach((frame) => frame.group.classList.toggle("found", isFound(frame)));
    const found = this.frames.filter(isFound).sort((a, b) => a.start - b.start);
    let [kib, end] = [0, 0];
    for (const frame of found) {
      kib += Math.max(0, frame.start + frame.kib - Math.max(frame.start, end));
      end = Math.max(end, frame.start + frame.kib);
    }
    const share = Math.round((100 * kib) / this.root.kib);
    this.share.textContent = search.value && `Frames that match hold ${size(1024 * kib)}, ${share}% of this graph.`;
    return found.length;
  }
}

const flames = all(".flame").map((element) => new Flame(element));
const output = tools.querySelector("output");
const hint = output.textContent;

search.addEventListener("input", () => {
  // A call site is found by any of its frames, and a process by its name and command.
  const filter = (selector, text) =>
    all(selector).filter((row) => !(row.hidden = search.value !== "" && !matches(text(row).textContent))).length;
  const counts = {
    "call sites": filter("#sites details, #peak details", (row) => row),
    frames: flames.reduce((sum, flame) => sum + flame.search(), 0),
    processes: filter("details.process", (row) => row.querySelector("summary")),
    marks: marks.filter((mark) => matches(mark.label)).length,
  };
  const found = Object.entries(counts).map(([name, count]) => `${name}: ${count}`);
  output.textContent = search.value === "" ? hint : `Found ${found.join(", ")}`;
  drawCharts();
});

const moves = {
  in: () => zoom(view.from + view.width / 4, view.width / 2),
  out: () => zoom(view.from - view.width / 2, view.width * 2),
  earlier: () => zoom(view.from - view.width / 2, view.width),
  later: () => zoom(view.from + view.width / 2, view.width),
  whole: () => {
    flames.forEach((flame) => flame.zoom(flame.root));
    zoom(0, SIDE);
  },
};
all("button", tools).forEach((button) => button.addEventListener("click", moves[button.name]));
all("details.process").forEach((row) => row.addEventListener("toggle", drawCharts));
drawCharts();
tools.hidden = false;
