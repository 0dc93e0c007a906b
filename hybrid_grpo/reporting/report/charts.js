// Curves and stacked bars over the steps, with the values under the pointer in the legend.
// A point is [step, value], or [step, mean, lowest, highest] if it stands for several steps.

const COLOURS = 10;
const MARGIN = { left: 40, right: 18, top: 10, bottom: 22 };
const colourOf = (index) => `c${index % COLOURS}`;
const swatch = (index, kind = "") => html("i", { class: `swatch ${colourOf(index)} ${kind}` });
const lowOf = (point) => point[2] ?? point[1];
const highOf = (point) => point[3] ?? point[1];

// Round values from at most `low` to at least `high`.
function ticks(low, high, count, whole) {
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = high ? [Math.min(0, high), Math.max(0, high)] : [0, 1];
  const rough = high / count - low / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough * 0.999), whole ? 1 : 0);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

// Powers of ten from at most `low` to at least `high`.
function powerTicks(low, high) {
  const first = Math.floor(Math.log10(low));
  return ticks(first, Math.max(Math.ceil(Math.log10(high)), first + 1), 4, true).map((power) => 10 ** power);
}

// Labels with every digit that the ticks have, so that no two are the same.
function tickLabels(levels) {
  const largest = Math.max(...levels.map(Math.abs));
  return levels.map((level) => {
    const value = Number(level.toPrecision(12)) + 0;
    const isExtreme = largest < 1e-3 || largest >= 1e7 || Math.abs(value) < largest * 1e-4;
    if (value && isExtreme && !(value >= 1e-3 && value <= 1e3)) return value.toExponential().replace("+", "");
    return value.toLocaleString("en", { maximumFractionDigits: 12 });
  });
}

// `marks` are upright lines, each a step and its class.
function frame(width, height, [left, right], values, marks, isLog) {
  const [least, most] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const levels = isLog ? powerTicks(least, most) : ticks(least, most, 4);
  const scale = isLog ? (value) => Math.log10(Math.max(value, levels[0])) : (value) => value;
  const [low, high] = [scale(levels[0]), scale(levels.at(-1))];
  const labels = tickLabels(levels);
  const start = Math.max(MARGIN.left, ...labels.map((label) => 9 + 6.6 * label.length));
  const [span, floor] = [width - start - MARGIN.right, height - MARGIN.bottom];
  const x = (step) => start + ((step - left) / (right - left)) * span;
  const y = (value) => floor - ((scale(value) - low) / (high - low)) * (floor - MARGIN.top);
  const upright = (step, kind) => svg("line", { class: kind, x1: x(step), x2: x(step), y1: MARGIN.top, y2: floor });
  const inside = (step) => step >= left && step <= right;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img" },
    levels.map((level, index) => [
      svg("line", { class: "grid", x1: start, x2: width - MARGIN.right, y1: y(level), y2: y(level) }),
      svg("text", { x: start - 7, y: y(level) + 4, "text-anchor": "end" }, labels[index]),
    ]),
    ticks(left, right, width / 70, true)
      .filter(inside)
      .map((step) => svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, step.toLocaleString("en"))),
    marks.filter(([step]) => inside(step)).map(([step, kind]) => upright(step, kind)),
  );
  const stepAt = (event) => {
    const box = plot.getBoundingClientRect();
    return left + ((((event.clientX - box.left) / box.width) * width - start) / span) * (right - left);
  };
  return { plot, x, y, upright, stepAt };
}

const nearest = (points, step) =>
  points.reduce((best, point) => (Math.abs(point[0] - step) < Math.abs(best[0] - step) ? point : best));

// A series' text at a step. Runs are merged at different steps, so a training curve gives its nearest point.
function textAt({ points, evaluation }, step) {
  const point = nearest(points, step);
  if (point[0] !== step && (evaluation || step < points[0][0] || step > points.at(-1)[0])) return figure(null);
  return point.length > 2 ? `${figure(point[1])} (${figure(point[2])} to ${figure(point[3])})` : figure(point[1]);
}

// `resting` gives a series' text while the pointer is elsewhere.
function card(title, series, { plot, upright, stepAt }, resting, button) {
  const values = series.map((each) => html("b", {}, resting(each)));
  const at = html("span", { class: "muted" });
  const cursor = plot.appendChild(svg("g", {}));
  plot.setAttribute("aria-label", title);
  plot.addEventListener("pointermove", (event) => {
    const [step] = nearest(series.flatMap((each) => each.points), stepAt(event));
    cursor.replaceChildren(upright(step, "cursor"));
    at.textContent = `step ${figure(step)}`;
    series.forEach((each, index) => (values[index].textContent = textAt(each, step)));
  });
  plot.addEventListener("pointerleave", () => {
    cursor.replaceChildren();
    at.textContent = "";
    series.forEach((each, index) => (values[index].textContent = resting(each)));
  });
  const keys = series.map((each, index) =>
    html("li", {}, swatch(each.colour ?? index, each.dashed ? "hollow" : ""), each.label, values[index]),
  );
  return html("figure", { class: "card" }, html("figcaption", {}, title, at), button, plot, html("ul", { class: "legend" }, keys));
}

// An exponential moving average, corrected for its start as in Adam.
function smoothed(points, weight) {
  let [total, mass] = [0, 0];
  return points.map(([step, value]) => [step, (total = total * weight + value) / (mass = mass * weight + 1)]);
}

// The indices of the points whose highest value is far above the usual range, such as one large gradient norm.
function spikes(points) {
  const highs = points.map(highOf).sort((a, b) => a - b);
  const [middle, upper] = [0.5, 0.95].map((share) => highs[Math.floor((highs.length - 1) * share)]);
  return [...points.keys()].filter((index) => highOf(points[index]) > upper + 10 * (upper - middle));
}

// The band keeps the range of the raw values in view, however much the line is averaged or smoothed.
function curve({ points, colour, evaluation, dashed, branch }, view, smoothing) {
  const place = ([step, value]) => [view.x(step).toFixed(1), view.y(value).toFixed(1)];
  const line = evaluation ? points : smoothed(points, smoothing);
  const edge = (pick) => points.map((point) => place([point[0], pick(point)]));
  const hasBand = points.some((point) => point.length > 2) || (smoothing > 0 && !evaluation);
  const split = branch ? Math.max(line.findLastIndex(([step]) => step <= branch.step), 0) : 0;
  const dots = points.length <= (evaluation ? 40 : 30) ? line.map(place) : [];
  return svg(
    "g",
    { class: `${colourOf(colour)} ${dashed ? "evaluation" : ""}` },
    hasBand && svg("polygon", { class: "band", points: [...edge(highOf), ...edge(lowOf).reverse()].join(" ") }),
    spikes(points).map((index) => {
      const [x, y] = place(line[index]);
      return svg("line", { class: "spike", x1: x, x2: x, y1: y, y2: view.y(highOf(points[index])) });
    }),
    split > 0 && svg("polyline", { class: "inherited", points: line.slice(0, split + 1).map(place).join(" ") }),
    svg("polyline", { points: line.slice(split).map(place).join(" ") }),
    dots.map(([cx, cy], index) => svg("circle", { cx, cy, r: evaluation ? 2.6 : 2.2, class: index < split ? "inherited" : "" })),
  );
}

// `logChoices` has, by title, whether the reader chose a logarithmic axis. Unasked, a chart has one if a spike would
// flatten the rest of it.
function curveChart(chart, range, smoothing, logChoices) {
  const { title, series, marks = [], best } = chart;
  const values = series.flatMap((each) => each.points.flatMap((point) => [lowOf(point), highOf(point)]));
  const positive = values.filter((value) => value > 0).sort((a, b) => a - b);
  const allowsLog = positive.length > 0 && values.every((value) => value >= 0);
  const isFlattened = positive.length === values.length && positive.at(-1) > 100 * positive[positive.length >> 1];
  const isLog = allowsLog && (logChoices.get(title) ?? isFlattened);
  const view = frame(360, 180, range, isLog ? positive : values, marks, isLog);
  const curves = series.map((each) => curve(each, view, chart.isExact ? 0 : smoothing));
  const bands = curves.map((each) => svg("g", { class: each.classList[0] }, each.querySelector(".band")));
  const rings = (best ?? []).map(({ step, reward, colour }) =>
    svg("circle", { class: `best ${colourOf(colour)}`, cx: view.x(step), cy: view.y(reward), r: 6 }),
  );
  view.plot.append(...bands, ...curves, ...rings);
  const button = allowsLog && html("button", { class: "scale", "aria-pressed": isLog, title: "Logarithmic axis" }, "log");
  const node = card(title, series, view, (each) => figure(each.points.at(-1)[1]), button);
  if (button) {
    button.addEventListener("click", () => {
      logChoices.set(title, !isLog);
      node.replaceWith(curveChart(chart, range, smoothing, logChoices));
    });
  }
  return node;
}

// A grid of charts with its controls. `choose()` returns the usual charts, the step range, every metric's key, and
// `chartOf(key)` for the metrics that a search finds.
function chartGrid(choose, smoothing) {
  const search = html("input", { type: "search", placeholder: "Find any logged metric, such as time/", "aria-label": "Metric" });
  const slider = html("input", { type: "range", min: 0, max: 0.98, step: 0.02, value: smoothing });
  const [grid, logChoices] = [html("div", { class: "charts" }), new Map()];
  function draw() {
    const { usual, range, keys, chartOf } = choose();
    const words = search.value.trim().toLowerCase();
    const charts = words ? keys.filter((key) => key.toLowerCase().includes(words)).map(chartOf) : usual;
    const nodes = charts.filter((chart) => chart.series.length).map((chart) => curveChart(chart, range, +slider.value, logChoices));
    grid.replaceChildren(...(nodes.length ? nodes : [aside(words ? "No metric matches." : "There is no step to show.")]));
  }
  const toolbar = html("div", { class: "toolbar" }, search, html("label", {}, "Smoothing", slider));
  toolbar.addEventListener("input", draw);
  draw();
  return { nodes: [toolbar, grid], draw };
}

// A bar covers the steps since the line before it, of which it is the mean.
function timeChart({ times: series, resumes, branch }) {
  if (!series[0]?.points.length) return null;
  const steps = series[0].points.map(([step]) => step);
  const before = [Math.min(branch?.step ?? 0, steps[0] - 1), ...steps.slice(0, -1)];
  const totals = steps.map((_, index) => sum(series.map((each) => each.points[index][1])));
  const view = frame(1140, 190, [before[0] + 0.5, steps.at(-1) + 0.5], [0, ...totals], resumes.map((step) => [step + 0.5, "resume"]));
  steps.forEach((step, index) => {
    const [from, to] = [view.x(before[index] + 0.5), view.x(step + 0.5)];
    const gap = steps.length <= 100 ? (to - from) * 0.12 : 0;
    let base = 0;
    series.forEach(({ points }, colour) => {
      const [bottom, top] = [view.y(base), view.y((base += points[index][1]))];
      const box = { x: from + gap, width: to - from - 2 * gap, y: top, height: Math.max(bottom - top, 0) };
      view.plot.append(svg("rect", { class: colourOf(colour), ...box }));
    });
  });
  const seconds = ({ points }) => sum(points.map(([step, value], index) => value * (step - before[index])));
  const whole = sum(series.map(seconds));
  const share = (each) => `${Math.round((100 * seconds(each)) / (whole || 1))}%`;
  return { node: card("Seconds a step, on rank 0", series, view, share), perStep: whole / (steps.at(-1) - before[0]) };
}
